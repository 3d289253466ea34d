"""Operators that read or write a tensor at given positions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlens_tvm.ir.dtypes import BOOL, INT64, UINT8, Array
from rlens_tvm.models import operators as ops
from rlens_tvm.models.codegen import routines
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.codegen.program import Routine
from rlens_tvm.models.codegen.terms import Lookup, Term, converted
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.nodes import Node, Operand, Operator, constant, first_shape
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.rounding import exact
from rlens_tvm.models.graph.sizes import Extent, Shape, changed, least, most
from rlens_tvm.support.errors import InputError

# For each axis of a tensor, the axis of the result that it runs along, or None for the next index.
_Axes = tuple[int | None, ...]
_Positions = tuple[list[Node], _Axes, tuple[Extent, ...]]  # TAKE's indices, axes and shape
_IN_NUMPY: dict[Operator, Any] = {
    ops.ADD: np.add,
    ops.MULTIPLY: np.multiply,
    ops.MAXIMUM: np.maximum,
    ops.MINIMUM: np.minimum,
}


def _index(index: Tensor, size: int, wraps: bool) -> Tensor:
    if ((index < -size * wraps) | (index >= size)).any():
        raise IndexError(f"an index is outside a size of {size}")
    return index.long() % max(size, 1)


def _lower_index(places: Places, node: Node) -> View:
    return places.checked(node, "an index", f"is out of range for a size of {node.attrs['size']}")


INDEX = Operator("index", _index, first_shape, _lower_index, exact, may_fail=True)


def _for_torch(indices: Sequence[Tensor], axes: _Axes, shape: Sequence[int]) -> tuple[Tensor, ...]:
    given = iter(indices)

    def counter(axis: int) -> Tensor:
        return torch.arange(shape[axis]).view(-1, *[1] * (len(shape) - 1 - axis))

    return tuple(next(given) if axis is None else counter(axis) for axis in axes)


def _lookup(places: Places, x: View, indices: Sequence[Node], axes: _Axes, shape: Shape) -> Lookup:
    strides: list[Extent] = [0] * len(shape)
    for axis, stride in zip(axes, x.strides, strict=True):
        if axis is not None:
            strides[axis] += stride
    steps = (stride for axis, stride in zip(axes, x.strides, strict=True) if axis is None)
    order = x.order if len(axes) == len(shape) else list(range(len(shape)))
    base = replace(x, shape=tuple(shape), strides=tuple(strides))
    if len(indices) >= routines.MAX_OPERANDS:
        raise InputError(f"the model indexes {len(indices)} axes at once, which is too many")
    return Lookup(base, tuple(zip(map(places.view, indices), steps, strict=True)), order)


def _lower_take(places: Places, node: Node) -> Term:
    table, *indices = node.inputs
    is_half = places.graph.half and table.is_constant and ops.fits_half(table.value)
    source = View.of(table.value.half()) if is_half else places.view(table)
    return converted(_lookup(places, source, indices, **node.attrs), node.dtype)


TAKE = Operator(
    "take",
    lambda x, *indices, axes, shape: x[_for_torch(indices, axes, shape)].expand(shape),
    lambda x, *indices, axes, shape: sizes.fitted(shape, *indices),
    _lower_take,
    exact,
    moves=slice(1),
)


def _scattered(x: Tensor, updates: Tensor, *indices: Tensor, axes: _Axes, join: Any) -> Tensor:
    """The reverse of TAKE, in the updates' order. With no `join`, an update replaces a value."""
    places = _for_torch(indices, axes, updates.shape)
    result, at = x.numpy().copy(), tuple(p.expand(updates.shape).numpy() for p in places)
    if join:
        _IN_NUMPY[join].at(result, at, updates.numpy())
    else:
        result[at] = updates.numpy()
    return torch.from_numpy(result)


def _scatter_shape(x: Shape, updates: Shape, *indices: Shape, **_: Any) -> Shape:
    sizes.fitted(updates, *indices)
    return x


def _lower_scatter(places: Places, node: Node) -> View:
    x, updates, *indices = node.inputs
    out = places.write(places[x], View.like(node))
    to = _lookup(places, out, indices, node.attrs["axes"], updates.shape)
    places.steps.append(routines.scatter(places.view(updates), to, node.attrs["join"]))
    return out


SCATTER = Operator("scatter", _scattered, _scatter_shape, _lower_scatter, exact)


def _lower_top(places: Places, node: Node) -> Routine:
    source = places.dense(node.inputs[0])
    name = "top_floats" if source.dtype.is_float else "top_integers"
    return routines.rows(name, [source, View.like(node)], node.shape[-1], node.attrs["largest"])


TOP = Operator(
    "top",
    lambda x, count, largest: x.argsort(stable=True, descending=largest)[..., :count],
    lambda x, count, largest: changed(x, -1, count),
    _lower_top,
    exact,
)


