"""Inputs on which a wrong translation shows, and what counts as agreement."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rlens_tvm.models.graph import Node

TOLERANCE = 1e-3  # of the largest value


def probes(inputs: Sequence[Node]) -> Iterator[dict[Node, Tensor]]:
    """Values of both signs; positive ones, for roots and logarithms; and large ones, as of pixels.

    They never come from a user's call, whose zeros could hide any fault.
    """
    generator = torch.Generator().manual_seed(0)
    normal = {x: torch.randn(x.shape, generator=generator, dtype=torch.float32) for x in inputs}
    for change in (lambda x: x, lambda x: x.abs() + 0.25, lambda x: 100 * x):
        yield {
            node: values > 0 if node.value.dtype == torch.bool else change(values)
            for node, values in normal.items()
        }


def agrees(got: Tensor, want: Tensor) -> bool:
    """Whether nothing speaks against `got`. Only if `want` `tells` does that speak for it."""
    got, want = got.float(), want.float()
    allowed = TOLERANCE * float(want.nan_to_num(0, 0, 0).abs().max())
    return got.shape == want.shape and bool(got.allclose(want, 0, allowed, equal_nan=True))


def tells(want: Tensor) -> bool:
    """NaNs and zeros come out of wrong code as readily as out of right code."""
    return not want.isnan().any() and bool(want.nan_to_num(0, 0, 0).any())
