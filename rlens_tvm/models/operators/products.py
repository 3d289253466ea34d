"""Matrix products and attention, which tuned kernels compute."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlens_tvm.ir.dtypes import BFLOAT16, INT8, INT32, UINT8, DType
from rlens_tvm.models.codegen import routines
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.codegen.program import TYPICAL, Layer, Routine
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.nodes import Node, Operator, first_shape
from rlens_tvm.models.graph.rounding import as_sum, exact
from rlens_tvm.models.graph.sizes import (
    Extent,
    Shape,
    bounds,
    largest,
    least,
    most,
    product,
    varies,
)
from rlens_tvm.models.operators import moves, reductions
from rlens_tvm.ops.attention import Attention
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.weighted_sum import CLIPPED

_FEW_QUERIES = 4  # up to here a kernel with a key in each lane is the faster
_FEW_ROWS = 4  # up to here the fastest kernels want each output's weights in one run


def typical(size: Extent) -> int:
    low, high = bounds(size)
    return max(low, min(high, TYPICAL))


def fits_half(values: Tensor) -> bool:
    return values.dtype == torch.float32 and values.half().float().equal(values)


def number_types(
    places: Places, node: Node, channels: Extent, narrows: bool
) -> tuple[DType, dict[str, Any], dict[str, View | Tensor]]:
    """Of a weighted sum: what its data is read as, its workload's keys, and its zero points."""
    (x, weights, *zeros), more = node.inputs, dict[str, View | Tensor]()
    narrows = narrows and weights.is_constant
    if not zeros and narrows and places.bfloat16:
        return BFLOAT16, {"dtype": BFLOAT16}, more
    if not zeros:
        return x.dtype, {}, more
    for name, zero, size in zip(("zero_a", "zero_b"), zeros, (1, channels), strict=True):
        if not zero.is_constant:
            more[name] = places.write(places[zero], View.new([size], None, zero.dtype))
        elif zero.value.any():
            more[name] = zero.value.flatten().expand(largest(size))
    keys: dict[str, Any] = {"dtype": INT8, "out": INT32, "a": UINT8 if x.dtype == UINT8 else None}
    if narrows:  # clipping them then changes nothing
        keys["clip_b"] = -CLIPPED <= int(weights.value.min()) <= int(weights.value.max()) <= CLIPPED
    return x.dtype, keys | dict.fromkeys(more, True), more


def for_integers(op: Operator, trailing: int) -> Operator:
    """The same weighted sum of bytes, less their zero points, in int32.

    `trailing` axes of its weights follow that of its channels.
    """

    def meaning(x: Tensor, weights: Tensor, zero_x: Tensor, zeros: Tensor, **more: Any) -> Tensor:
        centred = weights.double() - zeros.view(-1, *[1] * trailing)
        return op.meaning(x.double() - zero_x, centred, **more).round().int()

    return Operator(f"integer_{op.name}", meaning, op.shape, op.lower, exact)


def _matmul_shape(a: Shape, b: Shape, *_: Shape) -> Shape:
    sizes.same(a[-1], b[-2:][0])
    return [*sizes.broadcast_shape(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:]]


def _lower_matmul(places: Places, node: Node) -> Layer[Any] | Routine:
    (a, b, *_), out = node.inputs, View.like(node)
    k, n = b.shape[-2:] if b.rank > 1 else (b.shape[0], 1)
    lead: Any = ()
    if product(b.shape[:-2]) == 1:  # one matrix serves every row
        m = product(a.shape[:-1])
    else:
        lead, m = sizes.broadcast_shape(a.shape[:-2], b.shape[:-2]), (1, *a.shape)[-2]
    batch, of_a, of_b = product(lead), (*lead, m, k), (*lead, k, n)
    if not (isinstance(n, int) and isinstance(k, int)):  # no kernel's width or depth may vary
        sides = _matrices(places, a, of_a, a.dtype)[0], _matrices(places, b, of_b, b.dtype)[0]
        return routines.call("plain_matmul", [*sides, out], batch, m, n, k, work=batch * m * n * k)
    items, times = (batch, 1) if isinstance(batch, int) and not varies(m) else (1, batch)
    is_fixed = b.is_constant and times == 1
    dtype, keys, more = number_types(places, node, n, narrows=is_fixed)
    data, ta = _matrices(places, a, of_a, dtype, may_turn=not varies(m))
    weights: View | Tensor
    if is_fixed:
        tb = isinstance(m, int) and m <= _FEW_ROWS and node.op is MATMUL
        weights = b.value.reshape(*b.value.shape[:-2], k, n)
        weights = weights.expand(*lead, k, n) if lead else weights.reshape(k, n)
        weights = weights.mT if tb else weights
    else:
        weights, tb = _matrices(places, b, of_b, b.dtype, may_turn=True)
    workload = Matmul(typical(m), n, k, items, ta, tb, const=is_fixed, **keys)
    return Layer(workload, data, out, weights, more, (m,) * varies(m), times)


