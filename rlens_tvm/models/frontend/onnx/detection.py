"""ONNX's operators for detectors, and those whose results' sizes depend on values."""

from collections.abc import Sequence
from typing import Any

import torch

from rlens_tvm.ir.dtypes import INT64
from rlens_tvm.models import operators as ops
from rlens_tvm.models.frontend.translation import Translator
from rlens_tvm.models.graph.nodes import Node, constant, evaluate
from rlens_tvm.models.operators import found, indexing, regions
from rlens_tvm.models.operators.found import Find


def cast_sizes(operands: Sequence[Node]) -> dict[Node, torch.Tensor]:
    """Those that are sizes which an exporter made floats, with their values."""
    casts = [x for x in operands if x.op is ops.CAST and x.dtype.is_float and x.inputs[0].is_known]
    return dict(zip(casts, evaluate(casts, {}), strict=True))


def _range(start: Node, end: Node, step: Node, *, find: Find) -> Node:
    casts = cast_sizes([start, end, step])
    known = [x.inputs[0] if x in casts else x for x in (start, end, step)]
    if all(x.is_known for x in known):
        numbers = map(ops.number, known)
        first, last, gap = (int(n) if isinstance(n, float) and n % 1 == 0 else n for n in numbers)
        return ops.arange(first, last, gap, start.dtype)
    return found.arange(start, end, step, find)


def _compress(x: Node, keeps: Node, *, find: Find, axis: int | None = None) -> Node:
    x, axis = (ops.reshape(x, [-1]), 0) if axis is None else (x, axis)
    keeps = ops.along(keeps, 0, 0, x.shape[axis])
    places = constant(keeps.value.nonzero()[:, 0]) if keeps.is_constant else None
    return indexing.select(x, axis, places or found.true_places(keeps, find))


def _suppress(
    boxes: Node,
    scores: Node,
    most: Any = None,
    overlap: Any = None,
    floor: Any = None,
    *,
    find: Find,
    center_point_box: int,
) -> Node:
    first, second = (ops.along(boxes, -1, n, n + 2) for n in (0, 2))
    corners = [ops.MINIMUM(first, second), ops.MAXIMUM(first, second)]
    if center_point_box:
        corners = [first - second / 2, first + second / 2]
    limits = most or Node.of(0), overlap or Node.of(0.0), floor
    return found.suppress(ops.concat(corners, -1), scores, *limits, find)


def align(
    x: Node,
    boxes: Node,
    images: Node,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str,
) -> Node:
    is_centred = coordinate_transformation_mode == "half_pixel"
    corners = indexing.select(boxes, 1, constant(torch.tensor([1, 0, 3, 2]))) * spatial_scale
    start, end = (ops.along(corners - 0.5 * is_centred, 1, n, n + 2) for n in (0, 2))
    extent = end - start if is_centred else ops.MAXIMUM(end - start, 1.0)
    operands = (
        ops.concat([start, extent], 1),
        indexing.checked(ops.cast(images, INT64), x.shape[0], False),
    )
    settings = {
        "ratio": sampling_ratio,
        "takes_max": int({"avg": False, "max": True}[mode.lower()]),
    }
    return regions.ALIGN(x, *operands, grid=(output_height, output_width), **settings)


TRANSLATORS: dict[str, Translator] = {
    "Range": _range,
    "NonZero": found.nonzero,
    "Compress": _compress,
    "NonMaxSuppression": _suppress,
    "RoiAlign": align,
}
