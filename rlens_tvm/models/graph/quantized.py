"""Quantized tensors: their scales and zero points, and products that can run on the integers."""

import torch

from rlens_tvm.models.graph import composites as ops
from rlens_tvm.models.graph.nodes import Node, apply, as_float, cast, constant
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import varies

_BYTES = torch.int8, torch.uint8
_LONGEST_SUM = (2**31 - 1) // 255**2  # that fits int32 whatever the zero points are


def signed(weights: Node, zeros: Node | None) -> tuple[Node, Node]:
    """The kernels take signed weights. Shifting them with their zero points changes no sum."""
    zeros = ops.reshape(zeros or ops.full([], 0, weights.dtype), [-1])
    if weights.dtype == torch.int8:
        return weights, zeros
    shifted = (cast(apply("bitwise_xor", x, 128), torch.int8) for x in (weights, zeros))
    return next(shifted), next(shifted)


def one_zero(x: Node, zero: Node | None) -> Node:
    if zero and zero.elements != 1:
        raise Unsupported("its data must have a single zero point")
    return ops.reshape(zero or ops.full([], 0, x.dtype), [])


def matmul(a: Node, b: Node, zero_a: Node | None = None, zero_b: Node | None = None) -> Node:
    """The sums in int32."""
    is_plain = (not zero_a or zero_a.elements == 1) and (not zero_b or zero_b.rank <= 1)
    if is_plain and b.rank > 1 and not varies(b.shape[-2:]):
        weights, zeros = signed(b, zero_b)
        return apply("integer_matmul", a, weights, one_zero(a, zero_a), zeros)
    if zero_a and zero_a.rank == 1:  # one for each row
        zero_a = ops.unsqueeze(zero_a, [1]) if zero_a.elements != 1 else zero_a
    pairs = (a, zero_a), (b, zero_b)
    return ops.matmul(
        *(cast(x, torch.int32) - cast(z or Node.of(0), torch.int32) for x, z in pairs)
    )


def dynamically(x: Node) -> list[Node]:
    """uint8 values over the range that the tensor has, with their scale and zero point."""
    low, high = (ops.reshape(ops.along(apply("range", x), 0, n, n + 1), []) for n in (0, 1))
    scale = apply("where", apply("equal", low, high), 1.0, (high - low) / 255)
    zero = apply("quantize", -low, scale, ops.full([], 0, torch.uint8))
    return [apply("quantize", x, scale, zero), scale, zero]


def on_integers(node: Node) -> Node | None:
    """A product of two dequantized tensors, as QDQ files have them, is one of integers, scaled."""
    (x, weights), is_conv = node.inputs, node.op == "conv"
    if x.op != "dequantize" or "quantized" not in weights.attrs or weights.rank != 2 + 2 * is_conv:
        return None
    (data, step, zero), (integers, *settings) = x.inputs, weights.attrs["quantized"]
    by_channel = [(own if is_conv else own.T).flatten(1) for own in settings]
    if any((own != own[:, :1]).any() for own in by_channel) or step.elements * zero.elements != 1:
        return None
    if data.dtype not in _BYTES or integers.dtype not in _BYTES or data.shape != x.shape:
        return None
    if by_channel[0].shape[1] > _LONGEST_SUM:
        return None
    scales, zeros = (constant(own[:, 0].clone()) for own in by_channel)
    filters, zeros = signed(constant(integers), zeros)
    sums = apply(f"integer_{node.op}", data, filters, one_zero(data, zero), zeros, **node.attrs)
    factors = scales * ops.reshape(step, [])
    return as_float(sums) * ops.by_channel(factors, sums, 1 if is_conv else -1)
