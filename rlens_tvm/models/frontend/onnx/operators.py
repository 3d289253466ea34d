"""ONNX's operators in ours. A translator takes the inputs in order, and attributes by name."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from onnx import TensorProto, helper, numpy_helper

from rlens_tvm.models.frontend.onnx import indexing as onnx_indexing
from rlens_tvm.models.frontend.onnx import recurrent, resize, windows
from rlens_tvm.models.frontend.onnx.indexing import listed
from rlens_tvm.models.frontend.translation import Translator
from rlens_tvm.models.graph import composites as ops
from rlens_tvm.models.graph import indexing, quantized
from rlens_tvm.models.graph.meanings import broadcast_shape
from rlens_tvm.models.graph.nodes import Node, apply, as_float, cast, constant, size_tensor
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import least, product


def _plain(op: str) -> Translator:
    return lambda *inputs: apply(op, *inputs)


def _folded(op: str) -> Callable[..., Node]:
    return lambda *inputs: reduce(partial(apply, op), inputs)


def _dtype(number: int) -> torch.dtype:
    name = helper.tensor_dtype_to_np_dtype(number).name
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise Unsupported(f"it makes {name}, which we lack")
    return dtype


def _divide(x: Node, other: Node) -> Node:
    return x / other if x.dtype.is_floating_point else ops.divide("trunc_divide", x, other)


def _power(x: Node, exponent: Node) -> Node:
    """The result has the base's type."""
    is_whole = not (x.dtype.is_floating_point or exponent.dtype.is_floating_point)
    if not is_whole and not x.dtype.is_floating_point:
        raise Unsupported("an integer to a power that is a float needs float64")
    return cast(ops.power(x, exponent), x.dtype)


def _is_infinite(x: Node, detect_negative: int, detect_positive: int) -> Node:
    ends = (math.inf if detect_positive else math.nan), -math.inf if detect_negative else math.nan
    return apply("logical_or", *(apply("equal", x, end) for end in ends))


def _hard_sigmoid(x: Node, alpha: float, beta: float) -> Node:
    return ops.clip(x * alpha + beta, 0, 1)


def _softplus(x: Node) -> Node:
    return apply("relu", x) + apply("log1p", apply("exp", -apply("abs", x)))


def _shrink(x: Node, bias: float, lambd: float) -> Node:
    above = apply("where", apply("greater", x, lambd), x - bias, 0.0)
    return apply("where", apply("less", x, -lambd), x + bias, above)


def _dropout(x: Node, ratio: Any = None, training: Node | None = None, *, seed: int = 0) -> Any:
    if ops.number(training or 0) and ops.number(ratio or 0.5):
        raise Unsupported("it draws random numbers")
    return [x, ops.full(x.shape, True, torch.bool)]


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
    ones = apply("equal", ops.counter(x, 1) - ops.counter(x, 0), k)
    return cast(ones, _dtype(dtype) if dtype else x.dtype)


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
    inside = ops.pad(ops.full(x.shape, True, torch.bool), before, after, False)
    return apply("where", inside, ops.pad(x, before, after, 0), ops.reshape(value, []))


def _spread(setting: Node, x: Node, axis: int, block_size: int) -> Node:
    """A scale or a zero point in a shape that broadcasts with the tensor."""
    if not block_size:
        return (
            ops.reshape(setting, []) if setting.elements == 1 else ops.by_channel(setting, x, axis)
        )
    return indexing.select(
        setting, axis, apply("floor_divide", apply("count", size=x.shape[axis]), block_size)
    )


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
    zero = zero or ops.full(scale.shape, 0, _dtype(output_dtype) if output_dtype else torch.uint8)
    if zero.dtype not in (torch.uint8, torch.int8, torch.int16):
        raise Unsupported("it must make uint8, int8 or int16")
    return apply("quantize", as_float(x), *(_spread(v, x, axis, block_size) for v in (scale, zero)))


def _dequantize(
    x: Node, scale: Node, zero: Any = None, *, axis: int, block_size: int = 0, output_dtype: int = 0
) -> Node:
    _require_float32(output_dtype=output_dtype)
    zero = zero or ops.full(scale.shape, 0, x.dtype)
    return apply("dequantize", x, *(_spread(v, x, axis, block_size) for v in (scale, zero)))