def _matrices(
    places: Places, node: Node, shape: Shape, dtype: DType, may_turn: bool = False
) -> tuple[View, bool]:
    """The operand's matrices end to end in that shape, and whether each is stored transposed."""
    own = *(node.shape[:-2] if shape[:-2] else ()), *shape[-2:]
    term = places.view(node) if node.is_constant else places[node]
    source = term.reshape(own) if isinstance(term, View) and term.dtype == dtype else None
    source = source or places.dense(node, None, dtype).reshape(own)
    assert source is not None
    source = source.broadcast(shape)
    turned = may_turn and source.strides[-2] == 1 and 1 not in shape[-2:]
    order = list(range(len(shape)))
    order[-2:] = order[-2:][::-1] if turned else order[-2:]
    if not source.is_dense(order):
        source = places.write(source, View.new(shape, order, dtype))
    return source, turned


MATMUL = Operator(
    "matmul",
    torch.matmul,
    _matmul_shape,
    _lower_matmul,
    as_sum,
    terms=reductions.row_length,
    float_only=True,
    narrows=True,
)
INTEGER_MATMUL = for_integers(MATMUL, trailing=0)


def _lower_causal(places: Places, node: Node) -> Routine:
    tensors = [places.dense(node.inputs[0]), View.like(node)]
    return routines.call("hide_future", tensors, product(node.shape[:-1]), *node.shape[-2:])


# Scores, with those of later keys at minus infinity. The last query sees every key.
CAUSAL = Operator(
    "causal",
    lambda x: x.where(torch.ones(x.shape[-2:]).tril(x.shape[-1] - x.shape[-2]) > 0, -math.inf),
    first_shape,
    _lower_causal,
    exact,
)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *given: Tensor,
    masks: tuple[str, ...],
    strict: bool,
    causal: bool,
) -> Tensor:
    """As ops/attention.py defines it. `masks` names the further operands."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    named, scores = dict(zip(masks, given, strict=True)), q @ k.mT / math.sqrt(q.shape[-1])
    if "fill" in named:
        scores = named["fill"].where(named["fill"] < 0, scores)
    scores = scores + named.get("mask", 0)
    scores = CAUSAL.meaning(scores) if causal else scores
    is_blind = (scores == -math.inf).all(-1, keepdim=True) & (not strict)
    return scores.softmax(-1).where(~is_blind, 0) @ v


def _room(keys: object, values: object) -> int:
    """The keys that each head has room for, if both lie as a state does; otherwise 0."""
    if not (isinstance(keys, View) and isinstance(values, View)) or keys.strides != values.strides:
        return 0
    (_, heads, count, size), step = keys.shape, keys.strides[1]
    if not isinstance(room := step // size, int) or not varies(count) or room < largest(count):
        return 0
    return room * (keys.strides == (heads * room * size, room * size, size, 1))


def _lower_attention(places: Places, node: Node) -> Layer[Any]:
    room = _room(*(places[x] for x in node.inputs[1:3]))
    q, k, v, *masks = (
        places.view(x) if room and n in (1, 2) else places.dense(x)
        for n, x in enumerate(node.inputs)
    )
    shape: Any = (*q.shape, *k.shape[1:3])
    b, h, t, d, g, s = shape
    keys = dict.fromkeys(names := node.attrs["masks"], True)
    keys |= {name: node.attrs[name] for name in ("strict", "causal")}
    workload = Attention(max(1, bounds(b)[0]), h, typical(t), d, typical(s), g, room, **keys)
    more: dict[str, View | Tensor] = dict(zip(("v", *names), (v, *masks), strict=True))
    layer = Layer(workload, q, View.like(node), k, more, (b, t, s) * varies((b, t, s)))
    if t != s and bounds(t)[0] <= _FEW_QUERIES < workload.T:  # it may write one token at a time
        layer.when = least(1, most(0, t - _FEW_QUERIES))
        places.steps.append(replace(layer, workload=replace(workload, T=1), when=1 - layer.when))
    return layer


# A library is checked against the graph as it was imported, so this needs no rounding of its own.
ATTENTION = Operator("attention", _attention, first_shape, _lower_attention, exact)


def matmul(a: Node, b: Node) -> Node:
    if a.dtype.is_float:
        return MATMUL(a, b)
    rows = moves.unsqueeze(a if a.rank > 1 else moves.unsqueeze(a, [0]), [-1])
    columns = moves.unsqueeze(b if b.rank > 1 else moves.unsqueeze(b, [1]), [-3])
    total = reductions.reduce(rows * columns, "sum", [-2])
    return moves.squeeze(total, [-2, *[-3] * (a.rank == 1), *[-1] * (b.rank == 1)])
