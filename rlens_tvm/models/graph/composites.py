"""What torch and ONNX both have, written in the graph's few operators."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce as fold
from typing import Any

import torch

from rlens_tvm.models.graph.meanings import Shape, broadcast_shape, changed, same
from rlens_tvm.models.graph.nodes import Node, Operand, apply, as_float, cast, constant
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import Extent, bounds, least, most, product, varies


def number(operand: Operand) -> Any:
    """A setting: a constant, or a size."""
    if not isinstance(operand, Node):
        return operand
    (value,) = operand.entries
    return value


def fixed(sizes: Shape, what: str) -> list[int]:
    if varies(sizes):
        raise Unsupported(f"{what} must be fixed, and not {list(sizes)}")
    return [size for size in sizes if isinstance(size, int)]


def ordered(axes: Iterable[int] | None, x: Node) -> list[int]:
    """No axes means all of them."""
    return sorted({axis % x.rank for axis in axes or range(x.rank)} if x.rank else ())


# Moving


def reshape(x: Node, result_shape: Shape) -> Node:
    """One size may be -1, for what the others leave."""
    rest = product(size for size in result_shape if size != -1)
    shape = tuple(x.elements // rest if size == -1 else size for size in result_shape)
    same(x.elements, product(shape))
    return x if x.shape == shape else apply("reshape", x, shape=shape)


def unsqueeze(x: Node, axes: Sequence[int]) -> Node:
    rank, old = x.rank + len(axes), iter(x.shape)
    new = {axis % rank for axis in axes}
    return reshape(x, [1 if axis in new else next(old) for axis in range(rank)])


def squeeze(x: Node, axes: Iterable[int]) -> Node:
    gone = {axis % x.rank for axis in axes} if x.rank else ()
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def permute(x: Node, dims: Iterable[int]) -> Node:
    axes = tuple(axis % x.rank for axis in dims)
    return x if axes == tuple(range(x.rank)) else apply("permute", x, axes=axes)


def move(x: Node, axis: int, to: int) -> Node:
    axes = list(range(x.rank))
    axes.insert(to % x.rank, axes.pop(axis))
    return permute(x, axes)


def broadcast(x: Node, result_shape: Shape) -> Node:
    shape = tuple(result_shape)
    return x if x.shape == shape else apply("broadcast", x, shape=shape)


def along(x: Node, dim: int, start: Extent | None, end: Extent | None, step: int = 1) -> Node:
    """A slice, by Python's rules."""
    size, low = x.shape[dim], -(step < 0)

    def inside(place: Extent) -> Extent:
        return least(most(place + size if place < 0 else place, low), size + low)

    ends = [low, size + low][:: 1 if step > 0 else -1]
    first, last = (
        own if p is None else inside(p) for p, own in zip((start, end), ends, strict=True)
    )
    count = most(((last - first) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step), 0)
    if (count, step) == (size, 1):
        return x
    return apply("slice", x, axis=dim % x.rank, start=first, count=count, step=step)


def flip(x: Node, dims: Iterable[int]) -> Node:
    return fold(lambda y, axis: along(y, axis, None, None, -1), dims, x) if x.rank else x


def split(x: Node, split_sizes: Shape, dim: int) -> list[Node | None]:
    """An empty part is a constant, or None if its other sizes vary."""
    nothing = None if varies(x.shape) else constant(x.value.narrow(dim, 0, 0))
    ends = (sum(split_sizes[: n + 1]) for n in range(len(split_sizes)))
    pairs = zip(split_sizes, ends, strict=True)
    return [along(x, dim, end - size, end) if size != 0 else nothing for size, end in pairs]


def concat(parts: Sequence[Node], dim: int) -> Node:
    dtype = fold(torch.promote_types, (part.dtype for part in parts))
    kept = [cast(part, dtype) for part in parts if part.value.numel()]
    return apply("concat", *kept, axis=dim % kept[0].rank) if kept[1:] else kept[0]


def tile(x: Node, repeats: Shape) -> Node:
    x = unsqueeze(x, range(len(repeats) - x.rank))
    pairs = list(zip(repeats, x.shape, strict=True))
    copies = broadcast(unsqueeze(x, range(0, 2 * x.rank, 2)), [n for pair in pairs for n in pair])
    return reshape(copies, list(map(product, pairs)))


def pad(x: Node, before: Shape, after: Shape, fill: float) -> Node:
    """A negative size cuts."""
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        x = along(x, axis, most(0, -first), x.shape[axis] + least(0, last))
    before, after = (tuple(most(0, size) for size in side) for side in (before, after))
    if all(size == 0 for size in (*before, *after)):
        return x
    return apply("pad", x, before=before, after=after, fill=full([], fill, x.dtype).number)


def by_channel(vector: Node, x: Node, axis: int = 1) -> Node:
    return reshape(vector, [-1] + [1] * (x.rank - 1 - axis % x.rank))


