"""Turns a graph into steps.

Transposes and slices only change a view, and data is copied only where a step needs it in an order
that it is not in. Convolutions read and write channels-last, so between them nothing moves.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from rlens_tvm.models.codegen import routines
from rlens_tvm.models.codegen.program import Layer, Program, Routine
from rlens_tvm.models.codegen.terms import Formula, Literal, Lookup, Term, converted
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph.meanings import COMPARISONS, ELEMENTWISE, VIEWS, Shape
from rlens_tvm.models.graph.nodes import Graph, Node, in_order, type_name
from rlens_tvm.models.graph.sizes import Extent, product, varies
from rlens_tvm.models.passes import patterns
from rlens_tvm.models.passes.fusion import Fusion
from rlens_tvm.models.passes.layers import Layers, mark_cold
from rlens_tvm.models.passes.places import CHANNELS_LAST, Places, best_order, carried
from rlens_tvm.ops.softmax import Softmax
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.support.errors import InputError, quote

# More weights than this fit no core's own cache, so every run fetches them again.
COLD_BYTES = 8 << 20
_KINDS = {
    **dict.fromkeys(ELEMENTWISE, "elementwise"),
    **dict.fromkeys(VIEWS, "look"),
    **{"integer_conv": "conv", "integer_matmul": "matmul", "scan": "reduce", "nonzero": "index"},
}


def plan(graph: Graph, precision: str = "float32") -> Program:
    program = _Planner(patterns.simplify(graph), precision == "bfloat16").program
    mark_cold(program.layers, COLD_BYTES)
    return program


class _Planner:
    def __init__(self, graph: Graph, bfloat16: bool) -> None:
        arguments = {name: View.new(x.shape, None, x.dtype) for name, x in graph.inputs.items()}
        self.program, self._inputs = Program(arguments, dims=graph.dims), graph.inputs
        self._places = places = Places(self.program)
        places.update(zip(graph.inputs.values(), arguments.values(), strict=True))
        self._layers = Layers(places, bfloat16)
        # Nodes that are the whole output of a layer, which nothing else has seen or will see.
        self._open: dict[Node, Layer[WeightedSum]] = {}
        order = in_order(outputs := list(graph.outputs.values()), graph.inputs.values())
        uses = Counter([*outputs, *(source for node in order for source in node.inputs)])
        for node in (node for node in order if not node.is_constant):
            places[node] = getattr(self, f"_{_KINDS.get(node.op, node.op)}")(node)
            if uses[node] > 1 and not isinstance(places[node], Literal):
                self._open.pop(node, None)
                places.view(node)
        for name, node in graph.outputs.items():
            self._finish(name, node)

    def _finish(self, name: str, node: Node) -> None:
        if carried(node.value).dtype != node.dtype or not node.value.numel():
            raise InputError(f"the output {quote(name)} is empty, or of a type that we lack")
        view, program = self._places.dense(node), self.program
        taken = [v.buffer for v in (*program.arguments.values(), *program.results.values())]
        own = View.new(node.shape, None, node.dtype)
        # A caller's array takes the buffer's place, so that must be no larger at any size.
        is_whole = view.offset == 0 and view.buffer.size == own.buffer.size
        if view.buffer in taken or view.is_constant or not is_whole:
            view = self._places.write(view, own)
        program.results[name] = view

    def _add(self, step: Layer[Any] | Routine) -> View:
        self.program.steps.append(step)
        return step.out if isinstance(step, Layer) else step.tensors[-1]

    # One method for each kind of node

    def _look(self, node: Node) -> View:
        if node.op == "permute":
            self._keep_open(node, node.inputs[0])
        view: View = getattr(self._places.view(node.inputs[0]), node.op)(**node.attrs)
        return view

    def _reshape(self, node: Node) -> View | None:
        (x,) = node.inputs
        if view := self._places.view(x).reshape(node.shape):
            self._keep_open(node, x)
        return view or self._places.dense(x).reshape(node.shape)

    def _keep_open(self, node: Node, source: Node) -> None:
        if source in self._open:
            self._open[node] = self._open[source]

    def _elementwise(self, node: Node) -> Term:
        places = self._places
        for source in (s for s in node.inputs[::-1] if s in self._open and s.shape == node.shape):
            seen = places.view(source)
            if Fusion(places, self._open[source], seen).take(node, source):
                self._keep_open(node, source)
                return replace(seen, dtype=node.dtype)
        if node.op == "cast":
            return converted(places[node.inputs[0]], node.dtype)
        for source in node.inputs:  # what is broadcast is computed once, not for every element
            if not source.is_known and source.elements != node.elements:
                places.view(source)
        op = f"quantize_{type_name(node.dtype)}" if node.op == "quantize" else node.op
        formula = Formula(op, self._terms(node.inputs), _operand_types(node), node.dtype)
        if routines.is_too_wide(formula):
            return formula._replace(operands=tuple(map(places.view, node.inputs)))
        return formula

    def _terms(self, nodes: Sequence[Node]) -> tuple[Term, ...]:
        return tuple(self._places[node] for node in nodes)

    def _conv(self, node: Node) -> View:
        self._open[node] = self._layers.conv(node)
        return self._add(self._open[node])

    def _matmul(self, node: Node) -> View:
        if isinstance(made := self._layers.matmul(node), View):
            return made
        self._open[node] = made
        return self._add(made)

    def _attention(self, node: Node) -> View:
        return self._add(self._layers.attention(node))

    def _softmax(self, node: Node) -> View:
        axis, (x,) = node.attrs["axis"], node.inputs
        order = [*(a for a in self._places.view(x).order if a != axis), axis]
        source, out = self._places.dense(x, order), View.new(node.shape, order)
        if varies(node.shape):
            self._add(routines.rows("softmax", [source.permute(order), out]))
            return out
        lengths: Any = node.elements // node.shape[axis], node.shape[axis]
        return self._add(Layer(Softmax(*lengths), source, out))

    def _layer_norm(self, node: Node) -> View:
        tensors = (
            *(self._places.dense(x, None, torch.float32) for x in node.inputs),
            View.new(node.shape),
        )
        return self._add(routines.rows("layer_norm", tensors, float(node.attrs["epsilon"])))

    def _top(self, node: Node) -> View:
        source, out = self._places.dense(node.inputs[0]), View.new(node.shape, None, node.dtype)
        name = "top_floats" if source.dtype.is_floating_point else "top_integers"
        return self._add(
            routines.rows(name, [source, out], node.shape[-1], int(node.attrs["largest"]))
        )

    def _pool(self, node: Node) -> View:
        source = self._places.dense(node.inputs[0], CHANNELS_LAST)
        return self._add(routines.pool(source, View.new(node.shape, CHANNELS_LAST), node.attrs))

    def _reduce(self, node: Node) -> View:
        (x,), is_scan = node.inputs, node.op == "scan"
        axes, order = (
            [node.attrs["axis"]] if is_scan else node.attrs["axes"],
            self._places.view(x).order,
        )
        first = next((n for n, a in enumerate(order) if a in axes and x.shape[a] != 1), 0)
        groups = (
            [axis for axis in order[:first] if axis not in axes],
            [axis for axis in order if axis in axes],
            [axis for axis in order[first:] if axis not in axes],
        )
        order = [axis for group in groups for axis in group]
        lengths = [product(x.shape[axis] for axis in group) for group in groups]
        source, out = self._places.dense(x, order), View.new(node.shape, order, node.dtype)
        return self._add(routines.reduce(source, out, node.attrs["kind"], lengths, is_scan))

    def _range(self, node: Node) -> View:
        source = self._places.dense(x := node.inputs[0], self._places.view(x).order)
        return self._add(routines.value_range(source, View.new([2])))

    def _concat(self, node: Node) -> View:
        axis, parts = node.attrs["axis"], self._terms(node.inputs)
        out = View.new(node.shape, best_order(parts, node.shape), node.dtype)
        start: Extent = 0
        for part, term in zip(node.inputs, parts, strict=True):
            self._places.write(term, out.slice(axis, start, part.shape[axis]))
            start += part.shape[axis]
        return out

    def _pad(self, node: Node) -> View:
        (x,), attrs = node.inputs, node.attrs
        term, fill = self._places[x], Literal(attrs["fill"], node.dtype)
        order = best_order([term], x.shape)
        return self._places.padded(term, x.shape, attrs["before"], attrs["after"], fill, order)

    def _sizes(self, node: Node) -> Term:
        if len(node.entries) == 1:
            return Literal(node.entries[0], node.dtype)
        return self._add(routines.numbers(node.entries, View.new(node.shape, None, node.dtype)))

    def _count(self, node: Node) -> View:
        return self._add(routines.count(View.new(node.shape, None, node.dtype)))

    def _index(self, node: Node) -> View:
        """It is a step of its own, so that the run ends before a bad value is used."""
        sources = set(in_order(node.inputs))
        names = [quote(name) for name, x in self._inputs.items() if x in sources]
        origin = f" from {' and '.join(names[:4])}" if names else ""
        settings = [Literal(value, torch.int64) for value in node.attrs.values()]
        operands: tuple[Term, ...] = (self._places.view(node.inputs[0]), *settings)
        check = Formula(node.op, operands, (torch.int64,) * len(operands), node.dtype)
        complaint = f"an integer{origin} is 0, and the model divides by it"
        if node.op == "index":
            complaint = f"an index{origin} is out of range for a size of {node.attrs['size']}"
        return self._places.write(check, View.new(node.shape, None, node.dtype), complaint)

    def _lookup(self, source: View, indices: Sequence[Node], axes: Any, shape: Shape) -> Lookup:
        strides: list[Extent] = [0] * len(shape)
        for axis, stride in zip(axes, source.strides, strict=True):
            if axis is not None:
                strides[axis] += stride
        steps = (stride for axis, stride in zip(axes, source.strides, strict=True) if axis is None)
        order = source.order if len(axes) == len(shape) else list(range(len(shape)))
        base = replace(source, shape=tuple(shape), strides=tuple(strides))
        if len(indices) >= routines.MAX_OPERANDS:
            raise InputError(f"the model indexes {len(indices)} axes at once, which is too many")
        return Lookup(base, tuple(zip(map(self._places.view, indices), steps, strict=True)), order)

    def _take(self, node: Node) -> Term:
        x, *indices = node.inputs
        return self._lookup(self._places.view(x), indices, **node.attrs)

    def _scatter(self, node: Node) -> View:
        (x, updates, *indices), places = node.inputs, self._places
        out = places.write(places[x], View.new(node.shape, None, node.dtype))
        to = self._lookup(out, indices, node.attrs["axes"], updates.shape)
        self._add(routines.scatter(places.view(updates), to, node.attrs["kind"]))
        return out


def _operand_types(node: Node) -> tuple[torch.dtype, ...]:
    """What each operand of an element-wise node is converted to first."""
    values, count = [source.value for source in node.inputs], len(node.inputs)
    special = {
        "where": (torch.bool, node.dtype, node.dtype),
        "quantize": (torch.float32,) * 3,
        "dequantize": (torch.int32, torch.float32, torch.int32),
    }
    if node.op in special:
        return special[node.op]
    if node.op in COMPARISONS:
        return (carried(torch.empty(0, dtype=torch.result_type(*values))).dtype,) * count
    return (torch.bool if node.op.startswith("logical") else node.dtype,) * count
