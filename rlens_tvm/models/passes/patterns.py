"""Runs of nodes that exporters write for what is one operation to us."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from operator import add
from typing import Any

from rlens_tvm.ir.dtypes import FLOAT32, INT8, UINT8
from rlens_tvm.models import operators as ops
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.graph.nodes import Elementwise, Node, Operator, constant
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.torch_types import dtype_of
from rlens_tvm.models.operators import blocked, quantized, windows
from rlens_tvm.models.passes.attention import fused_attention, is_row_softmax

_SMALL = 16  # elements of a constant that is compared by its value
_LONGEST_SUM = (2**31 - 1) // 255**2  # that fits int32 whatever the zero points are


def match_patterns(places: Places) -> None:
    """Nodes that do the same to the same operands also become one."""
    seen = dict[Any, Node]()

    def change(node: Node) -> Node:
        if (key := _identity(node)) not in seen:
            seen[key] = _rewritten(node)
        return seen[key]

    places.graph = places.graph.rebuilt(change)


def _identity(node: Node) -> Any:
    if not node.is_constant:
        return node.op, node.inputs, repr(node.attrs)
    is_small = node.value.numel() <= _SMALL and not node.attrs
    return (node.value.dtype, node.shape, repr(node.entries)) if is_small else node


def _rewritten(node: Node) -> Node:
    for pattern in (*_PATTERNS.get(node.op, ()), _before_broadcast):
        with suppress(Unsupported):
            if found := pattern(node):
                return found
    return node


def _before_broadcast(node: Node) -> Node | None:
    """Works on a broadcast operand's own elements, and not on all their copies."""
    own = [x.inputs[0] if x.op is ops.BROADCAST else x for x in node.inputs]
    if not isinstance(node.op, Elementwise) or own == list(node.inputs):
        return None
    if any(x.rank == 0 != y.rank for x, y in zip(own, node.inputs, strict=True)):
        return None  # a number with no axes would count for less when types are promoted
    return ops.broadcast(node.op(*own, **node.attrs), node.shape)


def _one_reshape(node: Node) -> Node | None:
    (x,) = node.inputs
    return ops.reshape(x.inputs[0], node.shape) if x.op is ops.RESHAPE else None


def _unflattened_softmax(node: Node) -> Node | None:
    """Before opset 13, ONNX's softmax was over a matrix."""
    (softmax,) = node.inputs
    if not is_row_softmax(softmax) or (rows := softmax.inputs[0]).op is not ops.RESHAPE:
        return None
    is_back = rows.inputs[0].shape == node.shape and node.shape[-1:] == rows.shape[-1:]
    return ops.softmax(rows.inputs[0], -1) if is_back else None


def _one_permutation(node: Node) -> Node | None:
    (x,) = node.inputs
    if x.op is not ops.PERMUTE:
        return None
    return ops.permute(x.inputs[0], [x.attrs["axes"][axis] for axis in node.attrs["axes"]])


def _padded_conv(conv: Node) -> Node | None:
    """Takes over the zero padding that Keras writes as a layer of its own."""
    (x, weights), window = conv.inputs, conv.attrs["window"]
    turned = x.op is ops.PERMUTE and x.inputs[0].op is ops.PAD
    pad, axes = (x.inputs[0], x.attrs["axes"]) if turned else (x, range(4))
    if pad.op is not ops.PAD or pad.attrs["fill"] != 0:
        return None
    sides = pad.attrs["before"], pad.attrs["after"]
    before, after = (ops.fixed([side[axis] for axis in axes], "its padding") for side in sides)
    if any(before[:2] + after[:2]):
        return None
    window = replace(window, before=tuple(map(add, window.before, before[2:])))
    window = replace(window, after=tuple(map(add, window.after, after[2:])))
    inputs = ops.permute(pad.inputs[0], axes), weights
    ops.fixed(inputs[0].shape[1:], "its image")
    return replace(conv, inputs=inputs, attrs=conv.attrs | {"window": window})


def _on_integers(node: Node) -> Node | None:
    """A product of two dequantized tensors, as QDQ files have them, is one of integers, scaled."""
    (x, weights), is_conv = node.inputs, node.op is windows.CONV
    is_quantized = x.op is quantized.DEQUANTIZE and "quantized" in weights.attrs
    if not is_quantized or weights.rank != 2 + 2 * is_conv:
        return None
    (data, step, zero), (integers, *settings) = x.inputs, weights.attrs["quantized"]
    by_channel = [(own if is_conv else own.T).flatten(1) for own in settings]
    if any((own != own[:, :1]).any() for own in by_channel) or step.elements * zero.elements != 1:
        return None
    if not {data.dtype, dtype_of(integers.dtype)} <= {INT8, UINT8} or data.shape != x.shape:
        return None
    if by_channel[0].shape[1] > _LONGEST_SUM:
        return None
    scales, zeros = (constant(own[:, 0].clone()) for own in by_channel)
    filters, zeros = quantized.signed(constant(integers), zeros)
    op = windows.INTEGER_CONV if is_conv else ops.INTEGER_MATMUL
    sums = op(data, filters, quantized.one_zero(data, zero), zeros, **node.attrs)
    factors = scales * ops.reshape(step, [])
    return ops.as_float(sums) * ops.by_channel(factors, sums, 1 if is_conv else -1)


