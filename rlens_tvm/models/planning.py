"""Turns a graph into steps.

Transposes and slices only change a view, and data is copied only where a step needs it in an order
that it is not in. Convolutions read and write channels-last, so between them nothing moves.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlens_tvm.models import fusing, patterns, routines
from rlens_tvm.models.graph import ELEMENTWISE, VIEWS, Graph, Node, in_order
from rlens_tvm.models.program import Layer, Program, View
from rlens_tvm.models.routines import MAX_OPERANDS, Formula, Term, views_in
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.softmax import Softmax
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.support.errors import InputError, quote

CHANNELS_LAST = (0, 2, 3, 1)
# More weights than this fit no core's own cache, so every run fetches them again.
COLD_BYTES = 8 << 20
_FEW_ROWS = 4  # up to here the fastest kernels want each output's weights in one run


def plan(graph: Graph) -> Program:
    program = _Planner(patterns.simplify(graph)).program
    fixed = [layer for layer in program.layers if layer.workload.const]
    if sum(layer.workload.tensors[1].nbytes for layer in fixed) > COLD_BYTES:
        for layer in fixed:
            layer.workload = replace(layer.workload, cold=True)
    return program


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self.program = Program({name: View.new(node.shape) for name, node in graph.inputs.items()})
        arguments = zip(graph.inputs.values(), self.program.arguments.values(), strict=True)
        self._terms: dict[Node, Term] = dict(arguments)
        # Nodes that are the whole output of a layer, which nothing else has seen or will see.
        self._open: dict[Node, Layer[WeightedSum]] = {}
        order = in_order(outputs := list(graph.outputs.values()))
        self._uses = Counter([*outputs, *(source for node in order for source in node.inputs)])
        for node in (node for node in order if node.inputs):
            kind = (
                "elementwise" if node.op in ELEMENTWISE else "look" if node.op in VIEWS else node.op
            )
            self._terms[node] = getattr(self, f"_{kind}")(node)
            if self._uses[node] > 1:
                self._open.pop(node, None)
                self._view(node)
        for name, node in graph.outputs.items():
            self._finish(name, node)

    def _finish(self, name: str, node: Node) -> None:
        if node.value.dtype != torch.float32:
            kind = str(node.value.dtype).removeprefix("torch.")
            raise InputError(
                f"the output {quote(name)} is {kind}; --output can end at an earlier tensor"
            )
        view = self._dense(node)
        taken = [
            v.buffer for v in (*self.program.arguments.values(), *self.program.results.values())
        ]
        if view.buffer in taken or view.buffer.content or view.buffer.nbytes != node.value.nbytes:
            view = self._write(view, View.new(node.shape))
        self.program.results[name] = view

    # Terms

    def _term(self, node: Node) -> Term:
        if node.is_constant:
            return View.of(node.value) if node.number is None else node.number
        return self._terms[node]

    def _write(self, term: Term, out: View) -> View:
        self.program.steps.append(routines.write(term, out))
        return out

    def _view(self, node: Node) -> View:
        """A formula is written out in the order that its largest operand has."""
        term = View.of(node.value) if node.is_constant else self._terms[node]
        if not isinstance(term, View):
            largest = max(
                views_in(term), key=lambda view: (not view.buffer.content, view.form.numel())
            )
            order = largest.order if largest.form.ndim == len(node.shape) else None
            term = self._terms[node] = self._write(term, View.new(node.shape, order))
        return term

    def _dense(self, node: Node, order: Sequence[int] | None = None) -> View:
        order = range(len(node.shape)) if order is None else order
        term = View.of(node.value) if node.is_constant else self._terms[node]
        if isinstance(term, View) and term.is_dense(order):
            return term
        return self._write(term, View.new(node.shape, order))

    def _add_layer(self, node: Node, layer: Layer[WeightedSum]) -> View:
        self.program.steps.append(layer)
        self._open[node] = layer
        return layer.out

    # One method for each kind of node

    def _look(self, node: Node) -> View:
        source = self._view(node.inputs[0])
        if node.op == "permute" or node.shape == node.inputs[0].shape:
            self._keep_open(node, node.inputs[0])
        return View(source.buffer, VIEWS[node.op](source.form, **node.attrs))

    def _reshape(self, node: Node) -> View:
        source = self._view(node.inputs[0])
        try:
            form = source.form.view(node.shape)
        except (RuntimeError, ValueError):
            source = self._dense(node.inputs[0])
            return View(source.buffer, source.form.view(node.shape))
        self._keep_open(node, node.inputs[0])
        return View(source.buffer, form)

    def _keep_open(self, node: Node, source: Node) -> None:
        if source in self._open:
            self._open[node] = self._open[source]

    def _elementwise(self, node: Node) -> Term:
        for source in (s for s in node.inputs[::-1] if s in self._open and s.shape == node.shape):
            if self._fuse(node, source):
                self._keep_open(node, source)
                return self._terms[source]
        for source in node.inputs:  # what is broadcast is computed once, not for every element
            if not source.is_constant and source.value.numel() < node.value.numel():
                self._view(source)
        formula = Formula(node.op, tuple(map(self._term, node.inputs)))
        if len(list(views_in(formula))) <= MAX_OPERANDS:
            return formula
        return Formula(node.op, tuple(map(self._view, node.inputs)))

    def _fuse(self, node: Node, source: Node) -> bool:
        layer, seen, is_first = self._open[source], self._view(source), node.inputs[0] is source
        if len(node.inputs) != 2:
            return is_first and fusing.fuse_activation(layer, node)
        other = node.inputs[is_first]
        if other.is_constant:
            commutes = is_first or node.op in ("add", "multiply")
            return commutes and fusing.fuse_constant(layer, seen, node.op, other.value)
        ways = fusing.fuse_residual, fusing.fuse_bias
        if node.op != "add" or not any(fuse(layer, seen, self._view(other)) for fuse in ways):
            return False
        self.program.steps.remove(layer)  # it now needs what was made after it
        self.program.steps.append(layer)
        return True

    def _conv(self, node: Node) -> View:
        (x, weights), window = node.inputs, node.attrs["window"]
        data, pad = self._dense(x, CHANNELS_LAST), tuple(map(min, window.before, window.after))
        if pad != window.before:  # a kernel has its extra padding at the end
            more = (0, 0, *(have - kept for have, kept in zip(window.before, pad, strict=True)))
            data = self._padded(data, more, (0,) * 4, 0.0, CHANNELS_LAST)
        (n, c, h, w), (k, _, r, s) = data.form.shape, weights.shape
        workload = Conv2d(
            *(n, c, h, w, k, r, s),
            stride=window.stride,
            pad=(pad[0], pad[1]),
            dilation=window.dilation,
            groups=node.attrs["groups"],
            layout="nhwc",
            trail=(window.after[0] - pad[0], window.after[1] - pad[1]),
            const=weights.is_constant,
        )
        filters = weights.value if weights.is_constant else self._dense(weights)
        return self._add_layer(
            node, Layer(workload, data, View.new(node.shape, CHANNELS_LAST), filters)
        )

    def _matmul(self, node: Node) -> View:
        a, b = node.inputs
        k, n = b.shape[-2:] if len(b.shape) > 1 else (b.shape[0], 1)
        if math.prod(b.shape[:-2]) == 1:  # one matrix serves every row
            lead, m = (), a.value.numel() // k
        else:
            lead, m = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), (1, *a.shape)[-2]
        data, ta = self._matrices(a, lead, m, k)
        weights: View | Tensor
        if b.is_constant:
            weights, tb = b.value.reshape(*b.shape[:-2], k, n), m <= _FEW_ROWS
            weights = weights.expand(*lead, k, n) if lead else weights.reshape(k, n)
            weights = weights.mT if tb else weights
        else:
            weights, tb = self._matrices(b, lead, k, n)
        workload = Matmul(m, n, k, math.prod(lead), ta, tb, const=b.is_constant)
        return self._add_layer(node, Layer(workload, data, View.new(node.shape), weights))

    def _matrices(
        self, node: Node, lead: Sequence[int], rows: int, columns: int
    ) -> tuple[View, bool]:
        """The operand's matrices end to end, and whether each is stored transposed."""
        source = self._view(node)
        if source.form.shape[-2:] != (rows, columns):
            source = self._dense(node)
            source = View(source.buffer, source.form.view(rows, columns))
        if lead:
            source = View(source.buffer, source.form.expand(*lead, rows, columns))
        turned = source.form.stride(-2) == 1 and min(rows, columns) > 1
        order = list(range(source.form.ndim))
        order[-2:] = order[-2:][::-1] if turned else order[-2:]
        if not source.is_dense(order):
            source = self._write(source, View.new(source.form.shape, order))
        return source, turned

    def _softmax(self, node: Node) -> View:
        axis = node.attrs["axis"]
        order = [*(a for a in self._view(node.inputs[0]).order if a != axis), axis]
        workload = Softmax(node.value.numel() // node.shape[axis], node.shape[axis])
        layer = Layer(workload, self._dense(node.inputs[0], order), View.new(node.shape, order))
        self.program.steps.append(layer)
        return layer.out

    def _layer_norm(self, node: Node) -> View:
        source, scale, shift = map(self._dense, node.inputs)
        out = View.new(node.shape)
        self.program.steps.append(routines.layer_norm(source, scale, shift, out, **node.attrs))
        return out

    def _pool(self, node: Node) -> View:
        source, out = (
            self._dense(node.inputs[0], CHANNELS_LAST),
            View.new(node.shape, CHANNELS_LAST),
        )
        self.program.steps.append(routines.pool(source, out, node.attrs))
        return out

    def _reduce(self, node: Node) -> View:
        (x,), axes = node.inputs, node.attrs["axes"]
        order = self._view(x).order
        first = min(
            (n for n, axis in enumerate(order) if axis in axes and x.shape[axis] > 1), default=0
        )
        groups = (
            [axis for axis in order[:first] if axis not in axes],
            [axis for axis in order if axis in axes],
            [axis for axis in order[first:] if axis not in axes],
        )
        order = [axis for group in groups for axis in group]
        outer, count, inner = (math.prod(x.shape[axis] for axis in group) for group in groups)
        source, out = self._dense(x, order), View.new(node.shape, order)
        self.program.steps.append(
            routines.reduce(source, out, node.attrs["kind"], (outer, count, inner))
        )
        return out

    def _concat(self, node: Node) -> View:
        axis, start = node.attrs["axis"], 0
        views = (view for part in node.inputs for view in views_in(self._term(part)))
        like = (v for v in views if v.form.ndim == len(node.shape) and not v.buffer.content)
        out = View.new(node.shape, next((view.order for view in like), None))
        for part in node.inputs:
            self._write(
                self._term(part), View(out.buffer, out.form.narrow(axis, start, part.shape[axis]))
            )
            start += part.shape[axis]
        return out

    def _pad(self, node: Node) -> View:
        source = self._view(node.inputs[0])
        return self._padded(source, **node.attrs, order=source.order)

    def _padded(
        self,
        source: View,
        before: Sequence[int],
        after: Sequence[int],
        fill: float,
        order: Sequence[int],
    ) -> View:
        sizes = list(zip(before, source.form.shape, after, strict=True))
        out = self._write(fill, View.new(list(map(sum, sizes)), order))
        inside = tuple(slice(start, start + size) for start, size, _ in sizes)
        self._write(source, View(out.buffer, out.form[inside]))
        return out
