"""Inputs on which a wrong translation shows, and what counts as agreement."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch import Tensor

from rlens_tvm.models.graph.nodes import Graph, Node
from rlens_tvm.models.graph.sizes import Binding, at

TOLERANCE = 1e-3  # of the largest value
VARIED = 3  # the probes after these are for integers that must be valid indices
FEW_TERMS = 1 << 14  # a framework may sum more than these less well than TOLERANCE


Probe = dict[Node, Tensor]
Change = Callable[[Tensor], Tensor]  # of values from a normal distribution


def _planted(x: Tensor, value: float) -> Tensor:
    """In one element, away from the edges."""
    x = x.clone()
    if x.numel():
        x[tuple(size * 2 // 5 for size in x.shape)] = value
    return x


def _mixed_scales(x: Tensor) -> Tensor:
    """Each position along each axis has a scale of its own."""
    for axis, size in enumerate(x.shape):
        powers = (torch.arange(size) * 5 % 7 - 3) * 1.5 / x.ndim
        x = x * (10**powers).view(-1, *[1] * (x.ndim - 1 - axis))
    return x


# Values of both signs; positive ones, for roots and logarithms; and large ones, as of pixels.
USUAL: tuple[Change, ...] = (
    *(torch.clone, lambda x: x.abs() + 0.25, lambda x: 100 * x),
    *(torch.clone, torch.abs, torch.clone),
)
# For functions that give none of those a number.
NARROW: tuple[Change, ...] = (
    *(torch.sigmoid, lambda x: x / 100, lambda x: 1 + x.abs(), lambda x: 1e4 + x.abs()),
    *(lambda x: -torch.sigmoid(x), lambda x: -1 - x.abs(), lambda x: -1e4 - x.abs()),
)
# What a fast algorithm may get wrong where a plain one does not.
HARD: dict[str, Change] = {
    "an outlier": lambda x: _planted(x, 1e6),
    "a NaN": lambda x: _planted(x, math.nan),
    "a large mean": lambda x: x + 100,
    "mixed scales": _mixed_scales,
}


def for_node(operands: Collection[Node]) -> Iterator[Probe]:
    return _probes(operands, {}, USUAL, 0)


def for_model(graph: Graph, binding: Binding, changes: Iterable[Change] = USUAL) -> Iterator[Probe]:
    """Its integers are 0 or 1, which suits masks as well as token ids."""
    return _probes(graph.inputs.values(), binding, changes, VARIED)


def _probes(
    inputs: Collection[Node], binding: Binding, changes: Iterable[Change], least_turn: int
) -> Iterator[Probe]:
    """They never come from a user's call, whose zeros could hide any fault."""
    generator = torch.Generator().manual_seed(0)
    shapes = {x: at(x.shape, binding) for x in inputs}
    normal = {x: torch.randn(shapes[x], generator=generator, dtype=torch.float32) for x in inputs}
    for turn, change in enumerate(changes):
        yield {
            x: change(v) if x.dtype.is_float else _whole(v, x.value.dtype, max(turn, least_turn))
            for x, v in normal.items()
        }


def thinned(probe: Probe) -> Probe:
    """Only FEW_TERMS of a tensor's floats stay other than 0, so that any sum of them is right."""
    generator = torch.Generator().manual_seed(0)
    return {
        x: v * (torch.rand(v.shape, generator=generator) * v.numel() < FEW_TERMS)
        if v.is_floating_point()
        else v
        for x, v in probe.items()
    }


def _whole(normal: Tensor, dtype: torch.dtype, turn: int) -> Tensor:
    """The varied ones are never 0, by which a framework's division may crash."""
    if dtype == torch.bool or turn >= VARIED:
        return ((normal > -0.5) & (turn <= VARIED) | (turn > VARIED and turn % 2 == 1)).to(dtype)
    size = (normal.abs() * (1, 2, 10)[turn]).ceil().clip(1, 30)
    return (size if turn == 1 or not dtype.is_signed else size.copysign(normal)).to(dtype)


def magnitude(x: Tensor) -> float:
    """The largest finite one."""
    return float(x.double().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


def agrees(got: Tensor, want: Tensor, tolerance: float = TOLERANCE, least: float = 0) -> bool:
    """A float is judged against the largest value, or against `least` if that is larger."""
    if got.shape != want.shape or not want.numel():
        return got.shape == want.shape
    if want.dtype in (torch.int8, torch.uint8):  # it may have been rounded from a near tie
        apart = (got.int() - want.int()).abs()
        is_near = apart.max() <= max(1, 255 * tolerance)
        return bool(is_near and apart.sum() <= 20 * tolerance * apart.numel())
    if not want.is_floating_point():
        return got.equal(want)
    return bool(got.allclose(want, 0, tolerance * max(least, magnitude(want)), equal_nan=True))


def tells(want: Tensor) -> bool:
    """NaNs and zeros come out of wrong code as readily as out of right code."""
    return not want.isnan().any() and magnitude(want) > 0
