"""Finds attention in the forms that exporters write: softmax(scale q kᵀ + mask) v."""

import math
from enum import Enum, auto
from typing import NamedTuple

from rlens_tvm.ir.dtypes import FLOAT32
from rlens_tvm.models import operators as ops
from rlens_tvm.models.graph.nodes import Node
from rlens_tvm.models.graph.sizes import Shape, bounds, broadcast_shape, product, varies
from rlens_tvm.ops.attention import WIDEST_HEAD

_STEPS = 8  # between the first product and the softmax


class _Mask(NamedTuple):
    values: Node
    shape: Shape  # of the scores where it met them
    fills: bool = False  # where it is negative, it replaces them; if not, it is added


class _Zeroed(Enum):
    """The weights that the model sets to 0 after its softmax."""

    NOTHING = auto()
    BLIND_ROWS = auto()  # whose scores are all minus infinity, as in torch's own attention
    NANS = auto()


class _Scores(NamedTuple):
    product: Node
    scale: float = 1.0
    masks: tuple[_Mask, ...] = ()


def fused_attention(node: Node) -> Node | None:
    weights, v = node.inputs
    if min(weights.rank, v.rank) < 2 or node.shape[:-1] != weights.shape[:-1]:
        return None
    softmax, zeroed = _softmax_of(_matrices(weights))
    if not softmax:
        return None
    is_causal = (source := softmax.inputs[0]).op is ops.CAUSAL
    if not (scores := _scores(source.inputs[0] if is_causal else source, _STEPS)):
        return None
    q, keys = scores.product.inputs
    (t, s), d = softmax.shape[-2:], q.shape[-1]
    if min(q.rank, keys.rank) < 2 or v.shape[-1] != d or varies(d) or d > WIDEST_HEAD:
        return None
    if bounds(s)[0] < 1 or scores.product.shape[-2:] != (t, s):
        return None
    lead = _batch_and_heads([softmax.shape, *(mask.shape for mask in scores.masks)], scores.masks)
    (plain, factor), whole = _without_factor(_matrices(keys)), scores.product.shape[:-2]
    k = ops.reshape(_transposed(_matrices(plain)), [*keys.shape[:-2], s, d])
    q, k = (_spread(x, whole, lead) for x in (q, k))
    k, shared_v = _shared(k, v := _spread(v, node.shape[:-2], lead))
    gain = scores.scale * factor * math.sqrt(bounds(d)[0])
    q = q if math.isclose(gain, 1, rel_tol=1e-7) else q * gain
    joined = _joined(scores.masks, lead).items()
    masks = {name: ops.broadcast(x, [lead[0], 1, t, s]) for name, x in joined}
    settings = {"masks": tuple(masks), "strict": zeroed is _Zeroed.NOTHING, "causal": is_causal}
    result = ops.ATTENTION(q, k, shared_v, *masks.values(), **settings)
    if zeroed is _Zeroed.NANS:  # then only a value that is not finite leaves a NaN
        result = ops.WHERE(ops.is_nan(result), ops.reduce(v * 0.0, "sum", [-2]), result)
    return ops.reshape(result, node.shape)


def _joined(masks: tuple[_Mask, ...], lead: Shape) -> dict[str, Node]:
    """The kernel's inputs. It fills and then adds, so a fill wipes out what came before it."""
    added = fill = None
    for mask in masks:
        own = _for_all_heads(mask, lead)
        if not mask.fills:
            added = own if added is None else added + own
            continue
        hides = ops.LESS(own, 0)
        added = added and ops.WHERE(hides, 0.0, added)
        fill = own if fill is None else ops.WHERE(hides, own, fill)
    return {name: x for name, x in (("mask", added), ("fill", fill)) if x}


def _matrices(x: Node) -> Node:
    """Looks through reshapes that only regroup the leading axes."""
    while x.op is ops.RESHAPE and x.inputs[0].shape[-2:] == x.shape[-2:]:
        x = x.inputs[0]
    return x


def _transposed(x: Node) -> Node:
    swap = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    return x.inputs[0] if x.op is ops.PERMUTE and x.attrs["axes"] == swap else ops.permute(x, swap)


def is_row_softmax(x: Node) -> bool:
    return x.op is ops.SOFTMAX and x.attrs["axis"] == x.rank - 1


