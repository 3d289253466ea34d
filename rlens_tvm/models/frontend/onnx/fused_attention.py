"""The attentions that ONNX Runtime's optimisers write, in products and a softmax again."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlens_tvm.ir.dtypes import INT64
from rlens_tvm.models import operators as ops
from rlens_tvm.models.frontend.translation import Translator, slots
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.nodes import Node
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import Extent
from rlens_tvm.models.operators import found, indexing, quantized

_LOWEST = torch.finfo(torch.float32).min


def _heads(x: Node, count: int) -> Node:
    """[batch, heads, tokens, size]"""
    if x.rank == 4:
        return x
    if x.rank != 3:
        raise Unsupported("its operands must have three or four axes")
    return ops.permute(ops.reshape(x, [*x.shape[:2], count, x.shape[2] // count]), (0, 2, 1, 3))


def _joined(x: Node) -> Node:
    batch, heads, tokens, size = x.shape
    return ops.reshape(ops.permute(x, (0, 2, 1, 3)), [batch, tokens, heads * size])


def _scores(q: Node, k: Node, scale: float) -> Node:
    (size,) = ops.fixed(q.shape[-1:], "the size of a head")
    return ops.matmul(q, ops.permute(k, (0, 1, 3, 2))) * (scale or 1 / math.sqrt(size))


def _masked(scores: Node, mask: Node | None, fill: float, bias: Node | None, causal: int) -> Node:
    """`mask` has each item's length, or its end and then its start, or a truth for each key."""
    (batch, _, tokens, count), keys, added = scores.shape, ops.counter(scores, 3), None
    if mask and mask.rank == 1:
        end, *start = (
            ops.by_channel(ops.along(mask, 0, n * batch, (n + 1) * batch), scores, 0)
            for n in range(1 + (mask.shape[0] != batch))
        )
        keeps = ops.LOGICAL_AND(
            ops.LESS(keys, end), ops.GREATER_EQUAL(keys, start[0] if start else 0)
        )
        added = ops.WHERE(keeps, 0.0, fill)
    elif mask:
        added = ops.WHERE(ops.GREATER(ops.unsqueeze(mask, range(1, 5 - mask.rank)), 0), 0.0, fill)
    if causal and added:
        is_seen = ops.LESS_EQUAL(keys - ops.counter(scores, 2), count - tokens)
        added = ops.WHERE(is_seen, added, _LOWEST)
    scores = ops.affine(ops.affine(scores, None, bias), None, added)
    return ops.CAUSAL(scores) if causal and not added else scores


def _self_attention(
    parts: Sequence[Node],
    mask: Any,
    past: Any,
    bias: Any,
    heads: int,
    scale: float,
    fill: float,
    causal: int,
) -> list[Node | None]:
    q, *cached = (_heads(part, heads) for part in parts)
    if past:
        cached = [ops.concat([indexing.select(past, 0, n), x], 2) for n, x in enumerate(cached)]
    weights = ops.softmax(_masked(_scores(q, cached[0], scale), mask, fill, bias, causal), -1)
    is_alike = cached[0].shape == cached[1].shape
    present = ops.concat([ops.unsqueeze(x, [0]) for x in cached], 0) if is_alike else None
    return [_joined(ops.matmul(weights, cached[1])), present]


def _thirds(x: Any, widths: Sequence[Extent]) -> list[Any]:
    return ops.split(x, widths, -1) if x and x.elements != 1 else [x] * 3


def _attention(
    x: Node,
    weights: Node,
    bias: Any = None,
    mask: Any = None,
    past: Any = None,
    attention_bias: Any = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    mask_filter_value: float = -10000,
    unidirectional: int = 0,
) -> list[Node | None]:
    widths: Sequence[Extent] = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    each = zip(_thirds(weights, widths), _thirds(bias, widths), strict=True)
    parts = [ops.affine(ops.matmul(x, w), None, b) for w, b in each]
    settings = num_heads, scale, mask_filter_value, unidirectional
    return _self_attention(parts, mask, past, attention_bias, *settings)


