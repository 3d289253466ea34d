"""Operators that only move elements, or count them.

Most only change a view. Data is copied where a step needs it in an order that it is not in.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce as fold
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlens_tvm.ir.dtypes import DType
from rlens_tvm.models.codegen.places import Places, best_order
from rlens_tvm.models.codegen.program import Routine
from rlens_tvm.models.codegen.terms import Literal
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.nodes import Node, Operand, Operator, constant
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.rounding import exact
from rlens_tvm.models.graph.sizes import Extent, Shape, changed, least, most, product, varies
from rlens_tvm.models.graph.torch_types import TORCH_TYPES, dtype_of
from rlens_tvm.models.operators import elementwise as ew

_ALL = slice(None)


def _viewing(
    name: str,
    meaning: Callable[..., Tensor],
    shape: Callable[..., Shape],
    look: Callable[..., View],
) -> Operator:
    def lower(places: Places, node: Node) -> View:
        return look(places.view(node.inputs[0]), **node.attrs)

    return Operator(name, meaning, shape, lower, exact, moves=_ALL)


def _slice(x: Tensor, axis: int, start: int, count: int, step: int) -> Tensor:
    first = start if step > 0 else start + (count - 1) * step
    part = x[(slice(None),) * axis + (slice(first, first + count * abs(step), abs(step)),)]
    return part if step > 0 else part.flip(axis)


def _slice_shape(x: Shape, axis: int, start: Extent, count: Extent, step: int) -> Shape:
    return changed(x, axis, count)


def _windows(x: Tensor, axis: int, taps: int, step: int, gap: int) -> Tensor:
    return x.unfold(axis, (taps - 1) * gap + 1, step)[..., ::gap]


def _windows_shape(x: Shape, axis: int, taps: int, step: int, gap: int) -> Shape:
    return [*changed(x, axis, (x[axis] - (taps - 1) * gap - 1) // step + 1), taps]


def _windows_view(x: View, axis: int, taps: int, step: int, gap: int) -> View:
    strides = *changed(x.strides, axis, x.strides[axis] * step), x.strides[axis] * gap
    return replace(x, shape=tuple(_windows_shape(x.shape, axis, taps, step, gap)), strides=strides)


SLICE = _viewing("slice", _slice, _slice_shape, View.slice)
WINDOWS = _viewing("windows", _windows, _windows_shape, _windows_view)
PERMUTE = _viewing(
    "permute", lambda x, axes: x.permute(axes), lambda x, axes: [x[a] for a in axes], View.permute
)
BROADCAST = _viewing(
    "broadcast",
    lambda x, shape: x.expand(shape),
    lambda x, shape: sizes.fitted(shape, x),
    View.broadcast,
)


def _lower_reshape(places: Places, node: Node) -> View:
    (x,) = node.inputs
    view = places.view(x).reshape(node.shape) or places.dense(x).reshape(node.shape)
    assert view is not None
    return view


RESHAPE = Operator(
    "reshape", torch.reshape, lambda x, shape: shape, _lower_reshape, exact, moves=_ALL
)


def _concat_shape(*parts: Shape, axis: int) -> Shape:
    columns = enumerate(zip(*parts, strict=True))
    return [sum(own) if n == axis else sizes.same(*own) for n, own in columns]


def _lower_concat(places: Places, node: Node) -> View:
    axis, parts = node.attrs["axis"], [places[part] for part in node.inputs]
    out = places.extended.get(node) or View.like(node, best_order(parts, node.shape))
    start: Extent = 0
    for part, term in zip(node.inputs, parts, strict=True):
        if term != (own := out.slice(axis, start, part.shape[axis])):
            places.write(term, own)
        start += part.shape[axis]
    return out


CONCAT = Operator(
    "concat", lambda *xs, axis: torch.cat(xs, axis), _concat_shape, _lower_concat, exact, moves=_ALL
)


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], fill: float = 0) -> Tensor:
    """`before` and `after` are for the last axes."""
    sides = [size for pair in zip(before[::-1], after[::-1], strict=True) for size in pair]
    return functional.pad(x, sides, value=fill)


def _pad_shape(x: Shape, before: Shape, after: Shape, fill: float) -> Shape:
    return list(map(sum, zip(x, before, after, strict=True)))


def _lower_pad(places: Places, node: Node) -> View:
    (x,), attrs = node.inputs, node.attrs
    fill, order = Literal(attrs["fill"], node.dtype), best_order([places[x]], x.shape)
    return places.padded(places[x], x.shape, attrs["before"], attrs["after"], fill, order)


PAD = Operator("pad", _padded, _pad_shape, _lower_pad, exact)


BIT_CAST = Operator(
    "bit_cast",
    lambda x, dtype: x.view(TORCH_TYPES[dtype]),
    lambda x, dtype: x,
    lambda places, node: replace(places.view(node.inputs[0]), dtype=node.dtype),
    exact,
)


def _lower_count(_: Places, node: Node) -> Routine:
    (size,) = node.shape
    return Routine("count", f"SHARE(i, {sizes.text(size)}) t0[i] = i;", [View.like(node)], size)


COUNT = Operator("count", lambda size: torch.arange(size), lambda size: [size], _lower_count, exact)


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


def reshape(x: Node, result_shape: Shape) -> Node:
    """One size may be -1, for what the others leave."""
    rest = product(size for size in result_shape if size != -1)
    shape = tuple(x.elements // rest if size == -1 else size for size in result_shape)
    sizes.same(x.elements, product(shape))
    return x if x.shape == shape else RESHAPE(x, shape=shape)


def unsqueeze(x: Node, axes: Sequence[int]) -> Node:
    rank, old = x.rank + len(axes), iter(x.shape)
    new = {axis % rank for axis in axes}
    return reshape(x, [1 if axis in new else next(old) for axis in range(rank)])


def squeeze(x: Node, axes: Iterable[int]) -> Node:
    gone = {axis % x.rank for axis in axes} if x.rank else ()
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def permute(x: Node, dims: Iterable[int]) -> Node:
    if (axes := tuple(axis % x.rank for axis in dims)) == tuple(range(x.rank)):
        return x
    y = PERMUTE(x, axes=axes)
    if parts := x.attrs.get("quantized"):  # see quantized.dequantize
        y.attrs["quantized"] = [part.permute(axes) for part in parts]
    return y


def move(x: Node, axis: int, to: int) -> Node:
    axes = list(range(x.rank))
    axes.insert(to % x.rank, axes.pop(axis))
    return permute(x, axes)


def broadcast(x: Node, result_shape: Shape) -> Node:
    shape = tuple(result_shape)
    return x if x.shape == shape else BROADCAST(x, shape=shape)


def along(x: Node, dim: int, start: Extent | None, end: Extent | None, step: int = 1) -> Node:
    """A slice, by Python's rules."""
    size, low = x.shape[dim], -(step < 0)

    def inside(place: Extent) -> Extent:
        return least(most(place + size if place < 0 else place, low), size + low)

    first, last = [low, size + low][:: 1 if step > 0 else -1]
    first, last = first if start is None else inside(start), last if end is None else inside(end)
    count = most(((last - first) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step), 0)
    if (count, step) == (size, 1):
        return x
    return SLICE(x, axis=dim % x.rank, start=first, count=count, step=step)


