"""Operators along axes and rows. No axes means all of them, and each stays with one element."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlens_tvm.ir.dtypes import FLOAT32
from rlens_tvm.models.codegen import routines
from rlens_tvm.models.codegen.places import Places, best_order
from rlens_tvm.models.codegen.program import Layer, Routine
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.nodes import Node, Operator, first_shape
from rlens_tvm.models.graph.rounding import as_sum
from rlens_tvm.models.graph.sizes import bounds, changed, largest, product, varies
from rlens_tvm.models.operators import elementwise as ew
from rlens_tvm.models.operators import moves
from rlens_tvm.ops.softmax import Softmax
from rlens_tvm.ops.workload import ACCURACY

# For each kind of reduction, torch's function and the operator that joins two terms.
_KINDS: dict[str, tuple[Callable[..., Tensor], Operator]] = {
    "sum": (torch.sum, ew.ADD),
    "prod": (torch.prod, ew.MULTIPLY),
    "max": (torch.amax, ew.MAXIMUM),
    "min": (torch.amin, ew.MINIMUM),
}


def as_its_kind(*given: Any, kind: str, **attrs: Any) -> Tensor | None:
    """The rounding of an operator that may sum, or may only choose."""
    return None if kind in ("max", "min") else as_sum(*given, kind=kind, **attrs)


def terms_of_each(node: Node) -> int:
    return largest(node.inputs[0].elements) // largest(node.elements)


def row_length(node: Node) -> int:
    return largest(node.inputs[0].shape[node.attrs.get("axis", -1)])


def _lower_reduce(places: Places, node: Node) -> Routine:
    (x,), kind = node.inputs, node.attrs["kind"]
    order = best_order([places[x]], x.shape) or list(range(x.rank))
    join = _KINDS["sum" if kind == "centre" else kind][1]
    return routines.reduce(
        places[x], x.shape, order, View.like(node, order), join, kind == "centre"
    )


def _lower_scan(places: Places, node: Node) -> Routine:
    (x,), axis, kind, dtype = node.inputs, node.attrs["axis"], node.attrs["kind"], node.dtype
    order = places.view(x).order
    groups = order[: order.index(axis)], [axis], order[order.index(axis) + 1 :]
    lengths = [product(x.shape[own] for own in group) for group in groups]
    tensors, neutral = [places.dense(x, order), View.like(node, order)], int(kind == "prod")
    if dtype.is_float:
        return routines.call("scan", tensors, *lengths, neutral)
    outer, steps, inner = map(sizes.text, lengths)
    at, join = f"(o * {steps} + r) * {inner} + i", routines.function(_KINDS[kind][1], dtype)
    body = (
        f"SHARE(o, {outer}) EACH(r, {steps}) EACH(i, {inner}) "
        f"t1[{at}] = {join}(r ? t1[{at} - {inner}] : {neutral}, t0[{at}]);"
    )
    return Routine("scan", body, tensors, product(lengths))


def _reduce(x: Tensor, kind: str, axes: tuple[int, ...]) -> Tensor:
    if kind == "centre":
        return x.mean(axes, True, dtype=torch.float64).to(x.dtype)
    for axis in axes:
        x = _KINDS[kind][0](x, axis, True).to(x.dtype)
    return x


REDUCE = Operator(
    "reduce",
    _reduce,
    lambda x, kind, axes: [1 if n in axes else size for n, size in enumerate(x)],
    _lower_reduce,
    as_its_kind,
    terms=terms_of_each,
)
SCAN = Operator(
    "scan",
    lambda x, kind, axis: (x.cumprod if kind == "prod" else x.cumsum)(axis, dtype=x.dtype),
    first_shape,
    _lower_scan,
    as_sum,
    terms=row_length,
)


def _lower_softmax(places: Places, node: Node) -> Layer[Any] | Routine:
    axis, (x,) = node.attrs["axis"], node.inputs
    order = [*(a for a in places.view(x).order if a != axis), axis]
    source, out = places.dense(x, order), View.like(node, order)
    if varies(node.shape):
        return routines.rows("softmax", [source.permute(order), out])
    lengths: Any = node.elements // node.shape[axis], node.shape[axis]
    return Layer(Softmax(*lengths), source, out)


SOFTMAX = Operator(
    "softmax",
    lambda x, axis: x.softmax(axis),
    first_shape,
    _lower_softmax,
    lambda _, value, x, axis: ACCURACY * value,
    terms=row_length,
    float_only=True,
)


def _lower_layer_norm(places: Places, node: Node) -> Routine:
    tensors = [*(places.dense(x, None, FLOAT32) for x in node.inputs), View.like(node)]
    return routines.rows("layer_norm", tensors, float(node.attrs["epsilon"]))


def _layer_norm_error(
    _: Any, value: Tensor, x: Tensor, scale: Tensor, shift: Tensor, epsilon: float
) -> Tensor:
    """Its mean is a sum."""
    spread = (x.var(-1, correction=0, keepdim=True) + epsilon).sqrt()
    centre: Tensor = x.abs().mean(-1, keepdim=True) / spread * scale.abs()
    return ACCURACY * (centre + value.abs() + shift.abs())


LAYER_NORM = Operator(
    "layer_norm",
    lambda x, scale, shift, epsilon: functional.layer_norm(x, x.shape[-1:], scale, shift, epsilon),
    first_shape,
    _lower_layer_norm,
    _layer_norm_error,
    terms=row_length,
    float_only=True,
)


def ordered(axes: Iterable[int] | None, x: Node) -> list[int]:
    return sorted({axis % x.rank for axis in axes or range(x.rank)} if x.rank else ())


def reduce(x: Node, kind: str, axes: Iterable[int] | None) -> Node:
    """`kind` is sum, prod, mean, max or min; or centre, a mean to measure a spread from."""
    if not (axes := ordered(axes, x)):
        return x
    total = REDUCE(x, kind="sum" if kind == "mean" else kind, axes=tuple(axes))
    return total / product(x.shape[axis] for axis in axes) if kind == "mean" else total


def centred(x: Node, axes: Iterable[int] | None) -> Node:
    return x - reduce(x, "centre", axes)


def variance(x: Node, axes: Iterable[int] | None, correction: float = 0) -> Node:
    squares = reduce(ew.power(centred(x, axes), 2), "sum", axes)
    count = Node.of(product(x.shape[axis] for axis in ordered(axes, x)))
    return squares / ew.RELU(ew.as_float(count) - correction)


def norm(x: Node, order: float, axes: Iterable[int] | None) -> Node:
    if math.isinf(order):
        return reduce(ew.ABS(x), "max" if order > 0 else "min", axes)
    if order in (0, 1):
        return reduce(ew.ABS(x) if order else ew.as_float(ew.truth(x)), "sum", axes)
    if order == 2:
        return ew.SQRT(reduce(x * x, "sum", axes))
    return ew.power(reduce(ew.power(ew.ABS(x), order), "sum", axes), 1 / order)


def position_of(x: Node, kind: str, axis: int, last: bool = False) -> Node:
    """Of the max or the min. A NaN counts as either."""
    if not x.rank:
        return Node.of(0)
    hits = ew.LOGICAL_OR(ew.EQUAL(x, reduce(x, kind, [axis])), ew.is_nan(x))
    missed = -1 if last else bounds(x.shape[axis])[1]
    places = ew.WHERE(hits, moves.counter(x, axis), missed)
    return reduce(places, "max" if last else "min", [axis])


def scan(x: Node, kind: str, axis: int, exclusive: bool = False, reverse: bool = False) -> Node:
    """The running sum or prod."""
    if not x.rank:
        return x
    if reverse:
        return moves.flip(scan(moves.flip(x, [axis]), kind, axis, exclusive), [axis])
    if exclusive:
        none = [0] * x.rank
        x = moves.along(moves.pad(x, changed(none, axis, 1), none, kind == "prod"), axis, 0, -1)
    return SCAN(x, kind=kind, axis=axis % x.rank)


def softmax(x: Node, dim: int) -> Node:
    rows = x if x.rank else moves.reshape(x, [1])
    return moves.reshape(SOFTMAX(rows, axis=dim % rows.rank), x.shape)


def log_sum_exp(x: Node, axes: Iterable[int] | None) -> Node:
    top = reduce(x, "max", axes)
    top = ew.WHERE(ew.EQUAL(ew.ABS(top), math.inf), 0.0, top)
    return ew.LOG(reduce(ew.EXP(x - top), "sum", axes)) + top


def log_softmax(x: Node, dim: int) -> Node:
    shifted = x - reduce(x, "max", [dim])
    return shifted - ew.LOG(reduce(ew.EXP(shifted), "sum", [dim]))


def layer_norm(x: Node, first: int, scale: Node | None, shift: Node | None, epsilon: float) -> Node:
    """Over the axes from `first` on."""
    shape, row = x.shape[first:], [product(x.shape[first:])]
    if any(v and v.shape != shape for v in (scale, shift)):
        return ew.affine(layer_norm(x, first, None, None, epsilon), scale, shift)
    vectors = (
        moves.reshape(v, row) if v else moves.broadcast(Node.of(neutral), row)
        for v, neutral in ((scale, 1.0), (shift, 0.0))
    )
    rows = moves.reshape(x, [*x.shape[:first], *row])
    return moves.reshape(LAYER_NORM(rows, *vectors, epsilon=epsilon), x.shape)


def group_norm(x: Node, groups: int, scale: Node | None, shift: Node | None, eps: float) -> Node:
    """Each channel is summed on its own first, which needs no copy in any layout."""
    rows = moves.reshape(x, [x.shape[0], groups, x.shape[1] // groups, -1])
    apart = rows - reduce(reduce(rows, "centre", [3]), "centre", [2])
    spread = reduce(reduce(apart * apart, "mean", [3]), "mean", [2])
    scale, shift = (v and moves.reshape(v, [groups, -1, 1]) for v in (scale, shift))
    return moves.reshape(ew.affine(apart * ew.RSQRT(spread + eps), scale, shift), x.shape)


def batch_norm(
    x: Node, scale: Node | None, shift: Node | None, mean: Node, var: Node, epsilon: float
) -> Node:
    factor = ew.affine(ew.RSQRT(var + epsilon), scale, None)
    offset = ew.affine(-mean * factor, None, shift)
    return x * moves.by_channel(factor, x) + moves.by_channel(offset, x)
