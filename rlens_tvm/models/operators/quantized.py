"""Quantized tensors: their scales and zero points, and products that can run on the integers."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rlens_tvm.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from rlens_tvm.models import operators as ops
from rlens_tvm.models.codegen import routines
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.codegen.program import Routine
from rlens_tvm.models.codegen.terms import Formula
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph.nodes import Elementwise, Node, Operator
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.rounding import exact
from rlens_tvm.models.graph.sizes import varies


def _quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    limits = torch.iinfo(zero.dtype)
    steps = (x / scale).round() + zero
    return steps.nan_to_num(limits.min).clip(limits.min, limits.max).to(zero.dtype)


def _lower_quantize(places: Places, node: Node) -> Formula:
    return places.formula(node, FLOAT32, FLOAT32, FLOAT32, suffix=f"_{node.dtype}")


QUANTIZE = Elementwise("quantize", _quantize, lower=_lower_quantize)
DEQUANTIZE = Elementwise(
    "dequantize",
    lambda x, scale, zero: (x.int() - zero.int()).float() * scale,
    lower=lambda places, node: places.formula(node, INT32, FLOAT32, INT32),
)


def _range(x: Tensor) -> Tensor:
    """The lowest and the highest value, with 0 among them. NaNs are passed over."""
    numbers = functional.pad(x.flatten().nan_to_num(0, math.inf, -math.inf), (0, 1))
    return torch.stack(numbers.aminmax())


def _lower_range(places: Places, node: Node) -> Routine:
    source = places.dense(x := node.inputs[0], places.view(x).order)
    return routines.call("value_range", [source, View.like(node)], x.elements, work=0)


RANGE = Operator("range", _range, lambda x: [2], _lower_range, exact)


def dequantize(*operands: Node) -> Node:
    """Weights remember the integers, scales and zero points that they were made from."""
    if (y := DEQUANTIZE(*operands)).is_constant:
        y.attrs["quantized"] = [source.value.expand(y.value.shape) for source in operands]
    return y


def signed(weights: Node, zeros: Node | None) -> tuple[Node, Node]:
    """The kernels take signed weights. Shifting them with their zero points changes no sum."""
    zeros = ops.reshape(zeros or ops.full([], 0, weights.dtype), [-1])
    if weights.dtype == INT8:
        return weights, zeros
    shifted = (ops.cast(ops.BITWISE_XOR(x, 128), INT8) for x in (weights, zeros))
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
        return ops.INTEGER_MATMUL(a, weights, one_zero(a, zero_a), zeros)
    if zero_a and zero_a.rank == 1:  # one for each row
        zero_a = ops.unsqueeze(zero_a, [1]) if zero_a.elements != 1 else zero_a
    pairs = (a, zero_a), (b, zero_b)
    return ops.matmul(*(ops.cast(x, INT32) - ops.cast(z or Node.of(0), INT32) for x, z in pairs))


def scaled_matmul(a: Node, b: Node, step: Node, steps: Node, *rest: Node | None) -> Node:
    """In floats. `rest` are the two zero points and a bias."""
    zero, zeros, bias = (*rest, None, None, None)[:3]
    return ops.affine(ops.as_float(matmul(a, b, zero, zeros)), step * steps, bias)


def dynamically(x: Node) -> list[Node]:
    """uint8 values over the range that the tensor has, with their scale and zero point."""
    low, high = (ops.reshape(ops.along(RANGE(x), 0, n, n + 1), []) for n in (0, 1))
    scale = ops.WHERE(ops.EQUAL(low, high), 1.0, (high - low) / 255)
    zero = QUANTIZE(-low, scale, ops.full([], 0, UINT8))
    return [QUANTIZE(x, scale, zero), scale, zero]
