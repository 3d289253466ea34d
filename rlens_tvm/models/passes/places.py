"""Keeps track of where each node's values are, and adds the steps that put them where needed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlens_tvm.models.codegen import routines
from rlens_tvm.models.codegen.program import Program
from rlens_tvm.models.codegen.terms import Literal, Lookup, Term, converted, leaves
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph.meanings import Shape
from rlens_tvm.models.graph.nodes import CARRIED, Node
from rlens_tvm.models.graph.sizes import largest, product

CHANNELS_LAST = (0, 2, 3, 1)


def carried(value: Tensor) -> Tensor:
    """A constant in a type that a library has."""
    if value.dtype in CARRIED:
        return value
    return value.float() if value.is_floating_point() else value.long()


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
    def __init__(self, program: Program) -> None:
        self.steps = program.steps
        self._copies: dict[tuple[Node, tuple[int, ...], torch.dtype], View] = {}

    def __missing__(self, constant: Node) -> Term:
        value = carried(constant.value)
        own = View.of(value) if constant.number is None else Literal(value.item(), value.dtype)
        return self.setdefault(constant, own)

    def write(self, term: Term, out: View, complaint: str = "") -> View:
        self.steps.append(routines.write(converted(term, out.dtype), out, complaint))
        return out

    def view(self, node: Node) -> View:
        if isinstance(term := self[node], View):
            return term
        if node.is_constant:
            return View.of(carried(node.value))
        out = View.new(node.shape, best_order([term], node.shape), node.dtype)
        self[node] = self.write(term, out)
        return out

    def dense(
        self, node: Node, order: Sequence[int] | None = None, dtype: torch.dtype | None = None
    ) -> View:
        order = tuple(range(node.rank) if order is None else order)
        term = self.view(node) if node.is_constant else self[node]
        dtype = dtype or term.dtype
        if isinstance(term, View) and term.is_dense(order) and term.dtype == dtype:
            return term
        if (key := (node, order, dtype)) not in self._copies:
            self._copies[key] = self.write(term, View.new(node.shape, order, dtype))
        return self._copies[key]

    def padded(
        self,
        source: Term,
        shape: Shape,
        before: Shape,
        after: Shape,
        fill: Term,
        order: Sequence[int] | None,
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
