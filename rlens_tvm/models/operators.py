"""What torch and ONNX both have, written in the graph's few operators."""

import math
from collections.abc import Iterable, Sequence

from rlens_tvm.models.graph import Node, Operand, Unsupported, Window, apply

Shape = Sequence[int]


def number(operand: Operand) -> float:
    if (value := operand.number if isinstance(operand, Node) else operand) is None:
        raise Unsupported("its sizes, indices and fill values must be single constants")
    return value


# Moving


def reshape(x: Node, result_shape: Shape) -> Node:
    shape = tuple(result_shape)
    return x if x.shape == shape else apply("reshape", x, shape=shape)


def permute(x: Node, dims: Iterable[int]) -> Node:
    return apply("permute", x, axes=tuple(axis % x.rank for axis in dims))


def broadcast(x: Node, result_shape: Shape) -> Node:
    shape = tuple(result_shape)
    return x if x.shape == shape else apply("broadcast", x, shape=shape)


def along(x: Node, dim: int, start: int | None, end: int | None, step: int = 1) -> Node:
    if step < 1:
        raise Unsupported("its step is negative")
    return apply("slice", x, slices=(slice(None),) * (dim % x.rank) + (slice(start, end, step),))


def pick(x: Node, dim: int, index: Operand, result_shape: Shape) -> Node:
    start = int(number(index)) % x.shape[dim]
    return reshape(along(x, dim, start, start + 1), result_shape)


def split(x: Node, split_sizes: Shape, dim: int) -> list[Node | None]:
    """An empty part is None."""
    ends = (sum(split_sizes[: n + 1]) for n in range(len(split_sizes)))
    pairs = zip(split_sizes, ends, strict=True)
    return [along(x, dim, end - size, end) if size else None for size, end in pairs]


def concat(parts: Sequence[Node], dim: int) -> Node:
    kept = [part for part in parts if part.value.numel()]
    return apply("concat", *kept, axis=dim % kept[0].rank)


def pad(x: Node, before: Shape, after: Shape, fill: float) -> Node:
    """A negative size cuts."""
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        if min(first, last) < 0:
            x = along(x, axis, max(0, -first), x.shape[axis] + min(0, last))
    before, after = (tuple(max(0, size) for size in side) for side in (before, after))
    return apply("pad", x, before=before, after=after, fill=float(fill))


def by_channel(vector: Node, x: Node) -> Node:
    return reshape(vector, [-1] + [1] * (x.rank - 2))


# Element by element


def scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else x * factor


def affine(x: Node, scale: Node | None, shift: Node | None) -> Node:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def power(x: Operand, exponent: Operand) -> Node:
    known = exponent.number if isinstance(exponent, Node) else exponent
    if isinstance(x, Node) and known in (2, 3):
        return x * x if known == 2 else x * x * x
    return apply("power", x, exponent)