def _softmax_of(x: Node) -> tuple[Node | None, _Zeroed]:
    gives_zeros = (
        x.op is ops.WHERE and _only_value(x.inputs[1]) == 0 and x.inputs[2].shape == x.shape
    )
    softmax = x.inputs[2] if gives_zeros else x
    if not is_row_softmax(softmax) or softmax.rank < 2:
        return None, _Zeroed.NOTHING
    if not gives_zeros:
        return softmax, _Zeroed.NOTHING
    test, top = x.inputs[0], x.inputs[0].inputs[:1]
    if (test.op, test.inputs) == (ops.NOT_EQUAL, (softmax, softmax)):
        return softmax, _Zeroed.NANS
    is_top = test.op is ops.EQUAL and top[0].op is ops.REDUCE and top[0].inputs == softmax.inputs
    is_top = is_top and top[0].attrs == {"kind": "max", "axes": (softmax.rank - 1,)}
    return softmax if is_top and _only_value(
        test.inputs[1]
    ) == -math.inf else None, _Zeroed.BLIND_ROWS


def _only_value(x: Node) -> float | None:
    x = x.inputs[0] if x.op is ops.BROADCAST else x
    first = x.value.flatten()[0] if x.is_constant else None
    return first.item() if first is not None and (x.value == first).all() else None


def _without_factor(x: Node) -> tuple[Node, float]:
    if x.op in (ops.MULTIPLY, ops.DIVIDE):
        for other, factor in [x.inputs, x.inputs[::-1]][: 1 + (x.op is ops.MULTIPLY)]:
            is_plain = (other.shape, other.dtype) == (x.shape, FLOAT32)
            if is_plain and 1e-6 < (factor.number or 0) < 1e6:
                return other, (factor.number or 0) ** (1 if x.op is ops.MULTIPLY else -1)
    return x, 1.0


def _scores(x: Node, steps: int) -> _Scores | None:
    x = _matrices(x)
    if x.op is ops.MATMUL or not steps:
        return _Scores(x) if x.op is ops.MATMUL else None
    inner, factor = _without_factor(x)
    if inner is not x:
        found = _scores(inner, steps - 1)
        return found._replace(scale=found.scale * factor) if found and not found.masks else None
    ways = [(0, 1), (1, 0)] if x.op is ops.ADD else [(1, 2), (2, 1)] if x.op is ops.WHERE else []
    for own, other in ((x.inputs[a], x.inputs[b]) for a, b in ways):
        if own.shape != x.shape or not (found := _scores(own, steps - 1)):
            continue
        if x.op is ops.ADD and _only_value(other) == 0:
            return found
        if x.op is ops.WHERE:
            if (fill := _only_value(other)) is None or not fill < 0:
                return None
            other = ops.WHERE(x.inputs[0], *((0.0, fill) if own is x.inputs[1] else (fill, 0.0)))
        mask = _Mask(ops.as_float(other), x.shape, x.op is ops.WHERE)
        return found._replace(masks=(*found.masks, mask))
    return None


def _own_values(mask: _Mask) -> Node:
    values = mask.values
    while values.op is ops.BROADCAST:
        values = values.inputs[0]
    return ops.unsqueeze(values, range(len(mask.shape) - values.rank))


def _batch_and_heads(shapes: list[Shape], masks: tuple[_Mask, ...]) -> Shape:
    """The kernel has one mask for all heads. Where they differ, each head is a batch of its own."""
    lead = max(shapes, key=len)[:-2]
    if lead and not varies(lead[-1]):
        fits = (m.shape[:-2] == lead and _own_values(m).shape[-3] == 1 for m in masks)
        if all(fits):
            return product(lead[:-1]), lead[-1]
    return product(lead), 1


def _for_all_heads(mask: _Mask, lead: Shape) -> Node:
    values = _own_values(mask)
    if product(values.shape[:-2]) == 1:
        return ops.reshape(values, [1, 1, *values.shape[-2:]])
    items = [*mask.shape[:-3], 1] if lead[1] != 1 else mask.shape[:-2]
    return _spread(values, items, [lead[0], 1])


def _spread(x: Node, whole: Shape, lead: Shape) -> Node:
    """Broadcasts the leading axes to `whole`, and regroups them as `lead`."""
    x = ops.broadcast(x, [*broadcast_shape(whole, x.shape[:-2]), *x.shape[-2:]])
    return ops.reshape(_matrices(x), [*lead, *x.shape[-2:]])


def _shared(k: Node, v: Node) -> tuple[Node, Node]:
    """Undoes the repeating of heads that several query heads share."""

    def distinct(x: Node) -> Node | None:
        if (copies := _matrices(x)).op is not ops.BROADCAST or copies.rank != 5:
            return None
        own = copies.inputs[0]
        is_repeat = own.shape == (x.shape[0], copies.shape[1], 1, *x.shape[2:])
        return ops.squeeze(own, [2]) if is_repeat and copies.shape[0] == x.shape[0] else None

    keys, values = distinct(k), distinct(v)
    return (keys, values) if keys and values and keys.shape == values.shape else (k, v)