def _quantized_attention(
    *inputs: Any,
    num_heads: int,
    scale: float = 0,
    mask_filter_value: float = -10000,
    unidirectional: int = 0,
) -> list[Node | None]:
    x, weights, bias, step, steps, mask, zero, zeros, past = slots(inputs, 9)
    each = (_thirds(v, [weights.shape[1] // 3] * 3) for v in (weights, steps, zeros, bias))
    parts = [
        quantized.scaled_matmul(x, w, step, own, zero, z, b)
        for w, own, z, b in zip(*each, strict=True)
    ]
    return _self_attention(
        parts, mask, past, None, num_heads, scale, mask_filter_value, unidirectional
    )


def _multi_head(
    *inputs: Any,
    num_heads: int,
    scale: float = 0,
    mask_filter_value: float = -10000,
    unidirectional: int = 0,
) -> list[Node]:
    *parts, bias, mask, attention_bias, past_k, past_v = slots(inputs, 8)
    if inputs[8:] or not all(parts):
        raise Unsupported("it must take queries, keys and values apart, and share no buffer")
    widths = [parts[0].shape[2]] * 2
    shifts = _thirds(bias, [*widths, bias.shape[0] - sum(widths)] if bias else ())
    q, k, v = (
        _heads(ops.affine(x, None, shift if x.rank == 3 else None), num_heads)
        for x, shift in zip(parts, shifts, strict=True)
    )
    k, v = (ops.concat([past, x], 2) if past else x for past, x in ((past_k, k), (past_v, v)))
    scores = _masked(_scores(q, k, scale), mask, mask_filter_value, attention_bias, unidirectional)
    return [_joined(ops.matmul(ops.softmax(scores, -1), v)), k, v]


def _rotated(x: Node, places: Node, tables: Sequence[Node], interleaved: int) -> Node:
    """`x` is by heads, and `places` has a position for each token, or for each item's tokens."""
    cos, sin = (ops.unsqueeze(indexing.select(t, 0, places, False), [-3]) for t in tables)
    (half,) = ops.fixed(cos.shape[-1:], "the width of its tables")
    a, b = (
        ops.along(x, -1, n, 2 * half, 2)
        if interleaved
        else ops.along(x, -1, n * half, (n + 1) * half)
        for n in (0, 1)
    )
    pair = [a * cos - b * sin, b * cos + a * sin]
    if interleaved:
        pair = [
            ops.reshape(
                ops.concat([ops.unsqueeze(v, [-1]) for v in pair], -1), [*x.shape[:-1], 2 * half]
            )
        ]
    return ops.concat(
        pair + ([ops.along(x, -1, 2 * half, None)] if x.shape[-1] > 2 * half else []), -1
    )


def _rotary(
    x: Node,
    places: Node,
    *tables: Node,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Node:
    own = _heads(x, num_heads or ops.number(x.shape[-1] // (2 * tables[0].shape[1])))
    if places.rank < 2:
        places = ops.COUNT(size=own.shape[2]) + places
    width = (rotary_embedding_dim or own.shape[-1]) // 2
    made = _rotated(own, places, [ops.along(t, 1, 0, width) for t in tables], interleaved)
    return made if x.rank == 4 else _joined(made)


def _keys_in_all(inputs: Sequence[Any]) -> Extent:
    total: Extent = inputs[0].shape[1] + (inputs[3].shape[2] if inputs[3] else 0)
    return total


def whole_lengths(inputs: Sequence[Any]) -> dict[Node, Tensor]:
    """The only lengths that `_grouped` takes."""
    total = sizes.at(_keys_in_all(inputs), {})
    return {x: torch.full_like(x.value, total - 1 + n) for n, x in enumerate(inputs[5:7])}


def _grouped(
    *inputs: Any,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    softcap: float = 0,
) -> list[Node]:
    q, k, v, past_k, past_v, lasts, stated, *tables, places, bias = slots(inputs, 11)
    if inputs[11:]:
        raise Unsupported("it has sinks or a quantized cache")
    total, counts = _keys_in_all(inputs), (num_heads, kv_num_heads, kv_num_heads)
    is_whole = ops.LOGICAL_AND(ops.EQUAL(lasts + 1, total), ops.EQUAL(stated, total))
    q = found.refused_unless(is_whole, "grouped-query attention needs a mask of all ones", q)
    if not k:
        q, k, v = ops.split(q, [q.shape[2] // sum(counts) * n for n in counts], 2)
    q, k, v = map(_heads, (q, k, v), counts)
    if do_rotary:
        places = places or ops.arange(total - q.shape[2], total, 1, INT64)
        q, k = (_rotated(x, places, tables, rotary_interleaved) for x in (q, k))
    k, v = (ops.concat([past, x], 2) if past else x for past, x in ((past_k, k), (past_v, v)))
    spread = [k.shape[0], kv_num_heads, num_heads // kv_num_heads, *k.shape[2:]]
    keys, values = (
        ops.reshape(ops.broadcast(ops.unsqueeze(x, [2]), spread), [*q.shape[:2], *k.shape[2:]])
        for x in (k, v)
    )
    scores = _scores(q, keys, scale)
    scores = ops.affine(ops.TANH(scores / softcap) * softcap if softcap else scores, None, bias)
    if local_window_size >= 0:
        age = ops.counter(scores, 2) - ops.counter(scores, 3) + (total - q.shape[2])
        scores = ops.WHERE(ops.LESS(age, local_window_size), scores, -math.inf)
    return [_joined(ops.matmul(ops.softmax(ops.CAUSAL(scores), -1), values)), k, v]


TRANSLATORS: dict[str, Translator] = {
    "Attention": _attention,
    "QAttention": _quantized_attention,
    "MultiHeadAttention": _multi_head,
    "GroupQueryAttention": _grouped,
    "RotaryEmbedding": _rotary,
}
