"""How far rounding may move each element of a graph's outputs.

An element's own size is not its value, which may be small by cancellation, but that of the terms
that make it. So the graph is run again with every operator off by as much as the rule on accuracy
allows, in a random direction. What moves no further than in one of a few such runs is right.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from rlens_tvm.models.graph.nodes import Node, evaluate, in_order
from rlens_tvm.models.graph.sizes import Binding, at
from rlens_tvm.ops.workload import ACCURACY

_RUNS = 12  # a comparison that hangs on a rounding goes the other way in every other one
_BFLOAT16 = 2.0**-7  # of a product whose operands were both rounded to it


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
    """Widens with every run, so a caller stops as soon as it has enough.

    `wanted` are the values of the last outputs.
    """
    generator, moved = torch.Generator().manual_seed(0), [torch.zeros(()) for _ in wanted]

    def shaken(node: Node, inputs: Sequence[Tensor], value: Tensor) -> Tensor:
        op, attrs = node.op, {name: at(own, binding) for name, own in node.attrs.items()}
        if not value.is_floating_point():
            return value
        if (error := op.rounding(op.meaning, value, *inputs, **attrs)) is None:
            return value
        if bfloat16 and op.narrows:
            error = error * (_BFLOAT16 / ACCURACY)
        signs = torch.randint(2, value.shape, generator=generator, dtype=value.dtype) * 2 - 1
        return value + signs * error.nan_to_num(0, 0)

    for _ in range(_RUNS):
        yield moved
        try:
            others = evaluate(outputs, probe, binding, shaken)[-len(wanted) :]
        except IndexError:  # a position that hangs on a rounding
            continue
        if [x.shape for x in others] != [x.shape for x in wanted]:  # and a size
            continue
        moved = [
            old.maximum(distance(*pair)) for old, *pair in zip(moved, others, wanted, strict=True)
        ]
    yield moved


def longest_sum(outputs: Sequence[Node], given: Sequence[Node] = ()) -> int:
    """About how many terms it has."""
    return max((node.op.terms(node) for node in in_order(outputs, given)), default=1)
