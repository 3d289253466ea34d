"""How far rounding may move each element of a graph's outputs.

An element's own size is not its value, which may be small by cancellation, but that of the terms
that make it. So the graph is run again with every operator off by as much as the rule on accuracy
allows, in a random direction. What moves no further than in one of a few such runs is right.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from rlens_tvm.models.graph.meanings import ELEMENTWISE, MEANINGS
from rlens_tvm.models.graph.nodes import Node, evaluate, in_order
from rlens_tvm.models.graph.sizes import Binding, at, largest
from rlens_tvm.ops.workload import ACCURACY

_RUNS = 12  # a comparison that hangs on a rounding goes the other way in every other one
_FUNCTIONS = 1e-5  # the error of an element-wise function, as a share of its value
_BFLOAT16 = 2.0**-7  # of a product whose operands were both rounded to it
_EXACT = {"cast", "where", "clip", "relu", "maximum", "minimum", "abs", "negative", "sign"}
_SUMS = {"conv", "matmul", "pool", "reduce", "scan"}


def distance(a: Tensor, b: Tensor) -> Tensor:
    """Infinite where only one is a NaN."""
    same = (a == b) | (a.isnan() & b.isnan())
    return (a.double() - b.double()).abs().nan_to_num(math.inf, math.inf).where(~same, 0)


def leeways(
    outputs: Sequence[Node],
    probe: Mapping[Node, Tensor],
    binding: Binding,
    wanted: Sequence[Tensor],
    bfloat16: bool = False,
) -> Iterator[list[Tensor]]:
    """Widens with every run, so a caller stops as soon as it has enough."""
    generator, moved = torch.Generator().manual_seed(0), [torch.zeros(()) for _ in wanted]

    def shaken(node: Node, inputs: Sequence[Tensor], value: Tensor) -> Tensor:
        if not value.is_floating_point() or (error := _error(node, inputs, value, binding)) is None:
            return value
        if bfloat16 and node.op in ("conv", "matmul"):
            error = error * (_BFLOAT16 / ACCURACY)
        signs = torch.randint(2, value.shape, generator=generator, dtype=value.dtype) * 2 - 1
        return value + signs * error.nan_to_num(0, 0)

    for _ in range(_RUNS):
        yield moved
        try:
            others = evaluate(outputs, probe, binding, shaken)
        except IndexError:  # a position that hangs on a rounding
            continue
        moved = [
            old.maximum(distance(*pair)) for old, *pair in zip(moved, others, wanted, strict=True)
        ]
    yield moved


def _error(node: Node, inputs: Sequence[Tensor], value: Tensor, binding: Binding) -> Tensor | None:
    op, kind = node.op, node.attrs.get("kind")
    if op in _SUMS and kind not in ("max", "min"):
        settings = {name: at(setting, binding) for name, setting in node.attrs.items()}
        return ACCURACY * MEANINGS[op](*map(torch.abs, inputs), **settings)
    if op == "softmax":
        return ACCURACY * value
    if op == "layer_norm":  # its mean is a sum
        x, scale, shift = inputs
        spread = (x.var(-1, correction=0, keepdim=True) + node.attrs["epsilon"]).sqrt()
        centre: torch.Tensor = x.abs().mean(-1, keepdim=True) / spread * scale.abs()
        return ACCURACY * (centre + value.abs() + shift.abs())
    if op in ("gelu", "gelu_tanh"):  # its tail is a difference of large terms
        return _FUNCTIONS * inputs[0].abs()
    if op in ELEMENTWISE and op not in _EXACT:
        # A small whole number is taken to be exact: it may be a mask, or a position.
        is_exact = (value == value.round()) & (value.abs() < 1024)
        return _FUNCTIONS * value.abs().masked_fill(is_exact, 0)
    return None


def longest_sum(outputs: Sequence[Node], given: Sequence[Node] = ()) -> int:
    """About how many terms it has."""

    def terms(node: Node) -> int:
        x = node.inputs[0]
        if node.op in ("reduce", "pool"):
            return largest(x.elements) // largest(node.elements)
        return largest(x.shape[node.attrs.get("axis", -1)])

    summing = "reduce", "pool", "scan", "softmax", "layer_norm", "matmul"
    return max((terms(node) for node in in_order(outputs, given) if node.op in summing), default=1)
