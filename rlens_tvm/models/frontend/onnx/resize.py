"""ONNX's Resize and GridSample. A resize is a weighted sum along each axis in turn."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from rlens_tvm.ir.dtypes import FLOAT32, INT64, Array
from rlens_tvm.models import operators as ops
from rlens_tvm.models.graph.nodes import Node, constant
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.operators import indexing

_F = np.float32  # ONNX Runtime places its samples in this type, and a tie may hang on that
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def resize(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Node:
    listed, crops = axes or range(x.rank), coordinate_transformation_mode == "tf_crop_and_resize"
    regions = roi.entries if roi and crops else [0] * len(listed) + [1] * len(listed)
    lengths = [x.shape[axis] for axis in listed]
    y, outside = x if mode == "nearest" else ops.as_float(x), list[Node]()
    for n, (out, scale) in enumerate(_targets(lengths, scales, sizes, keep_aspect_ratio_policy)):
        region = regions[n :: len(listed)]
        if (out, scale, region) == (lengths[n], 1, [0, 1]):
            continue
        size, out = ops.fixed([lengths[n], out], "the sizes that it changes")
        at = _coordinates(coordinate_transformation_mode, size, out, _F(scale), *map(_F, region))
        if mode == "nearest":
            places, weights = _NEAREST[nearest_mode](at)[:, None], np.ones((out, 1))
        else:
            places, weights = _taps(at, mode, cubic_coeff_a, min(scale, 1) if antialias else 1)
            weights *= (places >= 0) & (places < size) if exclude_outside else 1
            weights /= np.where(total := weights.sum(1, keepdims=True), total, 1)
        y = indexing.mix(y, listed[n], places.clip(0, size - 1), weights)
        outside += [ops.by_channel(constant((at < 0) | (at > size - 1)), x, listed[n])] * crops
    for test in outside:
        y = ops.WHERE(test, ops.full([], extrapolation_value, y.dtype), y)
    return ops.cast(y, x.dtype)


def _targets(lengths: list[Any], scales: Any, sizes: Any, policy: str) -> list[tuple[Any, float]]:
    """Each axis's new size and its scale."""
    if not sizes or not sizes.value.numel():
        pairs = zip(lengths, scales.entries, strict=True)
        return [
            (n if s == 1 else int(_F(*ops.fixed([n], "what it scales")) * _F(s)), s)
            for n, s in pairs
        ]
    pairs = zip(lengths, sizes.entries, strict=True)
    ratios: list[Any] = [1.0 if n == out else _ratio(out, n) for n, out in pairs]
    if policy == "stretch":
        return list(zip(sizes.entries, ratios, strict=True))
    scale = {"not_larger": min, "not_smaller": max}[policy](ratios)
    return [(math.floor(scale * n + 0.5), scale) for n in ops.fixed(lengths, "its sizes")]


def _ratio(*sizes: Any) -> Any:
    new, old = ops.fixed(sizes, "the sizes that it changes")
    return _F(new) / _F(old)


def _coordinates(mode: str, size: int, out: int, scale: Any, start: Any, end: Any) -> Any:
    """Where in the input each output lies."""
    steps, last = np.arange(out, dtype=_F), _F(max(1, out - 1))
    centres = (steps + _F(0.5)) / scale - _F(0.5)
    crop = start * (size - 1) + steps * (end - start) * (size - 1) / last
    return {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + _F(size / 2) * (1 - out / (scale * size)),
        "pytorch_half_pixel": centres * (out > 1),
        "align_corners": steps * (size - 1) / last,
        "asymmetric": steps / scale,
        "tf_half_pixel_for_nn": (steps + _F(0.5)) / scale,
        "tf_crop_and_resize": crop if out > 1 else steps + (start + end) * (size - 1) / 2,
    }[mode]


def _cubic(a: float, distance: Any, is_near: bool) -> Any:
    """Keys's kernel, within a distance of 1 or from there to 2."""
    if is_near:
        return (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * a


def _taps(at: Array, mode: str, a: float, narrowing: float) -> tuple[Array, Array]:
    reach = math.ceil({"linear": 1, "cubic": 2}[mode] / narrowing)
    places = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(places - at[:, None]) * narrowing
    if mode == "linear":
        return places, (1 - distance).clip(0)
    near, far = (_cubic(a, distance, is_near) for is_near in (True, False))
    return places, np.where(distance < 1, near, far * (distance < 2))


def grid_sample(x: Node, grid: Node, *, mode: str, padding_mode: str, align_corners: int) -> Node:
    sizes = ops.fixed(x.shape[2:], "the size of its image")
    if (mode := mode.removeprefix("bi")) == "cubic" and len(sizes) > 2:
        raise Unsupported("cubic sampling is for two axes")
    choices = [
        _samples(
            indexing.select(grid, -1, -1 - axis), size, mode, padding_mode, bool(align_corners)
        )
        for axis, size in enumerate(sizes)
    ]
    image, terms = ops.move(x, 1, -1), []
    for taps in itertools.product(*choices):
        places, weights = zip(*taps, strict=True)
        value = indexing.index(image, [ops.counter(places[0], 0), *places])
        weight = ops.unsqueeze(reduce(Node.__mul__, weights), [-1])
        terms.append(ops.WHERE(ops.EQUAL(weight, 0.0), 0.0, value * weight))
    return ops.move(reduce(Node.__add__, terms), -1, 1)


def _samples(
    position: Node, size: int, mode: str, padding: str, corners: bool
) -> list[tuple[Node, Node]]:
    """Along one axis, the places to read and their weights."""
    at = (position + 1) / 2 * (size - 1) if corners else ((position + 1) * size - 1) / 2
    first = ops.ROUND(at) if mode == "nearest" else ops.FLOOR(at)
    part, cubic = at - first, partial(_cubic, -0.75)
    weights = {0: ops.full(at.shape, 1, FLOAT32)}
    if mode == "linear":
        weights = {0: -part + 1, 1: part}
    elif mode == "cubic":
        weights = {n: cubic(ops.ABS(part - n), n in (0, 1)) for n in range(-1, 3)}
    taps = []
    for offset, weight in weights.items():
        place, period = ops.cast(first, INT64) + offset, max(1, 2 * size - 2 * corners)
        if padding == "reflection":
            place = ops.REMAINDER(place, period)
            place = ops.MINIMUM(place, -place + (period - (not corners)))
        inside = ops.clip(place, 0, size - 1)
        is_read = ops.EQUAL(place, inside) if padding == "zeros" else Node.of(True)
        taps.append((inside, ops.WHERE(is_read, weight, 0.0)))
    return taps
