"""Inputs on which a wrong translation shows, and what counts as agreement."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rlens_tvm.models import sizes
from rlens_tvm.models.graph import Node

TOLERANCE = 1e-3  # of the largest value
# In a quantized model or in bfloat16, a value that rounds the other way moves all after it.
COARSE_TOLERANCE = 0.1
VARIED = 3  # the probes after these are for integers that must be valid indices


def probes(
    inputs: Sequence[Node], binding: sizes.Binding | None = None, *, plain: bool = False
) -> Iterator[dict[Node, Tensor]]:
    """Values of both signs; positive ones, for roots and logarithms; and large ones, as of pixels.

    They never come from a user's call, whose zeros could hide any fault. `plain` integers are
    0 or 1, which suits masks as well as token ids.
    """
    generator = torch.Generator().manual_seed(0)
    shapes = {x: sizes.at(x.shape, binding or {}) for x in inputs}
    normal = {x: torch.randn(shapes[x], generator=generator, dtype=torch.float32) for x in inputs}
    changes = lambda x: x, lambda x: x.abs() + 0.25, lambda x: 100 * x, torch.clone, torch.abs
    for turn, change in enumerate(changes):
        kind = max(turn, VARIED) if plain else turn
        yield {
            x: change(values) if x.dtype.is_floating_point else _whole(values, x.dtype, kind)
            for x, values in normal.items()
        }


def _whole(normal: Tensor, dtype: torch.dtype, turn: int) -> Tensor:
    """The varied ones are never 0, by which a framework's division may crash."""
    if dtype == torch.bool or turn >= VARIED:
        return ((normal > -0.5) & (turn <= VARIED)).to(dtype)
    size = (normal.abs() * (1, 2, 10)[turn]).ceil().clip(1, 30)
    return (size if turn == 1 or not dtype.is_signed else size.copysign(normal)).to(dtype)


def agrees(got: Tensor, want: Tensor, tolerance: float = TOLERANCE) -> bool:
    """Whether nothing speaks against `got`. Only if `want` `tells` does that speak for it."""
    if got.shape != want.shape or not want.numel():
        return got.shape == want.shape
    if want.dtype in (torch.int8, torch.uint8):  # it may have been rounded from a near tie
        apart = (got.int() - want.int()).abs()
        return bool(
            apart.max() <= max(1, 255 * tolerance) and apart.sum() <= 20 * tolerance * apart.numel()
        )
    if not want.is_floating_point():
        return got.equal(want)
    allowed = tolerance * float(want.nan_to_num(0, 0, 0).abs().max())
    return bool(got.allclose(want, 0, allowed, equal_nan=True))


def tells(want: Tensor) -> bool:
    """NaNs and zeros come out of wrong code as readily as out of right code."""
    return not want.isnan().any() and bool(want.nan_to_num(0, 0, 0).any())


def difference(got: Tensor, want: Tensor) -> float:
    return float((got.double() - want.double()).where(got != want, 0).abs().max())
