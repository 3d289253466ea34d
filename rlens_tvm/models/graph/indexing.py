"""Operators that read or write a tensor at given positions, written in `take` and `scatter`."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.models.graph import composites as ops
from rlens_tvm.models.graph.meanings import Axes, Shape, broadcast_shape, changed
from rlens_tvm.models.graph.nodes import Node, Operand, apply, cast, constant
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import Extent, bounds, least, most

Places = tuple[list[Node], Axes, tuple[Extent, ...]]  # `take`'s indices, axes and shape


def checked(index: Node, size: Extent, wraps: bool = True) -> Node:
    """Positions from 0. If it `wraps`, a negative one counts from the end. Others fail the run."""
    if index.dtype in (torch.bool, torch.uint8):
        raise Unsupported("it selects by a mask, so its result's size depends on values")
    return apply("index", index, size=size, wraps=wraps)


def _places(x: Node, indices: Sequence[Node | None], wraps: bool = True) -> Places:
    """By NumPy's rules: the indices' axes replace those that they index, or else go first."""
    used = {axis: checked(i, x.shape[axis], wraps) for axis, i in enumerate(indices) if i}
    common, plain = broadcast_shape(*(i.shape for i in used.values())), range(x.rank)
    plain_axes = [axis for axis in plain if axis not in used]
    first = min(used) if max(used) - min(used) < len(used) else 0
    shape = [x.shape[axis] for axis in plain_axes]
    shape[first:first] = common
    places = {axis: n + len(common) * (n >= first) for n, axis in enumerate(plain_axes)}
    after = [1] * (len(plain_axes) - first)
    columns = [ops.reshape(index, [*index.shape, *after]) for index in used.values()]
    return columns, tuple(map(places.get, plain)), tuple(shape)


def _element_places(x: Node, dim: int, index: Node, wraps: bool) -> Places:
    for axis in (axis for axis in range(x.rank) if axis != dim % x.rank):
        if index.shape[axis] > x.shape[axis]:
            raise Unsupported("its indices are larger than its data")
    axes = tuple(None if axis == dim % x.rank else axis for axis in range(x.rank))
    return [checked(index, x.shape[dim], wraps)], axes, index.shape


def _take(x: Node, places: Places) -> Node:
    return apply("take", x, *places[0], axes=places[1], shape=places[2])


def _scatter(x: Node, places: Places, updates: Operand, kind: str | None) -> Node:
    values = ops.broadcast(cast(Node.of(updates), x.dtype), places[2])
    return apply("scatter", x, values, *places[0], axes=places[1], kind=kind)


def index(x: Node, indices: Sequence[Node | None]) -> Node:
    return _take(x, _places(x, indices))


def put(x: Node, indices: Sequence[Node | None], updates: Node, kind: str | None) -> Node:
    return _scatter(x, _places(x, indices), updates, kind)


def select(x: Node, dim: int, index: Operand, wraps: bool = True) -> Node:
    """The index's axes take the place of `dim`."""
    index, dim = Node.of(index), dim % x.rank
    if index.is_known and index.elements == 1:
        place, size = ops.number(index), x.shape[dim]
        (low, high), (room, _) = bounds(place), bounds(size)
        if -room * wraps <= low and (low >= 0 or high < 0) and bounds(size - place)[0] > 0:
            start = place + size if high < 0 else place
            one = ops.along(x, dim, start, start + 1)
            return ops.reshape(one, [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]])
    return _take(x, _places(x, [*[None] * dim, index], wraps))


def gather(x: Node, dim: int, index: Node, wraps: bool = True) -> Node:
    return _take(x, _element_places(x, dim, index, wraps))


def scatter(
    x: Node, dim: int, index: Node, updates: Operand, kind: str | None, wraps: bool = True
) -> Node:
    if isinstance(updates, Node) and updates.rank:
        for axis, size in enumerate(index.shape):
            updates = ops.along(updates, axis, 0, size)
    return _scatter(x, _element_places(x, dim, index, wraps), updates, kind)


def coordinates(indices: Node, batch_axes: int = 0) -> list[Node]:
    """An index for each leading axis, from ONNX's tuples along a last axis."""
    (count,) = ops.fixed(indices.shape[-1:], "the length of an index")
    columns = [select(indices, -1, n) for n in range(count)]
    return [*(ops.counter(columns[0], axis) for axis in range(batch_axes)), *columns]


def top(x: Node, count: Extent, dim: int, largest: bool) -> list[Node]:
    """Values and their positions, in order. Of equal ones the earlier comes first."""
    if not x.rank:
        return [x, Node.of(0)]
    if count > x.shape[dim]:
        raise Unsupported("it asks for more values than there are")
    keys = cast(ops.move(x, dim, -1), x.dtype if x.dtype.is_floating_point else torch.int64)
    places = ops.move(apply("top", keys, count=count, largest=bool(largest)), -1, dim)
    return [gather(x, dim, places), places]


def pad(x: Node, before: Shape, after: Shape, mode: str) -> Node:
    """By reflect, edge or wrap. A negative size cuts."""
    x = ops.pad(x, [least(n, 0) for n in before], [least(n, 0) for n in after], 0)
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        first, last, size = most(first, 0), most(last, 0), x.shape[axis]
        if first == last == 0:
            continue
        places = ops.arange(-first, size + last, 1, torch.int64)
        if mode == "reflect":
            places = apply("remainder", places, most(2 * size - 2, 1))
            places = apply("minimum", places, -places + (2 * size - 2))
        elif mode == "wrap":
            places = apply("remainder", places, most(size, 1))
        x = select(x, axis, ops.clip(places, 0, size - 1))
    return x


def mix(x: Node, axis: int, places: Array, weights: Array) -> Node:
    """Each output along the axis is a weighted sum of inputs: a row of `places` and `weights`.

    A weight of 0 would make a NaN of an infinity, so its tap takes a share of the heaviest one.
    """
    used, terms = weights.any(0), []
    places, weights = places[:, used], weights[:, used]
    heaviest = np.arange(len(weights))[:, None], weights.argmax(1, keepdims=True)
    shares = (weights == 0) | (np.arange(used.sum()) == heaviest[1])
    places = np.where(shares, places[heaviest], places)
    weights = np.where(shares, weights[heaviest] / shares.sum(1, keepdims=True), weights)
    for column, factors in zip(places.T, weights.astype(np.float32).T, strict=True):
        term = select(x, axis, constant(column.astype(np.int64)))
        is_plain = (factors == 1).all()
        terms.append(term if is_plain else term * ops.by_channel(constant(factors), x, axis))
    return reduce(Node.__add__, terms)


def write_slice(
    x: Node, part: Node, dim: int, start: Extent | None, end: Extent | None, step: int
) -> Node:
    places = ops.along(apply("count", size=x.shape[dim]), 0, start, end, step)
    values = ops.broadcast(part, changed(x.shape, dim, places.shape[0]))
    return put(x, [*[None] * (dim % x.rank), places], values, None)