def checked(index: Node, size: Extent, wraps: bool = True) -> Node:
    """Positions from 0. If it `wraps`, a negative one counts from the end. Others fail the run."""
    if index.dtype in (BOOL, UINT8):
        raise Unsupported("it selects by a mask, so its result's size depends on values")
    return INDEX(index, size=size, wraps=wraps)


def _places(x: Node, indices: Sequence[Node | None], wraps: bool = True) -> _Positions:
    """By NumPy's rules: the indices' axes replace those that they index, or else go first."""
    used = {axis: checked(i, x.shape[axis], wraps) for axis, i in enumerate(indices) if i}
    common, plain = sizes.broadcast_shape(*(i.shape for i in used.values())), range(x.rank)
    plain_axes = [axis for axis in plain if axis not in used]
    first = min(used) if max(used) - min(used) < len(used) else 0
    shape = [x.shape[axis] for axis in plain_axes]
    shape[first:first] = common
    places = {axis: n + len(common) * (n >= first) for n, axis in enumerate(plain_axes)}
    after = [1] * (len(plain_axes) - first)
    columns = [ops.reshape(index, [*index.shape, *after]) for index in used.values()]
    return columns, tuple(map(places.get, plain)), tuple(shape)


def _element_places(x: Node, dim: int, index: Node, wraps: bool) -> _Positions:
    for axis in (axis for axis in range(x.rank) if axis != dim % x.rank):
        if index.shape[axis] > x.shape[axis]:
            raise Unsupported("its indices are larger than its data")
    axes = tuple(None if axis == dim % x.rank else axis for axis in range(x.rank))
    return [checked(index, x.shape[dim], wraps)], axes, index.shape


def _take(x: Node, places: _Positions) -> Node:
    return TAKE(x, *places[0], axes=places[1], shape=places[2])


def _scatter(x: Node, places: _Positions, updates: Operand, join: Operator | None) -> Node:
    values = ops.broadcast(ops.cast(Node.of(updates), x.dtype), places[2])
    return SCATTER(x, values, *places[0], axes=places[1], join=join)


def index(x: Node, indices: Sequence[Node | None]) -> Node:
    return _take(x, _places(x, indices))


def put(x: Node, indices: Sequence[Node | None], updates: Node, join: Operator | None) -> Node:
    return _scatter(x, _places(x, indices), updates, join)


def select(x: Node, dim: int, index: Operand, wraps: bool = True) -> Node:
    """The index's axes take the place of `dim`."""
    index, dim = Node.of(index), dim % x.rank
    if index.is_known and index.elements == 1:
        place, size = ops.number(index), x.shape[dim]
        (low, high), (room, _) = sizes.bounds(place), sizes.bounds(size)
        if -room * wraps <= low and (low >= 0 or high < 0) and sizes.bounds(size - place)[0] > 0:
            start = place + size if high < 0 else place
            one = ops.along(x, dim, start, start + 1)
            return ops.reshape(one, [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]])
    return _take(x, _places(x, [*[None] * dim, index], wraps))


def gather(x: Node, dim: int, index: Node, wraps: bool = True) -> Node:
    return _take(x, _element_places(x, dim, index, wraps))


def scatter(
    x: Node, dim: int, index: Node, updates: Operand, join: Operator | None, wraps: bool = True
) -> Node:
    if isinstance(updates, Node) and updates.rank:
        for axis, size in enumerate(index.shape):
            updates = ops.along(updates, axis, 0, size)
    return _scatter(x, _element_places(x, dim, index, wraps), updates, join)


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
    keys = ops.cast(ops.move(x, dim, -1), x.dtype if x.dtype.is_float else INT64)
    places = ops.move(TOP(keys, count=count, largest=bool(largest)), -1, dim)
    return [gather(x, dim, places), places]


def pad(x: Node, before: Shape, after: Shape, mode: str) -> Node:
    """By reflect, edge or wrap. A negative size cuts."""
    x = ops.pad(x, [least(n, 0) for n in before], [least(n, 0) for n in after], 0)
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        first, last, size = most(first, 0), most(last, 0), x.shape[axis]
        if first == last == 0:
            continue
        places = ops.arange(-first, size + last, 1, INT64)
        if mode == "reflect":
            places = ops.REMAINDER(places, most(2 * size - 2, 1))
            places = ops.MINIMUM(places, -places + (2 * size - 2))
        elif mode == "wrap":
            places = ops.REMAINDER(places, most(size, 1))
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
    x: Node, src: Node, dim: int, start: Extent | None, end: Extent | None, step: int
) -> Node:
    places = ops.along(ops.COUNT(size=x.shape[dim]), 0, start, end, step)
    values = ops.broadcast(src, changed(x.shape, dim, places.shape[0]))
    return put(x, [*[None] * (dim % x.rank), places], values, None)
