"""ONNX's operators in ours. A translator takes the inputs in order, and attributes by name."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from onnx import TensorProto, numpy_helper

from rlens_tvm.ir.dtypes import BOOL, INT8, INT16, UINT8, DType
from rlens_tvm.models import operators as ops
from rlens_tvm.models.frontend.onnx import detection, files, recurrent, resize, signals, windows
from rlens_tvm.models.frontend.onnx import indexing as onnx_indexing
from rlens_tvm.models.frontend.onnx.einsum import einsum
from rlens_tvm.models.frontend.onnx.indexing import listed
from rlens_tvm.models.frontend.translation import Translator
from rlens_tvm.models.graph.nodes import Node, Operator, constant, size_tensor
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import broadcast_shape, least, product
from rlens_tvm.models.operators import indexing, quantized


def _folded(op: Operator) -> Callable[..., Node]:
    return lambda *inputs: reduce(op, inputs)


def _dtype(number: int) -> DType:
    try:
        return DType(name := files.type_name(number))
    except ValueError:
        raise Unsupported(f"it makes {name}, which we lack") from None


def _divide(x: Node, other: Node) -> Node:
    return x / other if x.dtype.is_float else ops.divide(ops.TRUNC_DIVIDE, x, other)


def _power(x: Node, exponent: Node) -> Node:
    """The result has the base's type."""
    is_whole = not (x.dtype.is_float or exponent.dtype.is_float)
    if not is_whole and not x.dtype.is_float:
        raise Unsupported("an integer to a power that is a float needs float64")
    return ops.cast(ops.power(x, exponent), x.dtype)


def _bit_cast(x: Node, to: int) -> Node:
    if (dtype := _dtype(to)).bits != x.dtype.bits or dtype == BOOL:
        raise Unsupported(f"it cannot read {x.dtype} as {dtype}")
    return ops.BIT_CAST(x, dtype=dtype)


def _is_infinite(x: Node, detect_negative: int, detect_positive: int) -> Node:
    ends = (math.inf if detect_positive else math.nan), -math.inf if detect_negative else math.nan
    return ops.LOGICAL_OR(*(ops.EQUAL(x, end) for end in ends))


def _hard_sigmoid(x: Node, alpha: float, beta: float) -> Node:
    return ops.clip(x * alpha + beta, 0, 1)


def _softplus(x: Node) -> Node:
    return ops.RELU(x) + ops.LOG1P(ops.EXP(-ops.ABS(x)))


def _shrink(x: Node, bias: float, lambd: float) -> Node:
    above = ops.WHERE(ops.GREATER(x, lambd), x - bias, 0.0)
    return ops.WHERE(ops.LESS(x, -lambd), x + bias, above)


def _dropout(x: Node, ratio: Any = None, training: Node | None = None, *, seed: int = 0) -> Any:
    if ops.number(training or 0) and ops.number(ratio or 0.5):
        raise Unsupported("it draws random numbers")
    return [x, ops.full(x.shape, True, BOOL)]


def _reshape(x: Node, shape: Node, allowzero: int = 0) -> Node:
    def size(axis: int, given: Any) -> Any:
        kept = x.shape[axis] if axis < x.rank and not allowzero else given
        return kept if given == kept or (not allowzero and given <= 0 and given > -1) else given

    return ops.reshape(x, [size(*each) for each in enumerate(shape.entries)])


def _squeeze(x: Node, axes: Any = None) -> Node:
    return ops.squeeze(x, listed(axes) or [n for n, size in enumerate(x.shape) if size <= 1])


def _shape(x: Node, start: int = 0, end: int | None = None) -> Node:
    return size_tensor(sizes := x.shape[start:end], [len(sizes)])


def _filled(shape: Node, value: Any = None) -> Node:
    fill = Node.of(0.0) if value is None else constant(numpy_helper.to_array(value).copy())
    return ops.full(shape.entries, fill, fill.dtype)


def _identity_matrix(x: Node, k: int, dtype: int = 0) -> Node:
    ones = ops.EQUAL(ops.counter(x, 1) - ops.counter(x, 0), k)
    return ops.cast(ones, _dtype(dtype) if dtype else x.dtype)