def clip(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    return apply("clip", x, -math.inf if min is None else min, math.inf if max is None else max)


def leaky(x: Node, slope: Operand) -> Node:
    return apply("where", apply("less", x, 0), x * slope, x)


def elu(x: Node, alpha: float, scale: float = 1, input_scale: float = 1) -> Node:
    below = scaled(apply("expm1", scaled(x, input_scale)), alpha)
    return scaled(apply("where", apply("greater", x, 0), x, below), scale)


def gelu(x: Node, approximate: str = "none") -> Node:
    return apply({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


def truth(x: Node) -> Node:
    return apply("not_equal", x, 0)


def exclusive_or(x: Node, other: Node) -> Node:
    return apply("not_equal", truth(x), truth(other))


# Reducing. No axes means all of them, and each stays with one element.


def reduce(x: Node, kind: str, axes: Iterable[int] | None) -> Node:
    """`kind` is sum, mean, max or min."""
    if not x.rank:
        return x
    axes = sorted({axis % x.rank for axis in axes or range(x.rank)})
    if kind == "min":
        return -reduce(-x, "max", axes)
    total = apply("reduce", x, kind="max" if kind == "max" else "sum", axes=tuple(axes))
    return total / math.prod(x.shape[axis] for axis in axes) if kind == "mean" else total


def variance(x: Node, axes: Iterable[int] | None, correction: float = 0) -> Node:
    squares = reduce(power(x - reduce(x, "mean", axes), 2), "sum", axes)
    return squares / max(0, x.value.numel() // squares.value.numel() - correction)


def norm(x: Node, order: float, axes: Iterable[int] | None) -> Node:
    if math.isinf(order):
        return reduce(apply("abs", x), "max" if order > 0 else "min", axes)
    if order in (0, 1):
        return reduce(apply("abs", x) if order else apply("number", truth(x)), "sum", axes)
    if order == 2:
        return apply("sqrt", reduce(x * x, "sum", axes))
    return power(reduce(power(apply("abs", x), order), "sum", axes), 1 / order)


def softmax(x: Node, dim: int) -> Node:
    rows = x if x.rank else reshape(x, [1])
    return reshape(apply("softmax", rows, axis=dim % rows.rank), x.shape)


def log_sum_exp(x: Node, axes: Iterable[int] | None) -> Node:
    top = reduce(x, "max", axes)
    top = apply("where", apply("equal", apply("abs", top), math.inf), 0.0, top)
    return apply("log", reduce(apply("exp", x - top), "sum", axes)) + top


def log_softmax(x: Node, dim: int) -> Node:
    shifted = x - reduce(x, "max", [dim])
    return shifted - apply("log", reduce(apply("exp", shifted), "sum", [dim]))


def layer_norm(x: Node, first: int, scale: Node | None, shift: Node | None, epsilon: float) -> Node:
    """Over the axes from `first` on."""
    shape, row = x.shape[first:], [math.prod(x.shape[first:])]
    if any(v and v.shape != shape for v in (scale, shift)):
        return affine(layer_norm(x, first, None, None, epsilon), scale, shift)
    vectors = (
        reshape(v, row) if v else broadcast(Node.of(neutral), row)
        for v, neutral in ((scale, 1.0), (shift, 0.0))
    )
    rows = reshape(x, [*x.shape[:first], *row])
    return reshape(apply("layer_norm", rows, *vectors, epsilon=epsilon), x.shape)


def group_norm(x: Node, groups: int, scale: Node | None, shift: Node | None, eps: float) -> Node:
    normal = reshape(layer_norm(reshape(x, [x.shape[0], groups, -1]), 2, None, None, eps), x.shape)
    return affine(normal, scale and by_channel(scale, x), shift and by_channel(shift, x))


def batch_norm(
    x: Node, scale: Node | None, shift: Node | None, mean: Node, var: Node, epsilon: float
) -> Node:
    factor = affine(apply("rsqrt", var + epsilon), scale, None)
    offset = affine(-mean * factor, None, shift)
    return x * by_channel(factor, x) + by_channel(offset, x)


# Windows. One of a single axis becomes one of a single row.


def window(stride: Shape, dilation: Shape, before: Shape, after: Shape) -> Window:
    if len(stride) > 2:
        raise Unsupported("only one or two spatial axes are supported")
    pairs = (1, *stride), (1, *dilation), (0, *before), (0, *after)
    return Window(*((sizes[-2], sizes[-1]) for sizes in pairs))


def _image(x: Node) -> Node:
    return reshape(x, (*x.shape[:2], *(1, *x.shape[2:])[-2:]))


def convolve(x: Node, weights: Node, bias: Node | None, frame: Window, groups: int) -> Node:
    y = apply("conv", _image(x), _image(weights), window=frame, groups=groups)
    y = reshape(y, (*y.shape[:2], *y.shape[2 - x.rank :]))
    return affine(y, None, bias and by_channel(bias, y))


def pool(
    x: Node, kind: str, size: Shape, frame: Window, shape: Shape, counts_padding: bool = False
) -> Node:
    """`shape` is the result's, which says how the last window was rounded."""
    image, out = _image(x), (1, *shape[2:])[-2:]
    # Taps beyond the padding never count, however many there are.
    axes = zip((1, *size)[-2:], image.shape[2:], frame.before, frame.after, strict=True)
    taps = tuple(min(count, sum(extent)) for count, *extent in axes)
    attrs = {"size": taps, "window": frame, "out": out, "counts_padding": bool(counts_padding)}
    return reshape(apply("pool", image, kind=kind, **attrs), shape)