def _linear_matmul(*inputs: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, out_scale, out_zero = inputs
    sums = as_float(quantized.matmul(a, b, a_zero, b_zero))
    a_scale, out_scale, out_zero = (ops.reshape(v, []) for v in (a_scale, out_scale, out_zero))
    return apply("quantize", sums * (a_scale * b_scale), out_scale, out_zero)


def _gemm(
    a: Node, b: Node, c: Node | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Node:
    sides = (ops.permute(m, (1, 0)) if turned else m for m, turned in ((a, transA), (b, transB)))
    product = ops.scaled(apply("matmul", *sides), alpha)
    return product + ops.scaled(c, beta) if c and beta else product


def _reduction(over: Callable[[Node, Sequence[int]], Node]) -> Translator:
    def translator(
        x: Node, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Node:
        if noop_with_empty_axes and not listed(axes):
            return ops.reshape(cast(over(ops.unsqueeze(x, [-1]), [-1]), x.dtype), x.shape)
        total = cast(over(x, listed(axes)), x.dtype)
        return total if keepdims else ops.squeeze(total, ops.ordered(listed(axes), x))

    return translator


def _mean(x: Node, axes: Sequence[int]) -> Node:
    if x.dtype.is_floating_point:
        return ops.reduce(x, "mean", axes)
    count = product(x.shape[axis] for axis in ops.ordered(axes, x))
    return ops.divide("trunc_divide", ops.reduce(x, "sum", axes), count)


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
    return [normal, ops.reduce(x, "mean", axes), apply("rsqrt", ops.variance(x, axes) + epsilon)]


def _unit_length(x: Node, axis: int, p: int) -> Node:
    length = ops.norm(x, p, [axis])
    return apply("where", apply("equal", length, 0.0), 0.0, x / length)


def _batch_norm(*inputs: Node, epsilon: float, momentum: float, training_mode: int = 0) -> Node:
    if training_mode:
        raise Unsupported("it updates its statistics")
    x, scale, shift, mean, variance = inputs
    return ops.batch_norm(x, scale, shift, mean, variance, epsilon)


def _rms_norm(x: Node, scale: Node, *, axis: int, epsilon: float) -> Node:
    squares = ops.reduce(x * x, "mean", range(axis % x.rank, x.rank))
    return x * apply("rsqrt", squares + epsilon) * scale


def _skip_layer_norm(
    x: Node, skip: Node, scale: Node, shift: Any = None, bias: Any = None, *, epsilon: float = 1e-12
) -> Node:
    return ops.layer_norm(ops.affine(x + skip, None, bias), -1, scale, shift, epsilon)


TRANSLATORS: dict[str, Translator] = {
    **{
        name: _plain(name.lower())
        for name in (
            *("Abs", "Add", "Ceil", "Cos", "Equal", "Erf", "Exp", "Floor", "Greater", "Less"),
            *("Log", "Relu", "Sigmoid", "Sin", "Sqrt", "Tanh", "Where", "Round", "Tan"),
            *("Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
        )
    },
    **{f"Bitwise{name}": _plain(f"bitwise_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    **onnx_indexing.TRANSLATORS,
    **windows.TRANSLATORS,
    **recurrent.TRANSLATORS,
    "BitShift": lambda x, by, direction: apply(f"bitwise_{direction.lower()}_shift", x, by),
    "Mod": lambda x, other, fmod: ops.divide("fmod" if fmod else "remainder", x, other),
    "Sign": lambda x: apply("where", ops.is_nan(x), x, apply("sign", x)),
    "IsNaN": ops.is_nan,
    "IsInf": _is_infinite,
    "Sub": _plain("subtract"),
    "Div": _divide,
    "Neg": _plain("negative"),
    "Not": _plain("logical_not"),
    "And": _plain("logical_and"),
    "Or": _plain("logical_or"),
    "LessOrEqual": _plain("less_equal"),
    "GreaterOrEqual": _plain("greater_equal"),
    "Xor": ops.exclusive_or,
    "Mul": _plain("multiply"),
    "Pow": _power,
    "Reciprocal": lambda x: apply("divide", 1, x),
    "Max": _folded("maximum"),
    "Min": _folded("minimum"),
    "Sum": _folded("add"),
    "Mean": lambda *inputs: _folded("add")(*inputs) / len(inputs),
    "Clip": ops.clip,
    "Gelu": ops.gelu,
    "Elu": ops.elu,
    "Selu": lambda x, alpha, gamma: ops.elu(x, alpha, gamma),
    "LeakyRelu": lambda x, alpha: ops.leaky(x, alpha),
    "PRelu": ops.leaky,
    "ThresholdedRelu": lambda x, alpha: apply("where", apply("greater", x, alpha), x, 0.0),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "Softplus": _softplus,
    "Mish": lambda x: x * apply("tanh", _softplus(x)),
    "Softsign": lambda x: x / (apply("abs", x) + 1),
    "Shrink": _shrink,
    "Cast": lambda x, to: cast(x, _dtype(to)),
    "CastLike": lambda x, like: cast(x, like.dtype),
    "Identity": lambda x: x,
    "Dropout": _dropout,
    "Shape": _shape,
    "Size": lambda x: Node.of(x.elements),
    "ConstantOfShape": _filled,
    "EyeLike": _identity_matrix,
    "Range": lambda *inputs: ops.arange(*map(ops.number, inputs), inputs[0].dtype),  # type: ignore[call-arg]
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
    "Einsum": lambda *operands, equation: ops.einsum(equation, operands),
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": quantized.dynamically,
    "MatMulInteger": quantized.matmul,
    "QLinearMatMul": _linear_matmul,
    "ArgMax": partial(_position_of, "max"),
    "ArgMin": partial(_position_of, "min"),
    "Hardmax": lambda x, axis: as_float(
        apply("equal", ops.position_of(x, "max", axis), ops.counter(x, axis))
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
    "ReduceLogSum": _reduction(lambda x, axes: apply("log", ops.reduce(x, "sum", axes))),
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
        ops.centred(x, axes) / (apply("sqrt", ops.variance(x, axes)) + 1e-9)
    ),
    "com.microsoft.Gelu": _plain("gelu"),
    "com.microsoft.BiasGelu": lambda x, bias: ops.gelu(x + bias),
    "com.microsoft.FastGelu": lambda x, bias=None: ops.gelu(ops.affine(x, None, bias), "tanh"),
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
}
