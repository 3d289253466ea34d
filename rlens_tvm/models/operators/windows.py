"""Convolution and pooling over any number of spatial axes, written in those over two."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rlens_tvm.ir.dtypes import FLOAT32, INT64
from rlens_tvm.ir.spec import Pair
from rlens_tvm.models import operators as ops
from rlens_tvm.models.codegen import routines
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.codegen.program import Layer, Routine
from rlens_tvm.models.codegen.terms import Literal
from rlens_tvm.models.codegen.views import CHANNELS_LAST, View
from rlens_tvm.models.graph.nodes import Node, Operator, constant
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.rounding import as_sum
from rlens_tvm.models.graph.sizes import Extent, Shape, bounds, changed, least, product, varies
from rlens_tvm.models.operators import indexing
from rlens_tvm.ops.conv2d import Conv2d


@dataclass(frozen=True)
class Window:
    """Of a pooling or a convolution. Each field has a number for each spatial axis."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    def outputs(self, sizes: Shape, taps: Shape) -> list[Extent]:
        axes = zip(sizes, taps, self.stride, self.dilation, self.before, self.after, strict=True)
        return [(n + a + b - (count - 1) * gap - 1) // s + 1 for n, count, s, gap, a, b in axes]


def _conv(x: Tensor, weights: Tensor, window: Window, groups: int) -> Tensor:
    padded = ops.PAD.meaning(x, window.before, window.after)
    return functional.conv2d(padded, weights, None, window.stride, 0, window.dilation, groups)


def _conv_shape(x: Shape, weights: Shape, *_: Shape, window: Window, groups: int) -> Shape:
    return [x[0], weights[0], *window.outputs(x[2:], weights[2:])]


def _lower_conv(places: Places, node: Node) -> Layer[Any]:
    (x, weights, *zeros), window, groups = node.inputs, node.attrs["window"], node.attrs["groups"]
    dtype, keys, more = ops.number_types(places, node, weights.shape[0], narrows=groups == 1)
    data, pad = places.dense(x, CHANNELS_LAST, dtype), tuple(map(min, window.before, window.after))
    if pad != window.before:  # a kernel has its extra padding at the end
        extra = (0, 0, *(have - kept for have, kept in zip(window.before, pad, strict=True)))
        fill = places[zeros[0]] if zeros else Literal(0, FLOAT32)
        data = places.padded(data, x.shape, extra, (0,) * 4, fill, CHANNELS_LAST)
    shape: Any = (*data.shape, *weights.shape)
    n, c, h, w, k, _, r, s = shape
    images, times = (1, n) if varies(n) else (n, 1)
    workload = Conv2d(
        *(images, c, h, w, k, r, s),
        stride=window.stride,
        pad=(pad[0], pad[1]),
        dilation=window.dilation,
        groups=groups,
        layout="nhwc",
        trail=(window.after[0] - pad[0], window.after[1] - pad[1]),
        const=weights.is_constant,
        **keys,
    )
    filters = weights.value if weights.is_constant else places.dense(weights)
    return Layer(workload, data, View.like(node, CHANNELS_LAST), filters, more, times=times)


CONV = Operator("conv", _conv, _conv_shape, _lower_conv, as_sum, float_only=True, narrows=True)
INTEGER_CONV = ops.for_integers(CONV, trailing=3)


def _pool(
    x: Tensor, kind: str, size: Pair, window: Window, out: Pair, counts_padding: bool
) -> Tensor:
    """`kind` is max, sum or avg. What a window meets beyond the padding never counts."""
    neutral = -math.inf if kind == "max" else 0.0
    settings = zip(size, out, *astuple(window), strict=True)
    for axis, (taps, count, stride, gap, before, after) in enumerate(settings, 2):
        length, results = x.shape[axis], []
        for start in range(-before, count * stride - before, stride):
            places = range(start, min(start + taps * gap, length + after), gap)
            inside = [place for place in places if 0 <= place < length]
            met = x.index_select(axis, torch.tensor(inside, dtype=torch.int64))
            met = ops.PAD.meaning(met.movedim(axis, -1), [0], [1], neutral)
            total = met.amax(-1) if kind == "max" else met.sum(-1)
            counted = len(places if counts_padding else inside)
            results.append(total / counted if kind == "avg" else total)
        x = torch.stack(results, axis)
    return x


def _lower_pool(places: Places, node: Node) -> Routine:
    (x,), attrs, window = node.inputs, node.attrs, node.attrs["window"]
    source = places.dense(x, CHANNELS_LAST)
    axes = zip(source.shape[2:], attrs["out"], attrs["size"], *astuple(window), strict=True)
    down, across = (f"(axis){{{', '.join(map(routines.in_c, axis))}}}" for axis in axes)
    settings = *source.shape[:2], down, across, attrs["kind"].upper(), attrs["counts_padding"]
    return routines.call("pool", [source, View.like(node, CHANNELS_LAST)], *settings)


POOL = Operator(
    "pool",
    _pool,
    lambda x, out, **_: [*x[:2], *out],
    _lower_pool,
    ops.as_its_kind,
    terms=ops.terms_of_each,
    float_only=True,
)


def window(*fields: Shape) -> Window:
    """From the stride, the dilation, and the padding before and after."""
    return Window(*(tuple(ops.fixed(field, "a window's padding")) for field in fields))


def _planar(frame: Window) -> Window:
    """Its last two axes. One of a single axis becomes one of a single row."""
    fields = (1, *frame.stride), (1, *frame.dilation), (0, *frame.before), (0, *frame.after)
    return Window(*(field[-2:] for field in fields))


def _first_and_rest(frame: Window) -> list[Window]:
    return [Window(*(own[part] for own in astuple(frame))) for part in (slice(1), slice(1, None))]


def _image(x: Node) -> Node:
    return ops.reshape(x, (*x.shape[:2], *(1, *x.shape[2:])[-2:]))


def unfolded(x: Node, taps: Shape, frame: Window, fill: float, out: Shape | None = None) -> Node:
    """[N, C, *outputs, *taps] for the first spatial axes. Any others stay before the taps."""
    count = len(taps)
    out = out or frame.outputs(x.shape[2 : 2 + count], taps)
    axes = list(zip(range(2, x.rank), taps, frame.stride, frame.dilation, out, strict=False))
    for (axis, size, step, gap, outputs), before in zip(axes, frame.before, strict=True):
        beyond = (outputs - 1) * step + (size - 1) * gap + 1 - before - x.shape[axis]
        none = [0] * x.rank
        after = max(0, bounds(beyond)[1])
        x = ops.pad(x, changed(none, axis, before), changed(none, axis, after), fill)
    for axis, size, step, gap, outputs in axes:
        x = ops.along(ops.WINDOWS(x, axis=axis, taps=size, step=step, gap=gap), axis, 0, outputs)
    return x


def convolve(x: Node, weights: Node, bias: Node | None, frame: Window, groups: int) -> Node:
    ops.fixed(weights.shape, "the shape of a convolution's weights")
    if varies(x.shape[1:]):
        y = _by_products(x, weights, frame, groups)
    elif x.rank > 4:
        y = _by_planes(x, weights, frame, groups)
    else:
        y = in_plane(CONV, x, weights, frame=frame, groups=groups)
    return ops.affine(y, None, bias and ops.by_channel(bias, y))


def in_plane(
    op: Operator, x: Node, filters: Node, *zeros: Node, frame: Window, groups: int
) -> Node:
    """CONV or INTEGER_CONV, over one or two spatial axes."""
    y = op(_image(x), _image(filters), *zeros, window=_planar(frame), groups=groups)
    return ops.reshape(y, (*y.shape[:2], *y.shape[2 - x.rank :]))


def _by_planes(x: Node, weights: Node, frame: Window, groups: int) -> Node:
    """The taps along the first spatial axis become channels, and its outputs become images."""
    first, rest = _first_and_rest(frame)
    stacked = unfolded(x, weights.shape[2:3], first, 0)
    n, c, depth, *plane, taps = stacked.shape
    last = ops.reshape(ops.move(stacked, 1, -2), [n * depth, *plane, c * taps])
    filters = ops.reshape(weights, [weights.shape[0], -1, *weights.shape[3:]])
    y = convolve(ops.move(last, -1, 1), filters, None, rest, groups)
    return ops.move(ops.reshape(y, [n, depth, *y.shape[1:]]), 1, 2)


def _by_products(x: Node, weights: Node, frame: Window, groups: int) -> Node:
    """For an image whose size varies: a kernel's rows may, but not its edges."""
    taps, spatial = weights.shape[2:], x.rank - 2
    if any(bounds(size)[0] < 1 for size in frame.outputs(x.shape[2:], taps)):
        raise Unsupported("its input may be smaller than its filter; raise --dim's lower end")
    patches = ops.move(unfolded(x, taps, frame, 0), 1, -1)  # [N, *outputs, *taps, C]
    lead, filters = patches.shape[: 1 + spatial], ops.move(weights, 1, -1)
    if weights.shape[:2] == (groups, 1):
        terms = patches * ops.move(ops.squeeze(weights, [1]), 0, -1)
        y = ops.reduce(terms, "sum", range(1 + spatial, terms.rank - 1))
        return ops.move(ops.reshape(y, [*lead, groups]), -1, 1)
    channels, own, parts = weights.shape[1], weights.shape[0] // groups, []
    for g in range(groups):
        rows = ops.along(patches, -1, g * channels, (g + 1) * channels)
        columns = ops.reshape(ops.along(filters, 0, g * own, (g + 1) * own), [own, -1])
        rows = ops.reshape(rows, [*lead, columns.shape[1]])
        parts.append(ops.matmul(rows, ops.permute(columns, (1, 0))))
    return ops.move(ops.concat(parts, -1), -1, 1)


class _Phases(NamedTuple):
    """Along one axis of a transposed convolution, whose output is cut into steps of its stride."""

    offsets: list[int]  # how many steps back each tap's input lies, the farthest first
    taps: list[list[int]]  # of the filter, for each phase


def _phases(size: int, stride: int, gap: int) -> list[_Phases]:
    each = ([t for t in range(size)[::-1] if t * gap % stride == phase] for phase in range(stride))
    alike = itertools.groupby(each, lambda taps: [tap * gap // stride for tap in taps])
    return [_Phases(offsets, list(taps)) for offsets, taps in alike]


def convolve_transposed(
    x: Node, weights: Node, bias: Node | None, frame: Window, groups: int, out: Shape
) -> Node:
    """`out` are the result's spatial sizes, and `frame.before` is cut from its start."""
    is_finite = weights.is_constant and weights.value.isfinite().all()
    y = (_by_phases if is_finite else _by_taps)(x, weights, frame, groups)
    sizes = zip(out, frame.before, y.shape[2:], strict=True)
    after = (want + cut - have for want, cut, have in sizes)
    y = ops.pad(y, [0, 0, *(-cut for cut in frame.before)], [0, 0, *after], 0)
    return ops.affine(y, None, bias and ops.by_channel(bias, y))


def _by_taps(x: Node, weights: Node, frame: Window, groups: int) -> Node:
    """Adds each tap's products where they belong. No weight meets a zero beyond the edge."""
    spatial, (channels, own, *taps) = x.rank - 2, ops.fixed(weights.shape, "its weights' shape")
    filters = ops.move(ops.reshape(weights, [groups, channels // groups, -1]), 1, -1)
    filters = ops.reshape(filters, [-1, channels // groups, *[1] * spatial])
    ones, none = [1] * spatial, [0] * spatial
    y = convolve(x, filters, None, window(ones, ones, none, none), groups)
    y = ops.reshape(y, [x.shape[0], groups * own, *taps, *x.shape[2:]])
    for count, stride, gap in zip(taps, frame.stride, frame.dilation, strict=True):
        y = ops.unsqueeze(ops.move(y, -spatial, -1), [-1])  # [..., inputs, 1]
        lead = [0] * (y.rank - 1)
        y = ops.reshape(ops.pad(y, [*lead, 0], [*lead, stride - 1], 0), [*y.shape[:-2], -1])
        parts = (
            ops.pad(part, [*lead[1:], t * gap], [*lead[1:], (count - 1 - t) * gap], 0)
            for t, part in enumerate(ops.along(y, 2, t, t + 1) for t in range(count))
        )
        y = ops.squeeze(functools.reduce(operator.add, parts), [2])
    return y


def _by_phases(x: Node, weights: Node, frame: Window, groups: int) -> Node:
    """Each phase of the stride is a plain convolution of its own taps, so no product is with an
    inserted zero. Neighbouring phases whose taps lie alike share one.
    """
    spatial, (channels, own, *sizes) = x.rank - 2, ops.fixed(weights.shape, "its weights' shape")
    axes = list(zip(sizes, frame.stride, frame.dilation, strict=True))
    reach = [(size - 1) * gap // stride for size, stride, gap in axes]
    n, steps = x.shape[0], [size + more for size, more in zip(x.shape[2:], reach, strict=True)]

    def part(*chosen: _Phases) -> Node:
        """[N, *steps, groups, *phases, own]"""
        if len(chosen) < spatial:
            parts = [part(*chosen, phases) for phases in _phases(*axes[len(chosen)])]
            return ops.concat(parts, spatial + 2 + len(chosen))
        shape = [n, *steps, groups, *(len(phases.taps) for phases in chosen), own]
        if not all(phases.offsets for phases in chosen):
            return ops.full(shape, 0, x.dtype)
        filters = ops.reshape(weights, [groups, channels // groups, own, *sizes])
        for axis, phases in enumerate(chosen):
            filters = indexing.select(filters, 3 + 2 * axis, constant(phases.taps))
        tap_axes, phase_axes = range(4, filters.rank, 2), range(3, filters.rank, 2)
        filters = ops.permute(filters, [0, *phase_axes, 2, 1, *tap_axes])
        filters = ops.reshape(filters, [-1, *filters.shape[-1 - spatial :]])
        gaps = [gap // math.gcd(stride, gap) for _, stride, gap in axes]
        after = [more - phases.offsets[-1] for more, phases in zip(reach, chosen, strict=True)]
        plain = window([1] * spatial, gaps, [phases.offsets[0] for phases in chosen], after)
        return ops.reshape(ops.move(convolve(x, filters, None, plain, groups), 1, -1), shape)

    y = part()
    pairs = (axis for step in range(1, spatial + 1) for axis in (step, step + spatial + 1))
    lengths = [size * stride for size, stride in zip(steps, frame.stride, strict=True)]
    y = ops.reshape(ops.permute(y, [0, *pairs, spatial + 1, -1]), [n, *lengths, groups * own])
    return ops.move(y, -1, 1)


def pool(
    x: Node, kind: str, size: Sequence[int], frame: Window, out: Shape, counts_padding: bool = False
) -> Node:
    """`out` are the result's spatial sizes, which say how the last window was rounded."""
    if x.rank > 4:  # one axis after another gives the same
        first, rest = _first_and_rest(frame)
        (n, c, depth, *plane), area = x.shape, product(out[1:])
        y = ops.reshape(x, [n, c * depth, *plane])
        y = pool(y, kind, size[1:], rest, out[1:], counts_padding)
        y = ops.move(ops.reshape(y, [n * c, depth, area]), 1, -1)
        y = pool(y, kind, size[:1], first, out[:1], counts_padding)
        return ops.reshape(ops.move(y, -1, 1), [n, c, *out])
    image, frame = _image(ops.as_float(x)), _planar(frame)
    # Taps beyond the padding never count, however many there are.
    axes = zip((1, *size)[-2:], image.shape[2:], frame.before, frame.after, strict=True)
    taps = tuple(min(count, bounds(sum(extent))[1]) for count, *extent in axes)
    attrs = {"size": taps, "window": frame, "out": (1, *out)[-2:]}
    y = POOL(image, kind=kind, counts_padding=bool(counts_padding), **attrs)
    return ops.reshape(ops.cast(y, x.dtype) if x.dtype.nbytes < 4 else y, [*x.shape[:2], *out])


def pooled_sizes(x: Node, size: Sequence[int], frame: Window, ceil_mode: bool) -> Shape:
    if not ceil_mode:
        return frame.outputs(x.shape[2:], size)
    longer = tuple(after + step - 1 for after, step in zip(frame.after, frame.stride, strict=True))
    rounded = replace(frame, after=longer).outputs(x.shape[2:], size)
    # No window starts in the padding at the end.
    axes = zip(rounded, x.shape[2:], frame.before, frame.stride, strict=True)
    return [least(count, (n + before - 1) // step + 1) for count, n, before, step in axes]


def positions_of_maxima(
    x: Node, size: Sequence[int], frame: Window, out: Shape, numbers: Node, nan_wins_last: bool
) -> Node:
    """Of each window's first maximum, that element of `numbers`, which broadcasts with `x`."""

    def rows(values: Node, fill: float) -> Node:
        met = unfolded(ops.broadcast(values, x.shape), size, frame, fill, out)
        return ops.reshape(met, [*x.shape[:2], *out, math.prod(size)])

    values, places = rows(ops.as_float(x), -math.inf), rows(numbers, -1)
    is_top = ops.EQUAL(values, ops.reduce(values, "max", [-1]))
    score = ops.cast(ops.LOGICAL_AND(is_top, ops.GREATER(places, -1)), INT64)
    if nan_wins_last:
        score = ops.WHERE(ops.is_nan(values), ops.counter(values, -1) + 2, score)
    return ops.squeeze(indexing.gather(places, -1, ops.position_of(score, "max", -1)), [-1])
