"""What each of the graph's operators computes, in torch, and the shape of its result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlens_tvm.ir.spec import Pair
from rlens_tvm.models.graph.refusals import TYING, Unsupported
from rlens_tvm.models.graph.sizes import Extent

Shape = Sequence[Extent]
Axes = tuple[int | None, ...]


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


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], fill: float = 0) -> Tensor:
    """`before` and `after` are for the last axes."""
    sides = [size for pair in zip(before[::-1], after[::-1], strict=True) for size in pair]
    return functional.pad(x, sides, value=fill)


def _slice(x: Tensor, axis: int, start: int, count: int, step: int) -> Tensor:
    first = start if step > 0 else start + (count - 1) * step
    part = x[(slice(None),) * axis + (slice(first, first + count * abs(step), abs(step)),)]
    return part if step > 0 else part.flip(axis)


def _conv(x: Tensor, weights: Tensor, window: Window, groups: int) -> Tensor:
    padded = _padded(x, window.before, window.after)
    return functional.conv2d(padded, weights, None, window.stride, 0, window.dilation, groups)


def _pool(
    x: Tensor, kind: str, size: Pair, window: Window, out: Pair, counts_padding: bool
) -> Tensor:
    """`kind` is max, sum or avg. What a window meets beyond the padding never counts."""
    neutral = -math.inf if kind == "max" else 0.0
    settings = size, out, window.stride, window.dilation, window.before, window.after
    for axis, (taps, count, stride, gap, before, after) in enumerate(
        zip(*settings, strict=True), 2
    ):
        length, results = x.shape[axis], []
        for start in range(-before, count * stride - before, stride):
            places = range(start, min(start + taps * gap, length + after), gap)
            inside = [place for place in places if 0 <= place < length]
            met = x.index_select(axis, torch.tensor(inside, dtype=torch.int64))
            met = _padded(met.movedim(axis, -1), [0], [1], neutral)
            total = met.amax(-1) if kind == "max" else met.sum(-1)
            counted = len(places if counts_padding else inside)
            results.append(total / counted if kind == "avg" else total)
        x = torch.stack(results, axis)
    return x


def _reduce(x: Tensor, kind: str, axes: tuple[int, ...]) -> Tensor:
    if kind == "centre":
        return x.mean(axes, True, dtype=torch.float64).to(x.dtype)
    for axis in axes:
        x = getattr(x, {"max": "amax", "min": "amin"}.get(kind, kind))(axis, True).to(x.dtype)
    return x


def _dividing(divide: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """An integer that is divided by zero is a fault of the run; here it must only not stop one."""
    return lambda x, y: divide(x, y if y.is_floating_point() else y.where(y != 0, 1))


def _quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    limits = torch.iinfo(zero.dtype)
    steps = (x / scale).round() + zero
    return steps.nan_to_num(limits.min).clip(limits.min, limits.max).to(zero.dtype)


def _index(index: Tensor, size: int, wraps: bool) -> Tensor:
    if ((index < -size * wraps) | (index >= size)).any():
        raise IndexError(f"an index is outside a size of {size}")
    return index.long() % max(size, 1)


def _positions(shape: Sequence[int], indices: Sequence[Tensor], axes: Axes) -> tuple[Tensor, ...]:
    given = iter(indices)

    def counter(axis: int) -> Tensor:
        return torch.arange(shape[axis]).view(-1, *[1] * (len(shape) - 1 - axis))

    return tuple(next(given) if axis is None else counter(axis) for axis in axes)


def _take(x: Tensor, *indices: Tensor, axes: Axes, shape: Sequence[int]) -> Tensor:
    """Each axis of `x` runs along that axis of the result, or for None follows the next index."""
    return x[_positions(shape, indices, axes)].expand(shape)


def _scatter(x: Tensor, updates: Tensor, *indices: Tensor, axes: Axes, kind: str | None) -> Tensor:
    """The reverse of `take`, in the updates' order. `kind` is the operator that joins them."""
    places = _positions(updates.shape, indices, axes)
    result, at = x.numpy().copy(), tuple(p.expand(updates.shape).numpy() for p in places)
    if kind:
        getattr(np, kind).at(result, at, updates.numpy())
    else:
        result[at] = updates.numpy()
    return torch.from_numpy(result)


def _integer_product(multiply: Callable[..., Tensor], trailing: int) -> Callable[..., Tensor]:
    def product(x: Tensor, weights: Tensor, zero_x: Tensor, zeros: Tensor, **more: Any) -> Tensor:
        centred = weights.double() - zeros.view(-1, *[1] * trailing)
        return multiply(x.double() - zero_x, centred, **more).round().int()

    return product


def _range(x: Tensor) -> Tensor:
    """The lowest and the highest value, with 0 among them. NaNs are passed over."""
    numbers = functional.pad(x.flatten().nan_to_num(0, math.inf, -math.inf), (0, 1))
    return torch.stack(numbers.aminmax())


