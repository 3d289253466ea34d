"""ONNX's convolutions and poolings."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from rlens_tvm.models import operators as ops
from rlens_tvm.models.frontend.translation import Translator
from rlens_tvm.models.graph.nodes import Node
from rlens_tvm.models.graph.sizes import Shape, most, product
from rlens_tvm.models.operators import indexing, quantized, windows

Ints = Sequence[int]


def _window(
    x: Node, taps: Shape, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> windows.Window:
    axes = x.rank - 2
    strides, gaps = strides or [1] * axes, dilations or [1] * axes
    totals = [
        most(0, (size - 1) // stride * stride + (count - 1) * gap + 1 - size)
        for size, count, stride, gap in zip(x.shape[2:], taps, strides, gaps, strict=True)
    ]
    sides = _sides(totals, auto_pad, pads)
    return windows.window(strides, gaps, sides[:axes], sides[axes:])


def _sides(totals: Shape, auto_pad: str, pads: Ints) -> Shape:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    sides: dict[str, Shape] = {"NOTSET": pads, "VALID": ()}
    sides |= {"SAME_UPPER": less + more, "SAME_LOWER": more + less}
    return sides[auto_pad or "NOTSET"] or [0] * 2 * len(totals)


def _convolution(compute: Any) -> Translator:
    """`compute` takes the inputs, and a function from the data and the weights to their window."""

    def translator(
        *inputs: Node | None,
        auto_pad: str,
        group: int,
        kernel_shape: Ints = (),  # the weights have it too
        pads: Ints = (),
        strides: Ints = (),
        dilations: Ints = (),
    ) -> Any:
        def frame(x: Node, weights: Node) -> tuple[windows.Window, int]:
            return _window(x, weights.shape[2:], auto_pad, pads, strides, dilations), group

        return compute(frame, *inputs)

    return translator


def _conv(frame: Any, x: Node, weights: Node, bias: Node | None = None) -> Node:
    return windows.convolve(x, weights, bias, *frame(x, weights))


def _conv_integer(frame: Any, x: Node, weights: Node, zero: Any = None, zeros: Any = None) -> Node:
    weights, zeros = quantized.signed(weights, zeros)
    operands, (window, groups) = (x, weights, quantized.one_zero(x, zero), zeros), frame(x, weights)
    ops.fixed(x.shape[1:], "the size of a quantized image")
    return windows.in_plane(windows.INTEGER_CONV, *operands, frame=window, groups=groups)


def _linear_conv(frame: Any, *inputs: Node) -> Node:
    x, x_scale, x_zero, weights, scales, zeros, out_scale, out_zero, *bias = inputs
    sums = _conv_integer(frame, x, weights, x_zero, zeros)
    scales = ops.by_channel(scales * ops.reshape(x_scale, []), sums)
    shift = ops.as_float(ops.by_channel(bias[0], sums)) * scales if bias else None
    return quantized.QUANTIZE(ops.affine(ops.as_float(sums), scales, shift), out_scale, out_zero)


def _conv_transpose(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Ints = (),  # the weights have it too
    pads: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Node:
    axes = x.rank - 2
    more = output_padding or [0] * axes
    strides, gaps = strides or [1] * axes, dilations or [1] * axes
    each = zip(x.shape[2:], weights.shape[2:], strides, gaps, more, strict=True)
    whole = [(n - 1) * step + (taps - 1) * gap + 1 + extra for n, taps, step, gap, extra in each]
    out: Shape = output_shape[-axes:]
    if not out and auto_pad.startswith("SAME"):
        out = [size * step for size, step in zip(x.shape[2:], strides, strict=True)]
    totals = [most(0, have - want) for have, want in zip(whole, out or whole, strict=True)]
    sides = _sides(totals, "SAME_LOWER" if out and auto_pad != "SAME_UPPER" else auto_pad, pads)
    out = out or [size - sum(sides[axis::axes]) for axis, size in enumerate(whole)]
    frame = windows.window(strides, gaps, sides[:axes], sides[axes:])
    return windows.convolve_transposed(x, weights, bias, frame, group, out)


def _pool(
    kind: str,
    x: Node,
    *,
    auto_pad: str,
    kernel_shape: Ints,
    results: Ints,
    ceil_mode: int = 0,
    storage_order: int = 0,
    count_include_pad: int = 0,
    p: int = 0,
    pads: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
) -> list[Node]:
    frame = _window(x, kernel_shape, auto_pad, pads, strides, dilations)
    out = windows.pooled_sizes(x, kernel_shape, frame, bool(ceil_mode))
    if p:
        sums = windows.pool(ops.power(ops.ABS(x), p), kind, kernel_shape, frame, out)
        return [ops.power(sums, 1 / p)]
    values = windows.pool(x, kind, kernel_shape, frame, out, bool(count_include_pad))
    if 1 not in results:
        return [values]
    order = [0, 1, *range(2, x.rank)[:: -1 if storage_order else 1]]
    numbers = ops.reshape(ops.COUNT(size=x.elements), [x.shape[axis] for axis in order])
    numbers = ops.permute(numbers, order)
    return [values, windows.positions_of_maxima(x, kernel_shape, frame, out, numbers, False)]


def _unpool(
    x: Node,
    places: Node,
    shape: Any = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    axes = x.rank - 2
    each = zip(x.shape[2:], kernel_shape, strides or [1] * axes, strict=True)
    sizes = [(n - 1) * step + taps - sum(pads[a::axes]) for a, (n, taps, step) in enumerate(each)]
    whole = shape.entries if shape else [*x.shape[:2], *sizes]
    zeros = ops.full([product(whole)], 0, x.dtype)
    flat = indexing.scatter(zeros, 0, ops.reshape(places, [-1]), ops.reshape(x, [-1]), None, False)
    return ops.reshape(flat, whole)


def _columns_to_image(
    x: Node, image: Node, block: Node, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Node:
    """Each value is added where unfolding an image would have read it. Padding goes to place 0."""
    area, taps = product(image.entries), block.entries
    numbers = ops.reshape(ops.COUNT(size=area) + 1, [1, 1, *image.entries])
    frame = _window(numbers, taps, "NOTSET", pads, strides, dilations)
    met = windows.unfolded(numbers, taps, frame, 0)
    places = ops.permute(ops.reshape(met, [-1, math.prod(taps)]), (1, 0))
    values = ops.reshape(x, [x.shape[0], -1, *places.shape])
    zeros = ops.full([*values.shape[:2], area + 1], 0, x.dtype)
    sums = ops.along(indexing.put(zeros, [None, None, places], values, ops.ADD), 2, 1, None)
    return ops.reshape(sums, [*values.shape[:2], *image.entries])


def _lrn(x: Node, alpha: float, beta: float, bias: float, size: int) -> Node:
    rows = ops.reshape(x * x, (x.shape[0], 1, x.shape[1], -1))
    frame = windows.window((1, 1), (1, 1), ((size - 1) // 2, 0), (size // 2, 0))
    sums = ops.reshape(windows.pool(rows, "sum", (size, 1), frame, rows.shape[2:]), x.shape)
    return x / ops.power(sums * (alpha / size) + bias, beta)


def _depth_to_space(x: Node, blocksize: int, mode: str) -> Node:
    (n, _, h, w), b = x.shape, blocksize
    forms = {"DCR": ((b, b, -1), (3, 4, 1, 5, 2)), "CRD": ((-1, b, b), (1, 4, 2, 5, 3))}
    sizes, order = forms[mode]
    blocks = ops.permute(ops.reshape(x, (n, *sizes, h, w)), (0, *order))
    return ops.reshape(blocks, (n, -1, h * b, w * b))


def _space_to_depth(x: Node, blocksize: int, mode: str = "DCR") -> Node:
    (n, c, h, w), b = x.shape, blocksize
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    blocks = ops.permute(ops.reshape(x, (n, c, h // b, b, w // b, b)), order)
    return ops.reshape(blocks, (n, -1, h // b, w // b))


TRANSLATORS: dict[str, Translator] = {
    "Conv": _convolution(_conv),
    "ConvInteger": _convolution(_conv_integer),
    "QLinearConv": _convolution(_linear_conv),
    "ConvTranspose": _conv_transpose,
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "avg"),
    "LpPool": partial(_pool, "sum"),
    "MaxUnpool": _unpool,
    "Col2Im": _columns_to_image,
    "LRN": _lrn,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "GlobalMaxPool": lambda x: ops.reduce(x, "max", range(2, x.rank)),
    "GlobalAveragePool": lambda x: ops.reduce(x, "mean", range(2, x.rank)),
    "GlobalLpPool": lambda x, p: ops.norm(x, p, range(2, x.rank)),
}