def _slice(x: Node, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Node:
    count = len(listed(starts))
    lists = listed(axes) or range(count), listed(starts), listed(ends), listed(steps) or [1] * count
    for axis, start, end, step in zip(*lists, strict=True):
        if step < 0 and start < -x.shape[axis]:  # ONNX then starts at the first, and Python nowhere
            start = 0
        x = ops.along(x, axis, start, end, *ops.fixed([step], "its step"))
    return x


def _split(
    x: Node, split: Any = None, *, axis: int, output_count: int, num_outputs: int = 0
) -> Any:
    """With no sizes, every part but the last is as long as the first."""
    whole, size = x.shape[axis], (x.shape[axis] + output_count - 1) // output_count
    even = (least(size, whole - n * size) for n in range(output_count))
    return ops.split(x, listed(split) or list(even), axis)


def _pad(x: Node, pads: Node, value: Node | None = None, axes: Any = None, *, mode: str) -> Node:
    before, after, own = [0] * x.rank, [0] * x.rank, listed(axes) or range(x.rank)
    for n, axis in enumerate(own):
        before[axis], after[axis] = pads.entries[n :: len(own)]
    if mode != "constant":
        return indexing.pad(x, before, after, mode)
    if not value or value.is_constant:
        return ops.pad(x, before, after, ops.number(value) if value and value.entries else 0)
    inside = ops.pad(ops.full(x.shape, True, BOOL), before, after, False)
    return ops.WHERE(inside, ops.pad(x, before, after, 0), ops.reshape(value, []))


def _spread(x: Node, both: Sequence[Node], axis: int, block_size: int) -> list[Node]:
    """The scale and the zero point, in shapes that broadcast with the tensor."""
    if block_size:
        blocks = ops.FLOOR_DIVIDE(ops.COUNT(size=x.shape[axis]), block_size)
        return [indexing.select(v, axis, blocks) for v in both]
    return [ops.reshape(v, []) if v.elements == 1 else ops.by_channel(v, x, axis) for v in both]


def _require_float32(**types: int) -> None:
    """0 stands for the scale's type."""
    for name, number in types.items():
        if number not in (0, TensorProto.FLOAT):
            raise Unsupported(f"{name}={number} is not supported")


def _quantize(
    x: Node,
    scale: Node,
    zero: Any = None,
    *,
    axis: int,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Node:
    _require_float32(precision=precision)
    zero = zero or ops.full(scale.shape, 0, _dtype(output_dtype) if output_dtype else UINT8)
    if zero.dtype not in (UINT8, INT8, INT16):
        raise Unsupported("it must make uint8, int8 or int16")
    return quantized.QUANTIZE(ops.as_float(x), *_spread(x, (scale, zero), axis, block_size))


def _dequantize(
    x: Node, scale: Node, zero: Any = None, *, axis: int, block_size: int = 0, output_dtype: int = 0
) -> Node:
    _require_float32(output_dtype=output_dtype)
    zero = zero or ops.full(scale.shape, 0, x.dtype)
    return quantized.dequantize(x, *_spread(x, (scale, zero), axis, block_size))


def _linear_matmul(*inputs: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, out_scale, out_zero = inputs
    sums = ops.as_float(quantized.matmul(a, b, a_zero, b_zero))
    a_scale, out_scale, out_zero = (ops.reshape(v, []) for v in (a_scale, out_scale, out_zero))
    return quantized.QUANTIZE(sums * (a_scale * b_scale), out_scale, out_zero)


def _gemm(
    a: Node, b: Node, c: Node | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Node:
    sides = (ops.permute(m, (1, 0)) if turned else m for m, turned in ((a, transA), (b, transB)))
    product = ops.scaled(ops.MATMUL(*sides), alpha)
    return product + ops.scaled(c, beta) if c and beta else product


def _reduction(over: Callable[[Node, Sequence[int]], Node]) -> Translator:
    def translator(
        x: Node, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Node:
        if noop_with_empty_axes and not listed(axes):
            return ops.reshape(ops.cast(over(ops.unsqueeze(x, [-1]), [-1]), x.dtype), x.shape)
        total = ops.cast(over(x, listed(axes)), x.dtype)
        return total if keepdims else ops.squeeze(total, ops.ordered(listed(axes), x))

    return translator


def _mean(x: Node, axes: Sequence[int]) -> Node:
    if x.dtype.is_float:
        return ops.reduce(x, "mean", axes)
    count = product(x.shape[axis] for axis in ops.ordered(axes, x))
    return ops.divide(ops.TRUNC_DIVIDE, ops.reduce(x, "sum", axes), count)


def _position_of(kind: str, x: Node, axis: int, keepdims: int, select_last_index: int) -> Node:
    places = ops.position_of(x, kind, axis, bool(select_last_index))
    return places if keepdims else ops.squeeze(places, [axis])


def _scan(kind: str, x: Node, axis: Node, exclusive: int, reverse: int) -> Node:
    return ops.scan(x, kind, ops.number(axis), bool(exclusive), bool(reverse))


def _layer_norm(
    x: Node, scale: Node, shift: Any = None, *, axis: int, epsilon: float, results: Sequence[int]
) -> list[Node]:
    normal, axes = ops.layer_norm(x, axis, scale, shift, epsilon), range(axis % x.rank, x.rank)
    if results == [0]:
        return [normal]
    return [normal, ops.reduce(x, "mean", axes), ops.RSQRT(ops.variance(x, axes) + epsilon)]


def _unit_length(x: Node, axis: int, p: int) -> Node:
    length = ops.norm(x, p, [axis])
    return ops.WHERE(ops.EQUAL(length, 0.0), 0.0, x / length)


def _batch_norm(
    *inputs: Node, epsilon: float, momentum: float, output_count: int, spatial: int = 1
) -> Node:
    """Unless it is `spatial`, as old opsets may say, each position has statistics of its own."""
    if output_count > 1:
        raise Unsupported("it updates its statistics")
    x, scale, shift, mean, variance = inputs
    if spatial:
        return ops.batch_norm(x, scale, shift, mean, variance, epsilon)
    return (x - mean) * (ops.RSQRT(variance + epsilon) * scale) + shift


def _rms_norm(x: Node, scale: Node, *, axis: int, epsilon: float) -> Node:
    squares = ops.reduce(x * x, "mean", range(axis % x.rank, x.rank))
    return x * ops.RSQRT(squares + epsilon) * scale


# ONNX has these under our names, with each word in a capital.
_ALIKE = (
    *(ops.ABS, ops.CEIL, ops.FLOOR, ops.ROUND, ops.RELU, ops.SIGMOID, ops.ERF, ops.EXP, ops.LOG),
    *(ops.SQRT, ops.SIN, ops.COS, ops.TAN, ops.ASIN, ops.ACOS, ops.ATAN, ops.SINH, ops.COSH),
    *(
        ops.TANH,
        ops.ASINH,
        ops.ACOSH,
        ops.ATANH,
        ops.ADD,
        ops.EQUAL,
        ops.GREATER,
        ops.LESS,
        ops.WHERE,
    ),
    *(ops.BITWISE_AND, ops.BITWISE_OR, ops.BITWISE_XOR, ops.BITWISE_NOT),
)
_SHIFTS = {"left": ops.BITWISE_LEFT_SHIFT, "right": ops.BITWISE_RIGHT_SHIFT}
TRANSLATORS: dict[str, Translator] = {
    **{op.name.title().replace("_", ""): op for op in _ALIKE},
    **onnx_indexing.TRANSLATORS,
    **windows.TRANSLATORS,
    **recurrent.TRANSLATORS,
    **detection.TRANSLATORS,
    **signals.TRANSLATORS,
    "BitShift": lambda x, by, direction: _SHIFTS[direction.lower()](x, by),
    "Mod": lambda x, other, fmod: ops.divide(ops.FMOD if fmod else ops.REMAINDER, x, other),
    "Sign": lambda x: ops.WHERE(ops.is_nan(x), x, ops.SIGN(x)),
    "IsNaN": ops.is_nan,
    "IsInf": _is_infinite,
    "Sub": ops.SUBTRACT,
    "Div": _divide,
    "Neg": ops.NEGATIVE,
    "Not": ops.LOGICAL_NOT,
    "And": ops.LOGICAL_AND,
    "Or": ops.LOGICAL_OR,
    "LessOrEqual": ops.LESS_EQUAL,
    "GreaterOrEqual": ops.GREATER_EQUAL,
    "Xor": ops.exclusive_or,
    "Mul": ops.MULTIPLY,
    "Pow": _power,
    "Reciprocal": lambda x: ops.DIVIDE(1, x),
    "Max": _folded(ops.MAXIMUM),
    "Min": _folded(ops.MINIMUM),
    "Sum": _folded(ops.ADD),
    "Mean": lambda *inputs: _folded(ops.ADD)(*inputs) / len(inputs),
    "Clip": ops.clip,
    "Gelu": ops.gelu,
    "Elu": ops.elu,
    "Selu": lambda x, alpha, gamma: ops.elu(x, alpha, gamma),
    "LeakyRelu": lambda x, alpha: ops.leaky(x, alpha),
    "PRelu": ops.leaky,
    "ThresholdedRelu": lambda x, alpha: ops.WHERE(ops.GREATER(x, alpha), x, 0.0),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "Softplus": _softplus,
    "Mish": lambda x: x * ops.TANH(_softplus(x)),
    "Softsign": lambda x: x / (ops.ABS(x) + 1),
    "Shrink": _shrink,
    "Cast": lambda x, to: ops.cast(x, _dtype(to)),
    "BitCast": _bit_cast,
    "CastLike": lambda x, like: ops.cast(x, like.dtype),
    "Identity": lambda x: x,
    "Dropout": _dropout,
    "Shape": _shape,
    "Size": lambda x: Node.of(x.elements),
    "ConstantOfShape": _filled,
    "EyeLike": _identity_matrix,
    "Reshape": _reshape,
    "Flatten": lambda x, axis: ops.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])]),
    "Squeeze": _squeeze,
    "Unsqueeze": lambda x, axes: ops.unsqueeze(x, listed(axes)),
    "Expand": lambda x, shape: ops.broadcast(x, broadcast_shape(x.shape, shape.entries)),
    "Tile": lambda x, repeats: ops.tile(x, repeats.entries),
    "Transpose": lambda x, perm=(): ops.permute(x, perm or range(x.rank)[::-1]),
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda *parts, axis: ops.concat(parts, axis),
    "Pad": _pad,
    "Trilu": lambda x, k=None, *, upper: ops.triangle(x, ops.reshape(k, []) if k else 0, upper),
    "Resize": resize.resize,
    "GridSample": resize.grid_sample,
    "MatMul": ops.matmul,
    "Gemm": _gemm,
    "Einsum": einsum,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": quantized.dynamically,
    "MatMulInteger": quantized.matmul,
    "QLinearMatMul": _linear_matmul,
    "ArgMax": partial(_position_of, "max"),
    "ArgMin": partial(_position_of, "min"),
    "Hardmax": lambda x, axis: ops.as_float(
        ops.EQUAL(ops.position_of(x, "max", axis), ops.counter(x, axis))
    ),
    "CumSum": partial(_scan, "sum"),
    "CumProd": partial(_scan, "prod"),
    "LpNormalization": _unit_length,
    "ReduceProd": _reduction(lambda x, axes: ops.reduce(x, "prod", axes)),
    "ReduceSum": _reduction(lambda x, axes: ops.reduce(x, "sum", axes)),
    "ReduceMean": _reduction(_mean),
    "ReduceMax": _reduction(lambda x, axes: ops.reduce(x, "max", axes)),
    "ReduceMin": _reduction(lambda x, axes: ops.reduce(x, "min", axes)),
    "ReduceL1": _reduction(lambda x, axes: ops.norm(x, 1, axes)),
    "ReduceL2": _reduction(lambda x, axes: ops.norm(x, 2, axes)),
    "ReduceSumSquare": _reduction(lambda x, axes: ops.reduce(x * x, "sum", axes)),
    "ReduceLogSum": _reduction(lambda x, axes: ops.LOG(ops.reduce(x, "sum", axes))),
    "ReduceLogSumExp": _reduction(ops.log_sum_exp),
    "Softmax": lambda x, axis: ops.softmax(x, axis),
    "LogSoftmax": lambda x, axis: ops.log_softmax(x, axis),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": lambda x, scale, shift, epsilon: ops.group_norm(
        x, x.shape[1], scale, shift, epsilon
    ),
    "GroupNormalization": lambda x, scale, shift, epsilon, num_groups: ops.group_norm(
        x, num_groups, scale, shift, epsilon
    ),
    "RMSNormalization": _rms_norm,
    "MeanVarianceNormalization": lambda x, axes: (
        ops.centred(x, axes) / (ops.SQRT(ops.variance(x, axes)) + 1e-9)
    ),
}