def _attention(
    q: Tensor, k: Tensor, v: Tensor, *given: Tensor, masks: tuple[str, ...], strict: bool
) -> Tensor:
    """As ops/attention.py defines it. `masks` names the further operands."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    named, scores = dict(zip(masks, given, strict=True)), q @ k.mT / math.sqrt(q.shape[-1])
    if "fill" in named:
        scores = named["fill"].where(named["fill"] < 0, scores)
    scores = scores + named.get("mask", 0)
    is_blind = (scores == -math.inf).all(-1, keepdim=True) & (not strict)
    return scores.softmax(-1).where(~is_blind, 0) @ v


# native/model/elementwise.h has a function for each.
ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name)
        for name in (
            *("add", "subtract", "multiply", "divide", "maximum", "minimum", "negative", "abs"),
            *("sqrt", "rsqrt", "exp", "log", "expm1", "log1p", "erf", "tanh", "sigmoid", "relu"),
            *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh"),
            *("atanh", "atan2", "floor", "ceil", "round", "trunc", "sign", "clip", "where"),
            *("less", "less_equal", "greater", "greater_equal", "not_equal"),
            *("logical_not", "logical_and", "logical_or"),
            *("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor"),
            *("bitwise_left_shift", "bitwise_right_shift"),
        )
    },
    "equal": torch.eq,
    "power": torch.pow,
    "cast": lambda x, dtype: x.to(dtype),
    "floor_divide": _dividing(torch.floor_divide),
    "trunc_divide": _dividing(partial(torch.div, rounding_mode="trunc")),
    "remainder": _dividing(torch.remainder),
    "fmod": _dividing(torch.fmod),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "quantize": _quantize,
    "dequantize": lambda x, scale, zero: (x.int() - zero.int()).float() * scale,
}
COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"
# These only change how a tensor is looked at. A View has a method for each.
VIEWS: dict[str, Callable[..., Tensor]] = {
    "permute": lambda x, axes: x.permute(axes),
    "slice": _slice,
    "broadcast": lambda x, shape: x.expand(shape),
    "windows": lambda x, axis, taps, step, gap: x.unfold(axis, (taps - 1) * gap + 1, step)[
        ..., ::gap
    ],
}
MEANINGS: dict[str, Callable[..., Tensor]] = {
    **ELEMENTWISE,
    **VIEWS,
    "sizes": lambda entries, shape, dtype: torch.tensor(entries, dtype=dtype).view(shape),
    "count": lambda size: torch.arange(size),
    "reshape": lambda x, shape: x.reshape(shape),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "pad": _padded,
    "index": _index,
    "nonzero": lambda x: x,  # the run fails if any is zero
    "take": _take,
    "scatter": _scatter,
    "conv": _conv,
    "matmul": torch.matmul,
    "integer_conv": _integer_product(_conv, 3),
    "integer_matmul": _integer_product(torch.matmul, 0),
    "attention": _attention,
    "pool": _pool,
    "reduce": _reduce,
    "range": _range,
    "scan": lambda x, kind, axis: getattr(x, f"cum{kind}")(axis, dtype=x.dtype),
    "top": lambda x, count, largest: x.argsort(stable=True, descending=largest)[..., :count],
    "softmax": lambda x, axis: x.softmax(axis),
    "layer_norm": lambda x, scale, shift, epsilon: functional.layer_norm(
        x, x.shape[-1:], scale, shift, epsilon
    ),
}


def same(*sizes: Extent) -> Extent:
    for other in (size for size in sizes if size != sizes[0]):
        raise Unsupported(f"it needs the sizes {sizes[0]} and {other} to be equal; {TYING}")
    return sizes[0]


def broadcast_shape(*shapes: Shape) -> list[Extent]:
    rank = max(map(len, shapes))
    columns = zip(*((*[1] * (rank - len(shape)), *shape) for shape in shapes), strict=True)
    return [same(*[size for size in column if size != 1] or [1]) for column in columns]


def changed(shape: Shape, axis: int, size: Extent) -> list[Extent]:
    return [size if n == axis % len(shape) else old for n, old in enumerate(shape)]


def _matmul_shape(a: Shape, b: Shape, *_: Shape) -> Shape:
    same(a[-1], b[-2:][0])
    return [*broadcast_shape(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:]]


def _conv_shape(x: Shape, weights: Shape, *_: Shape, window: Window, groups: int) -> Shape:
    return [x[0], weights[0], *window.outputs(x[2:], weights[2:])]


def _concat_shape(*parts: Shape, axis: int) -> Shape:
    return [sum(own) if n == axis else same(*own) for n, own in enumerate(zip(*parts, strict=True))]


def _fitted(shape: Shape, *parts: Shape) -> Shape:
    for have, want in zip(broadcast_shape(shape, *parts), shape, strict=True):
        same(have, want)
    return shape


def _scatter_shape(x: Shape, updates: Shape, *indices: Shape, **_: Any) -> Shape:
    _fitted(updates, *indices)
    return x


# Used where a size varies; torch tells any other shape. With no entry, it is the first operand's.
SHAPES: dict[str, Callable[..., Shape]] = {
    **dict.fromkeys(ELEMENTWISE, lambda *shapes, **_: broadcast_shape(*shapes)),
    "permute": lambda x, axes: [x[axis] for axis in axes],
    "slice": lambda x, axis, start, count, step: changed(x, axis, count),
    "broadcast": lambda x, shape: _fitted(shape, x),
    "windows": lambda x, axis, taps, step, gap: [
        *changed(x, axis, (x[axis] - (taps - 1) * gap - 1) // step + 1),
        taps,
    ],
    "sizes": lambda entries, shape, dtype: shape,
    "count": lambda size: [size],
    "reshape": lambda x, shape: shape,
    "concat": _concat_shape,
    "pad": lambda x, before, after, fill: list(map(sum, zip(x, before, after, strict=True))),
    "take": lambda x, *indices, axes, shape: _fitted(shape, *indices),
    "scatter": _scatter_shape,
    **dict.fromkeys(("conv", "integer_conv"), _conv_shape),
    **dict.fromkeys(("matmul", "integer_matmul"), _matmul_shape),
    "pool": lambda x, out, **_: [*x[:2], *out],
    "reduce": lambda x, kind, axes: [1 if n in axes else size for n, size in enumerate(x)],
    "range": lambda x: [2],
    "top": lambda x, count, largest: changed(x, -1, count),
}
