"""Pools regions of an image into grids of a fixed size, by bilinear samples."""

import math

import torch
from torch import Tensor

from rlens_tvm.models.codegen import routines
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.codegen.program import Routine
from rlens_tvm.models.codegen.views import CHANNELS_LAST, View
from rlens_tvm.models.graph.nodes import Node, Operator
from rlens_tvm.ops.workload import ACCURACY

MOST_SAMPLES = 1024  # along one side of a cell, where the region's size decides their number


def _taps(
    start: Tensor, length: Tensor, cells: int, ratio: int, size: int
) -> tuple[Tensor, Tensor]:
    """Along one axis, the places and weights of each cell's samples: [cells, samples, 2]."""
    width = length / cells
    samples = ratio or math.ceil(width.nan_to_num(0).clip(0, MOST_SAMPLES))
    within = (torch.arange(samples) + 0.5) * width / samples
    at = (start + torch.arange(cells)[:, None] * width + within)[..., None]
    near = at.nan_to_num(0).clip(0, size - 1)
    places = (near.long() + torch.arange(2)).clip(max=size - 1)
    weights = torch.cat([1 - near.frac(), near.frac()], -1)
    return places, weights.where((at >= -1) & (at <= size), 0)


def _align(
    x: Tensor, regions: Tensor, images: Tensor, grid: tuple[int, int], ratio: int, takes_max: bool
) -> Tensor:
    """A region is its corner and its extent, each with y first."""
    out = x.new_zeros(len(regions), x.shape[1], *grid)
    for pooled, region, image in zip(out, regions, images, strict=True):
        (ys, down), (xs, across) = (
            _taps(region[n], region[2 + n], grid[n], ratio, x.shape[2 + n]) for n in (0, 1)
        )
        if ys.numel() and xs.numel():
            weights = down.flatten(1)[:, :, None, None] * across.flatten(1)
            terms = (x[image][:, ys.flatten(1)][..., xs.flatten(1)] * weights).where(
                weights != 0, 0
            )
            count = ys.shape[1] * xs.shape[1]
            pooled[:] = terms.amax((2, 4)) if takes_max else terms.sum((2, 4)) / count
    return out


def _lower(places: Places, node: Node) -> Routine:
    (x, regions, images), attrs = node.inputs, node.attrs
    given = places.dense(x, CHANNELS_LAST), places.dense(regions), places.dense(images)
    settings = *x.shape[1:], regions.shape[0], *attrs["grid"], attrs["ratio"], MOST_SAMPLES
    tensors = [*given, View.like(node, CHANNELS_LAST)]
    return routines.call(
        "align_regions", tensors, *settings, attrs["takes_max"], work=node.elements
    )


ALIGN = Operator(
    "align",
    _align,
    lambda x, regions, images, grid, **_: [regions[0], x[1], *grid],
    _lower,
    lambda _, value, x, *rest, **__: torch.full_like(value, ACCURACY) * x.abs().max(),
    float_only=True,
)