def full(shape: Shape, value: Operand, dtype: torch.dtype) -> Node:
    return broadcast(cast(reshape(Node.of(value), []), dtype), shape)


def counter(x: Node, axis: int) -> Node:
    """Each element's position along that axis, in a shape that broadcasts with `x`."""
    return by_channel(apply("count", size=x.shape[axis]), x, axis)


def arange(start: Any, end: Any, step: Any, dtype: torch.dtype) -> Node:
    if not all(isinstance(v, int) or varies(v) for v in (start, end, step)):
        raise Unsupported("a range of a varying length must be of whole numbers")
    sign = 1 if step > 0 else -1
    count = most(((end - start + step) * sign - 1) // (step * sign), 0)
    steps = scaled(apply("count", size=count), step)
    return cast(steps if start == 0 else steps + start, dtype)


def triangle(x: Node, diagonal: Operand, upper: bool) -> Node:
    distance = counter(x, -1) - counter(x, -2)
    keeps = apply("greater_equal" if upper else "less_equal", distance, diagonal)
    return apply("where", keeps, x, full([], 0, x.dtype))


# Element by element


def scaled(x: Node, factor: Any) -> Node:
    return x if factor == 1 else x * factor


def affine(x: Node, scale: Node | None, shift: Node | None) -> Node:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def power(x: Operand, exponent: Operand) -> Node:
    known = exponent.number if isinstance(exponent, Node) else exponent
    if isinstance(x, Node) and known in (2, 3) and x.dtype.is_floating_point:
        return x * x if known == 2 else x * x * x
    return apply("power", x, exponent)


def divide(op: str, x: Operand, other: Operand) -> Node:
    """One of the operators that fail where an integer is divided by zero."""
    result = apply(op, x, other)
    if result.dtype.is_floating_point or result.is_known:
        return result
    return apply(op, x, _not_zero(result.inputs[1]))


def _not_zero(x: Node) -> Node:
    if not x.is_constant:
        return apply("nonzero", x)
    if not x.value.all():
        raise Unsupported("it divides an integer by zero")
    return x


def clip(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    if x.dtype.is_floating_point:
        return apply("clip", x, -math.inf if min is None else min, math.inf if max is None else max)
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


def leaky(x: Node, slope: Operand) -> Node:
    return apply("where", apply("less", x, 0), x * slope, x)


def elu(x: Node, alpha: float, scale: float = 1, input_scale: float = 1) -> Node:
    below = scaled(apply("expm1", scaled(x, input_scale)), alpha)
    return scaled(apply("where", apply("greater", x, 0), x, below), scale)


def gelu(x: Node, approximate: str = "none") -> Node:
    return apply({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


def truth(x: Node) -> Node:
    return cast(x, torch.bool)


def exclusive_or(x: Node, other: Node) -> Node:
    return apply("not_equal", truth(x), truth(other))


def is_nan(x: Node) -> Node:
    return apply("not_equal", x, x)


# Reducing. No axes means all of them, and each stays with one element.


def reduce(x: Node, kind: str, axes: Iterable[int] | None) -> Node:
    """`kind` is sum, prod, mean, max or min; or centre, a mean to measure a spread from."""
    if not (axes := ordered(axes, x)):
        return x
    total = apply("reduce", x, kind="sum" if kind == "mean" else kind, axes=tuple(axes))
    return total / product(x.shape[axis] for axis in axes) if kind == "mean" else total


def centred(x: Node, axes: Iterable[int] | None) -> Node:
    return x - reduce(x, "centre", axes)


def variance(x: Node, axes: Iterable[int] | None, correction: float = 0) -> Node:
    squares = reduce(power(centred(x, axes), 2), "sum", axes)
    count = Node.of(product(x.shape[axis] for axis in ordered(axes, x)))
    return squares / apply("relu", as_float(count) - correction)


def norm(x: Node, order: float, axes: Iterable[int] | None) -> Node:
    if math.isinf(order):
        return reduce(apply("abs", x), "max" if order > 0 else "min", axes)
    if order in (0, 1):
        return reduce(apply("abs", x) if order else as_float(truth(x)), "sum", axes)
    if order == 2:
        return apply("sqrt", reduce(x * x, "sum", axes))
    return power(reduce(power(apply("abs", x), order), "sum", axes), 1 / order)


def position_of(x: Node, kind: str, axis: int, last: bool = False) -> Node:
    """Of the max or the min. A NaN counts as either."""
    if not x.rank:
        return Node.of(0)
    hits = apply("logical_or", apply("equal", x, reduce(x, kind, [axis])), is_nan(x))
    missed = -1 if last else bounds(x.shape[axis])[1]
    places = apply("where", hits, counter(x, axis), missed)
    return reduce(places, "max" if last else "min", [axis])


def scan(x: Node, kind: str, axis: int, exclusive: bool = False, reverse: bool = False) -> Node:
    """The running sum or prod."""
    if not x.rank or reverse:
        return flip(scan(flip(x, [axis]), kind, axis, exclusive), [axis]) if x.rank else x
    if exclusive:
        none = [0] * x.rank
        x = along(pad(x, changed(none, axis, 1), none, kind == "prod"), axis, 0, -1)
    return apply("scan", x, kind=kind, axis=axis % x.rank)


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
    shape, row = x.shape[first:], [product(x.shape[first:])]
    if any(v and v.shape != shape for v in (scale, shift)):
        return affine(layer_norm(x, first, None, None, epsilon), scale, shift)
    vectors = (
        reshape(v, row) if v else broadcast(Node.of(neutral), row)
        for v, neutral in ((scale, 1.0), (shift, 0.0))
    )
    rows = reshape(x, [*x.shape[:first], *row])
    return reshape(apply("layer_norm", rows, *vectors, epsilon=epsilon), x.shape)


def group_norm(x: Node, groups: int, scale: Node | None, shift: Node | None, eps: float) -> Node:
    """Each channel is summed on its own first, which needs no copy in any layout."""
    rows = reshape(x, [x.shape[0], groups, x.shape[1] // groups, -1])
    apart = rows - reduce(reduce(rows, "centre", [3]), "centre", [2])
    spread = reduce(reduce(apart * apart, "mean", [3]), "mean", [2])
    scale, shift = (v and reshape(v, [groups, -1, 1]) for v in (scale, shift))
    return reshape(affine(apart * apply("rsqrt", spread + eps), scale, shift), x.shape)


def batch_norm(
    x: Node, scale: Node | None, shift: Node | None, mean: Node, var: Node, epsilon: float
) -> Node:
    factor = affine(apply("rsqrt", var + epsilon), scale, None)
    offset = affine(-mean * factor, None, shift)
    return x * by_channel(factor, x) + by_channel(offset, x)


# Products


def matmul(a: Node, b: Node) -> Node:
    if a.dtype.is_floating_point:
        return apply("matmul", a, b)
    rows, columns = (a if a.rank > 1 else unsqueeze(a, [0])), b if b.rank > 1 else unsqueeze(b, [1])
    total = reduce(unsqueeze(rows, [-1]) * unsqueeze(columns, [-3]), "sum", [-2])
    return squeeze(total, [-2, *[-3] * (a.rank == 1), *[-1] * (b.rank == 1)])


def einsum(equation: str, operands: Sequence[Node]) -> Node:
    """Joins the operands from left to right, each pair by one matrix product."""
    sides, arrow, result = equation.replace(" ", "").partition("->")
    pairs = list(zip(sides.split(","), operands, strict=True))
    spare = "".join(map(chr, range(256, 256 + max(x.rank - len(s) + 3 for s, x in pairs))))
    dots = {s: spare[len(spare) - (x.rank - len(s) + 3) :] for s, x in pairs if "..." in s}
    every = max(dots.values(), key=len, default="")
    once = "".join(sorted(c for c in sides if c.isalpha() and sides.count(c) == 1))
    result = result.replace("...", every) if arrow else every + once
    (names, x), *rest = (_diagonals(s.replace("...", dots.get(s, "")), x) for s, x in pairs)
    while rest:
        (other, y), *rest = rest
        later = result + "".join(s for s, _ in rest)
        names, x = _contract(names, x, other, y, later)
    if summed := [axis for axis, name in enumerate(names) if name not in result]:
        x = squeeze(reduce(x, "sum", summed), summed)
    return permute(x, map([name for name in names if name in result].index, result))


def _diagonals(names: str, x: Node) -> tuple[str, Node]:
    if (kept := "".join(dict.fromkeys(names))) == names:
        return names, x
    shape = tuple(x.shape[names.index(name)] for name in kept)
    return kept, apply("take", x, axes=tuple(map(kept.index, names)), shape=shape)


def _contract(own: str, x: Node, other: str, y: Node, later: str) -> tuple[str, Node]:
    batch, summed = ([c for c in own if c in other and (c in later) == kept] for kept in (1, 0))
    rows, columns = [c for c in own if c not in other], [c for c in other if c not in own]
    x = permute(x, map(own.index, batch + rows + summed))
    y = permute(y, map(other.index, batch + summed + columns))
    lead, (x_rest, y_rest) = len(batch), (side.shape[len(batch) :] for side in (x, y))
    m, n = x_rest[: len(rows)], y_rest[len(summed) :]
    total = matmul(
        reshape(x, [*x.shape[:lead], product(m), -1]), reshape(y, [*y.shape[:lead], -1, product(n)])
    )
    shape = [*broadcast_shape(x.shape[:lead], y.shape[:lead]), *m, *n]
    return "".join(batch + rows + columns), reshape(total, shape)
