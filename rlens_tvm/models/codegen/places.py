"""Keeps track of where each node's values are, and adds the steps that put them where needed."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rlens_tvm.ir.dtypes import FLOAT16, FLOAT32, INT64, DType
from rlens_tvm.models.codegen import routines
from rlens_tvm.models.codegen.program import Layer, Program, Routine
from rlens_tvm.models.codegen.terms import Formula, Literal, Lookup, Term, converted, leaves
from rlens_tvm.models.codegen.views import Order, View
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.nodes import Graph, Node, in_order
from rlens_tvm.models.graph.sizes import Shape, largest, product
from rlens_tvm.models.graph.torch_types import TORCH_TYPES, carried
from rlens_tvm.support.errors import quote

# Gives the node's values, or the step that makes them. It may add other steps before that.
Lowering = Callable[["Places", Node], Term | Layer[Any] | Routine]


def _stored(constant: Node) -> Tensor:
    return constant.value.to(TORCH_TYPES[carried(constant.dtype)])


def best_order(terms: Sequence[Term], shape: Shape) -> list[int] | None:
    """That of the largest operand in memory, unless it is a broadcast one."""

    def rank(leaf: View | Lookup) -> tuple[bool, int]:
        if isinstance(leaf, Lookup):
            return not leaf.base.is_constant, largest(product(leaf.base.shape))
        return not leaf.is_constant, largest(leaf.distinct) * (leaf.distinct == product(leaf.shape))

    fitting = [leaf for term in terms for leaf in leaves(term) if len(leaf.order) == len(shape)]
    best = max(fitting, key=rank, default=None)
    return best.order if best and rank(best)[1] else None


class Places(dict[Node, Term]):
    """A graph on its way to a program. In `bfloat16`, products with fixed weights are in that."""

    def __init__(self, graph: Graph, bfloat16: bool, threads: int) -> None:
        self.graph, self.bfloat16, self.program = graph, bfloat16, Program(dims=graph.dims)
        self.steps, self.threads = self.program.steps, threads
        self.extended: dict[Node, View] = {}  # states that grow in place
        self._copies: dict[tuple[Node, tuple[int, ...], DType], View] = {}

    def __missing__(self, constant: Node) -> Term:
        value, dtype = _stored(constant), carried(constant.dtype)
        own = View.of(value) if constant.number is None else Literal(value.item(), dtype)
        return self.setdefault(constant, own)

    def write(self, term: Term, out: View, complaint: str = "") -> View:
        value = converted(term, FLOAT32 if out.dtype == FLOAT16 else out.dtype)  # a store narrows
        self.steps.append(routines.write(value, out, complaint))
        return out

    def view(self, node: Node) -> View:
        if isinstance(term := self[node], View):
            return term
        if node.is_constant:
            return View.of(_stored(node))
        self[node] = out = self.write(term, View.like(node, best_order([term], node.shape)))
        return out

    def dense(self, node: Node, order: Order = None, dtype: DType | None = None) -> View:
        order = tuple(range(node.rank) if order is None else order)
        term = self.view(node) if node.is_constant else self[node]
        dtype = dtype or term.dtype
        if isinstance(term, View) and term.is_dense(order) and term.dtype == dtype:
            return term
        if (key := (node, order, dtype)) not in self._copies:
            self._copies[key] = self.write(term, View.new(node.shape, order, dtype))
        return self._copies[key]

    def padded(
        self, source: Term, shape: Shape, before: Shape, after: Shape, fill: Term, order: Order
    ) -> View:
        out = View.new(list(map(sum, zip(before, shape, after, strict=True))), order, source.dtype)
        inside = out
        for axis in out.order:
            for start, count in ((0, before[axis]), (before[axis] + shape[axis], after[axis])):
                if count != 0:
                    self.write(fill, inside.slice(axis, start, count))
            inside = inside.slice(axis, before[axis], shape[axis])
        self.write(source, inside)
        return out

    def formula(self, node: Node, *takes: DType, suffix: str = "") -> Formula:
        """For an element-wise node. Its operands are converted to `takes`, or to its own type."""
        for source in node.inputs:  # what is broadcast is computed once, not for every element
            if not source.is_known and source.elements != node.elements:
                self.view(source)
        operands = tuple(self[source] for source in node.inputs)
        takes = takes or (node.dtype,) * len(operands)
        formula = Formula(node.op.name + suffix, operands, takes, node.dtype)
        if routines.is_too_wide(formula):
            return formula._replace(operands=tuple(map(self.view, node.inputs)))
        return formula

    def checked(self, node: Node, what: str, fault: str) -> View:
        """It is a step of its own, so that the run ends before a bad value is used."""
        sources = set(in_order(node.inputs))
        names = [quote(name) for name, x in self.graph.inputs.items() if x in sources]
        origin = f" from {' and '.join(names[:4])}" if names else ""
        settings = (Literal(value, INT64) for value in node.attrs.values())
        operands: tuple[Term, ...] = (self.view(node.inputs[0]), *settings)
        check = Formula(node.op.name, operands, (INT64,) * len(operands), node.dtype)
        return self.write(check, View.like(node), f"{what}{origin} {fault}")

    def set_size(self, node: Node) -> Routine:
        dim, tensors = node.attrs["dim"], [self.dense(node.inputs[0]), View.like(node)]
        body = (
            f"if (!(*fault = *t0 < {dim.low} || *t0 > {dim.high})) ((long *)d)[{dim.number}] = *t0;"
        )
        complaint = f"the size {quote(dim.name)} left its range of {dim.low}..{dim.high}"
        return Routine("set a size", body, tensors, 0, complaint)

    def numbers(self, node: Node) -> Literal | Routine:
        """For a node that the dimensions alone decide."""
        if len(node.entries) == 1:
            return Literal(node.entries[0], node.dtype)
        stores = " ".join(f"t0[{n}] = {sizes.text(own)};" for n, own in enumerate(node.entries))
        return Routine("sizes", f"if (!thread) {{ {stores} }}", [View.like(node)], 0)