def _either_way(node: Node, op: Operator) -> Iterator[tuple[Node, ...]]:
    if node.op == op:
        yield node.inputs
        if op is not ops.DIVIDE:
            yield node.inputs[::-1]


def _other_than(node: Node, op: Operator, number: float) -> Node | None:
    pairs = _either_way(node, op)
    return next((x for x, c in pairs if math.isclose(c.number or 0, number, rel_tol=1e-6)), None)


def _is_like(x: Node, node: Node) -> bool:
    return (x.shape, x.dtype) == (node.shape, FLOAT32)


def _silu(node: Node) -> Node | None:
    pairs = _either_way(node, ops.MULTIPLY)
    gated = (x for x, gate in pairs if gate.op is ops.SIGMOID and gate.inputs == (x,))
    return next((ops.SILU(x) for x in gated if _is_like(x, node)), None)


def _gelu(node: Node) -> Node | None:
    """Finds x * 0.5 * (1 + erf(x / sqrt 2)), in any order. ONNX had no Gelu before opset 20."""
    for product, third in _either_way(node, ops.MULTIPLY):
        factors = [*product.inputs, third] if product.op is ops.MULTIPLY else []
        for x in filter(None, map(_gated, factors)):
            if x in factors and _is_like(x, node) and any(f.number == 0.5 for f in factors):
                return ops.GELU(x)
    return None


def _gated(node: Node) -> Node | None:
    """The x of 1 + erf(x / sqrt 2)."""
    erf = _other_than(node, ops.ADD, 1.0)
    if erf is None or erf.op is not ops.ERF:
        return None
    scaled = erf.inputs[0]
    return _other_than(scaled, ops.DIVIDE, 2**0.5) or _other_than(scaled, ops.MULTIPLY, 0.5**0.5)


def _row_mean_of(node: Node) -> Node | None:
    if node.op is not ops.DIVIDE or (total := node.inputs[0]).op is not ops.REDUCE:
        return None
    x, is_row = total.inputs[0], total.attrs == {"kind": "sum", "axes": (total.rank - 1,)}
    return x if is_row and node.inputs[1].number == x.shape[-1] and x.rank == node.rank else None


def _layer_norm(node: Node) -> Node | None:
    """Finds d / sqrt(mean(d * d) + epsilon) with d = x - mean(x). ONNX had none before opset 17."""
    centred, root = node.inputs
    if centred.op is not ops.SUBTRACT or root.op is not ops.SQRT:
        return None
    x, mean = centred.inputs
    for variance, epsilon in _either_way(root.inputs[0], ops.ADD):
        squares = _row_mean_of(variance)
        is_square = squares and (squares.op, squares.inputs) == (ops.MULTIPLY, (centred, centred))
        if is_square and _row_mean_of(mean) is x and epsilon.number and _is_like(x, node):
            return ops.layer_norm(x, x.rank - 1, None, None, epsilon.number)
    return None


def _into_layer_norm(node: Node) -> Node | None:
    """Its scale, and then its shift."""
    for norm, vector in _either_way(node, node.op):
        if norm.op is ops.LAYER_NORM and _is_like(norm, node) and vector.shape == norm.shape[-1:]:
            x, scale, shift = norm.inputs
            is_plain = shift.is_constant and not shift.value.any() and vector.dtype == norm.dtype
            if is_plain and node.op is ops.ADD:
                return replace(norm, inputs=(x, scale, vector))
            if is_plain and scale.is_constant and (scale.value == 1).all():
                return replace(norm, inputs=(x, vector, shift))
    return None


# By the operator of a run's last node. The first that finds its run replaces it.
_PATTERNS: dict[Operator, tuple[Callable[[Node], Node | None], ...]] = {
    ops.RESHAPE: (_one_reshape, _unflattened_softmax),
    ops.PERMUTE: (_one_permutation,),
    windows.CONV: (_on_integers, _padded_conv),
    ops.MATMUL: (_on_integers, blocked.of_dequantized, fused_attention),
    ops.MULTIPLY: (_gelu, _silu, _into_layer_norm),
    ops.ADD: (_into_layer_norm,),
    ops.DIVIDE: (_layer_norm,),
}