def flip(x: Node, dims: Iterable[int]) -> Node:
    return fold(lambda y, axis: along(y, axis, None, None, -1), dims, x) if x.rank else x


def split(x: Node, split_sizes: Shape, dim: int) -> list[Node | None]:
    """An empty part is a constant, or None if its other sizes vary."""
    nothing = None if varies(x.shape) else constant(x.value.narrow(dim, 0, 0))
    ends = (sum(split_sizes[: n + 1]) for n in range(len(split_sizes)))
    pairs = zip(split_sizes, ends, strict=True)
    return [along(x, dim, end - size, end) if size != 0 else nothing for size, end in pairs]


def concat(parts: Sequence[Node], dim: int) -> Node:
    dtype = dtype_of(fold(torch.promote_types, (part.value.dtype for part in parts)))
    kept = [ew.cast(part, dtype) for part in parts if part.value.numel()]
    return CONCAT(*kept, axis=dim % kept[0].rank) if kept[1:] else kept[0]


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
    return PAD(x, before=before, after=after, fill=full([], fill, x.dtype).number)


def by_channel(vector: Node, x: Node, axis: int = 1) -> Node:
    return reshape(vector, [-1] + [1] * (x.rank - 1 - axis % x.rank))


def full(shape: Shape, value: Operand, dtype: DType) -> Node:
    return broadcast(ew.cast(reshape(Node.of(value), []), dtype), shape)


def counter(x: Node, axis: int) -> Node:
    """Each element's position along that axis, in a shape that broadcasts with `x`."""
    return by_channel(COUNT(size=x.shape[axis]), x, axis)


def arange(start: Any, end: Any, step: Any, dtype: DType) -> Node:
    if not all(isinstance(v, int) or varies(v) for v in (start, end, step)):
        raise Unsupported("a range of a varying length must be of whole numbers")
    sign = 1 if step > 0 else -1
    count = most(((end - start + step) * sign - 1) // (step * sign), 0)
    steps = ew.scaled(COUNT(size=count), step)
    return ew.cast(steps if start == 0 else steps + start, dtype)


def triangle(x: Node, diagonal: Operand, upper: bool) -> Node:
    distance = counter(x, -1) - counter(x, -2)
    keeps = (ew.GREATER_EQUAL if upper else ew.LESS_EQUAL)(distance, diagonal)
    return ew.WHERE(keeps, x, full([], 0, x.dtype))
