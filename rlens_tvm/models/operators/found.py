"""Operators whose results' sizes depend on values, and others that look at values as a run goes."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlens_tvm.ir.dtypes import BOOL, FLOAT32, INT64
from rlens_tvm.models import operators as ops
from rlens_tvm.models.codegen import routines
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.codegen.program import Routine
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.nodes import Node, Operator, first_shape
from rlens_tvm.models.graph.rounding import exact
from rlens_tvm.models.graph.sizes import Extent, Shape, least, product
from rlens_tvm.models.operators import indexing

# From what decides a size, the node that counts it, and its bound if the model implies one: the
# size, and the node that sets it as the model runs.
Find = Callable[[Hashable, Node, Extent | None], tuple[Extent, Node]]

# Its second operand, once the first has been computed.
AFTER = Operator(
    "after", lambda _, x: x, lambda _, x: x, lambda places, n: places[n.inputs[1]], exact
)


def _refuse(wrong: Tensor, complaint: str) -> Tensor:
    if wrong.any():
        raise IndexError(complaint)
    return torch.tensor(0)


def _lower_refuse(places: Places, node: Node) -> Routine:
    wrong = places.dense(node.inputs[0])
    body = f"EACH(i, {sizes.text(product(wrong.shape))}) *fault |= t0[i];"
    return Routine("check", body, [wrong, View.like(node)], 0, node.attrs["complaint"])


REFUSE = Operator("refuse", _refuse, lambda *_, **__: [], _lower_refuse, exact, may_fail=True)


def _first(x: Node, found: tuple[Extent, Node]) -> Node:
    return AFTER(found[1], ops.SLICE(x, axis=0, start=0, count=found[0], step=1))


def _lower_true_places(places: Places, node: Node) -> Routine:
    (size,), tensors = node.shape, [places.dense(node.inputs[0]), View.like(node)]
    return routines.call("true_places", tensors, size, work=0)


TRUE_PLACES = Operator(
    "true_places",
    lambda x: functional.pad(x.nonzero()[:, 0], (0, len(x) - int(x.sum()))),
    first_shape,
    _lower_true_places,
    exact,
)


def true_places(x: Node, find: Find) -> Node:
    """The positions of its values other than 0, as if it had one axis."""
    flat = ops.reshape(ops.truth(x), [x.elements])
    count = ops.reshape(ops.reduce(ops.cast(flat, INT64), "sum", [0]), [])
    return _first(TRUE_PLACES(flat), find(x, count, x.elements))


def nonzero(x: Node, find: Find) -> Node:
    """A row of coordinates for each axis."""
    places, shape = ops.unsqueeze(true_places(x, find), [0]), x.shape or (1,)
    steps = (ops.FLOOR_DIVIDE(places, product(shape[n + 1 :])) for n in range(len(shape)))
    return ops.concat([ops.REMAINDER(*pair) for pair in zip(steps, shape, strict=True)], 0)


def arange(start: Node, end: Node, step: Node, find: Find) -> Node:
    key = tuple(x.number if x.is_constant else x for x in (start, end, step))
    start, end, step = (ops.reshape(x, []) for x in (start, end, step))
    if start.dtype.is_float:
        count = ops.cast(ops.CEIL((end - start) / step), INT64)
    else:
        count = -ops.divide(ops.FLOOR_DIVIDE, ops.cast(start, INT64) - end, step)
    size, setter = find(key, ops.MAXIMUM(count, 0), None)
    return ops.cast(AFTER(setter, ops.COUNT(size=size)), start.dtype) * step + start


def _suppress(
    boxes: Tensor, scores: Tensor, most: Tensor, overlap: Tensor, *floor: Tensor, rows: int
) -> Tensor:
    """A row with the count, and then one for each box that is kept: its image, class and number."""
    kept, corners = [], boxes.numpy()
    areas = (corners[..., 2] - corners[..., 0]) * (corners[..., 3] - corners[..., 1])
    for image, kind in np.ndindex(*scores.shape[:2]):
        own, area, all_corners = scores[image, kind], areas[image], corners[image]
        order = own.argsort(stable=True, descending=True)
        left = order[own[order] > floor[0] if floor else ~own[order].isnan()].numpy()
        for _ in range(min(int(most), len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            kept.append([image, kind, best])
            low = np.maximum(all_corners[left, :2], all_corners[best, :2])
            sides = (np.minimum(all_corners[left, 2:], all_corners[best, 2:]) - low).clip(0)
            with np.errstate(all="ignore"):
                shared = sides[:, 0] * sides[:, 1]
                left = left[~(shared / (area[left] + area[best] - shared) > overlap.numpy())]
    return functional.pad(torch.tensor([[len(kept)] * 3, *kept]), (0, 0, 0, rows - len(kept)))


def _lower_suppress(places: Places, node: Node) -> Routine:
    boxes, scores, most, overlap, *floor = map(places.dense, node.inputs)
    left = View.new(scores.shape[2:], None, INT64)
    tensors = boxes, scores, most, overlap, (*floor, overlap)[0], left, View.like(node)
    return routines.call("suppress", tensors, *scores.shape, len(floor), work=0)


SUPPRESS = Operator("suppress", _suppress, lambda *_, rows: [rows + 1, 3], _lower_suppress, exact)


def suppress(
    boxes: Node, scores: Node, most: Node, overlap: Node, floor: Node | None, find: Find
) -> Node:
    """`boxes` have their lower corner first."""
    images, classes, count = scores.shape
    rows = images * classes * (count if most.number is None else least(count, int(most.number)))
    limits = (ops.reshape(x, []) for x in (most, overlap, floor) if x)
    kept = SUPPRESS(boxes, scores, *limits, rows=rows)
    total = indexing.select(indexing.select(kept, 0, 0), 0, 0)
    return _first(ops.along(kept, 0, 1, None), find(kept, total, rows))


def _noise(shape: Shape, stream: int) -> Tensor:
    """SplitMix64's mixing of each element's number, for the seed 0."""
    count: Any = product(shape)
    bits = np.arange(count, dtype=np.uint64) + np.uint64(stream << 32)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return torch.from_numpy(((bits >> np.uint64(41)).astype(np.float32) + 0.5) / 2**23).view(shape)  # type: ignore[arg-type]


def _lower_noise(_: Places, node: Node) -> Routine:
    return routines.call("noise", [View.like(node)], node.elements, node.attrs["stream"], "d[SEED]")


NOISE = Operator("noise", _noise, lambda shape, stream: shape, _lower_noise, exact)


def uniform(shape: Shape, stream: int) -> Node:
    """Between 0 and 1, and never either. Each `stream` is independent of the others."""
    like = ops.full(sizes.at(tuple(shape), {}), 0, FLOAT32)
    attrs = {"shape": tuple(shape), "stream": stream % 2**31}
    return replace(like, op=NOISE, shape=tuple(shape), inputs=(), attrs=attrs)


def normal(shape: Shape, stream: int) -> Node:
    radius = ops.SQRT(ops.LOG(uniform(shape, 2 * stream)) * -2.0)
    return radius * ops.COS(uniform(shape, 2 * stream + 1) * (2 * np.pi))


def refused_unless(holds: Node, complaint: str, x: Node) -> Node:
    """`x`, in a run where all of those hold. Any other fails with that complaint."""
    if holds.is_constant and holds.value.all():
        return x
    return AFTER(REFUSE(ops.LOGICAL_NOT(ops.cast(holds, BOOL)), complaint=complaint), x)
