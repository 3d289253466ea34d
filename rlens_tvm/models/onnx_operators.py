"""ONNX's operators in ours. A translator takes the inputs in order, and attributes by name."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from onnx import TensorProto

from rlens_tvm.models import operators as ops
from rlens_tvm.models.graph import Node, Unsupported, Window, apply, as_float
from rlens_tvm.models.operators import Shape
from rlens_tvm.models.translating import Translator


def _plain(op: str) -> Translator:
    return lambda *inputs: apply(op, *inputs)


def _folded(op: str) -> Callable[..., Node]:
    return lambda *inputs: reduce(partial(apply, op), inputs)


def _ints(given: Node | Shape | None) -> list[int]:
    """An input in one opset may be an attribute in another."""
    return given.value.flatten().tolist() if isinstance(given, Node) else list(given or ())


def _cast(x: Node, to: int) -> Node:
    if to not in (TensorProto.FLOAT, TensorProto.BOOL):
        kind = TensorProto.DataType.Name(to).lower()
        raise Unsupported(f"it makes {kind}, and models are compiled in float32")
    return as_float(x) if to == TensorProto.FLOAT else ops.truth(x)


def _hard_sigmoid(x: Node, alpha: float, beta: float) -> Node:
    return ops.clip(x * alpha + beta, 0, 1)


def _softplus(x: Node) -> Node:
    return apply("relu", x) + apply("log1p", apply("exp", -apply("abs", x)))


def _shrink(x: Node, bias: float, lambd: float) -> Node:
    above = apply("where", apply("greater", x, lambd), x - bias, 0.0)
    return apply("where", apply("less", x, -lambd), x + bias, above)


def _dropout(x: Node, ratio: Any = None, training: Node | None = None, *, seed: int = 0) -> Node:
    if ops.number(training or 0) and ops.number(ratio or 0.5):
        raise Unsupported("it draws random numbers")
    return x


def _slice(x: Node, starts: Node, ends: Node, axes: Any = None, steps: Any = None) -> Node:
    count = len(_ints(starts))
    lists = _ints(axes) or range(count), _ints(starts), _ints(ends), _ints(steps) or [1] * count
    for bounds in zip(*lists, strict=True):
        x = ops.along(x, *bounds)
    return x


def _split(
    x: Node, split: Any = None, *, axis: int, result_shape: Shape, num_outputs: int = 0
) -> Any:
    """With no sizes, every part but the last is as long as the first."""
    whole, size = x.shape[axis], result_shape[axis]
    return ops.split(x, _ints(split) or [min(size, whole - n) for n in range(0, whole, size)], axis)


def _pad(x: Node, pads: Node, value: Node | None = None, axes: Any = None, *, mode: str) -> Node:
    if mode != "constant":
        raise Unsupported("only padding that adds a constant is supported")
    before, after, listed = [0] * x.rank, [0] * x.rank, _ints(axes) or range(x.rank)
    for n, axis in enumerate(listed):
        before[axis], after[axis] = _ints(pads)[n :: len(listed)]
    return ops.pad(x, before, after, ops.number(value or 0))


def _depth_to_space(x: Node, blocksize: int, mode: str, result_shape: Shape) -> Node:
    (n, _, h, w), b = x.shape, blocksize
    sizes, order = {"DCR": ((b, b, -1), (3, 4, 1, 5, 2)), "CRD": ((-1, b, b), (1, 4, 2, 5, 3))}[
        mode
    ]
    return ops.reshape(ops.permute(ops.reshape(x, (n, *sizes, h, w)), (0, *order)), result_shape)


def _space_to_depth(x: Node, blocksize: int, result_shape: Shape, mode: str = "DCR") -> Node:
    (n, c, h, w), b = x.shape, blocksize
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    return ops.reshape(
        ops.permute(ops.reshape(x, (n, c, h // b, b, w // b, b)), order), result_shape
    )


def _gemm(
    a: Node, b: Node, c: Node | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Node:
    sides = (ops.permute(m, (1, 0)) if turned else m for m, turned in ((a, transA), (b, transB)))
    product = ops.scaled(apply("matmul", *sides), alpha)
    return product + ops.scaled(c, beta) if c and beta else product


def _window(
    x: Node, taps: Shape, auto_pad: str, pads: Shape, strides: Shape, dilations: Shape
) -> Window:
    axes = x.rank - 2
    strides, gaps = strides or [1] * axes, dilations or [1] * axes
    totals = [
        max(0, (size - 1) // stride * stride + (count - 1) * gap + 1 - size)
        for size, count, stride, gap in zip(x.shape[2:], taps, strides, gaps, strict=True)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    sides = {"NOTSET": pads, "VALID": (), "SAME_UPPER": less + more, "SAME_LOWER": more + less}
    pads = sides[auto_pad] or [0] * 2 * axes
    return ops.window(strides, gaps, pads[:axes], pads[axes:])


def _conv(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Shape = (),  # the weights have it too
    pads: Shape = (),
    strides: Shape = (),
    dilations: Shape = (),
) -> Node:
    frame = _window(x, weights.shape[2:], auto_pad, pads, strides, dilations)
    return ops.convolve(x, weights, bias, frame, group)


def _pool(
    kind: str,
    x: Node,
    *,
    auto_pad: str,
    kernel_shape: Shape,
    result_shape: Shape,
    ceil_mode: int = 0,  # it shows in the result's shape
    storage_order: int = 0,  # of the indices, which are refused
    count_include_pad: int = 0,
    p: int = 0,
    pads: Shape = (),
    strides: Shape = (),
    dilations: Shape = (),
) -> Node:
    frame = _window(x, kernel_shape, auto_pad, pads, strides, dilations)
    if not p:
        return ops.pool(x, kind, kernel_shape, frame, result_shape, bool(count_include_pad))
    sums = ops.pool(ops.power(apply("abs", x), p), kind, kernel_shape, frame, result_shape)
    return ops.power(sums, 1 / p)


def _lrn(x: Node, alpha: float, beta: float, bias: float, size: int) -> Node:
    rows = ops.reshape(x * x, (x.shape[0], 1, x.shape[1], -1))
    frame = ops.window((1, 1), (1, 1), ((size - 1) // 2, 0), (size // 2, 0))
    sums = ops.reshape(ops.pool(rows, "sum", (size, 1), frame, rows.shape), x.shape)
    return x / ops.power(sums * (alpha / size) + bias, beta)


def _reduction(over: Callable[[Node, Sequence[int]], Node]) -> Translator:
    def translator(
        x: Node,
        axes: Any = None,
        *,
        keepdims: int,  # it shows in the result's shape
        result_shape: Shape,
        noop_with_empty_axes: int = 0,
    ) -> Node:
        if noop_with_empty_axes and not _ints(axes):
            x, axes = ops.reshape(x, (*x.shape, 1)), [-1]
        return ops.reshape(over(x, _ints(axes)), result_shape)

    return translator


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
            *("Log", "MatMul", "Relu", "Sigmoid", "Sin", "Sqrt", "Tanh", "Where"),
        )
    },
    "Sub": _plain("subtract"),
    "Div": _plain("divide"),
    "Neg": _plain("negative"),
    "Not": _plain("logical_not"),
    "And": _plain("logical_and"),
    "Or": _plain("logical_or"),
    "LessOrEqual": _plain("less_equal"),
    "GreaterOrEqual": _plain("greater_equal"),
    "Xor": ops.exclusive_or,
    "Mul": _plain("multiply"),
    "Pow": ops.power,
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
    "Cast": _cast,
    "CastLike": lambda x, like: ops.truth(x) if like.value.dtype == torch.bool else as_float(x),
    "Identity": lambda x: x,
    "Dropout": _dropout,
    # All that these take shows in the result's shape.
    "Reshape": lambda x, shape, *, result_shape, allowzero=0: ops.reshape(x, result_shape),
    "Flatten": lambda x, axis, result_shape: ops.reshape(x, result_shape),
    "Squeeze": lambda x, axes=None, *, result_shape: ops.reshape(x, result_shape),
    "Unsqueeze": lambda x, axes, result_shape: ops.reshape(x, result_shape),
    "Expand": lambda x, shape, result_shape: ops.broadcast(x, result_shape),
    "Transpose": lambda x, perm=(): ops.permute(x, perm or range(x.rank)[::-1]),
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda *parts, axis: ops.concat(parts, axis),
    "Gather": lambda x, index, axis, result_shape: ops.pick(x, axis, index, result_shape),
    "Pad": _pad,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Gemm": _gemm,
    "Conv": _conv,
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "avg"),
    "LpPool": partial(_pool, "sum"),
    "LRN": _lrn,
    "GlobalMaxPool": lambda x: ops.reduce(x, "max", range(2, x.rank)),
    "GlobalAveragePool": lambda x: ops.reduce(x, "mean", range(2, x.rank)),
    "GlobalLpPool": lambda x, p: ops.norm(x, p, range(2, x.rank)),
    "ReduceSum": _reduction(lambda x, axes: ops.reduce(x, "sum", axes)),
    "ReduceMean": _reduction(lambda x, axes: ops.reduce(x, "mean", axes)),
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
    "LayerNormalization": lambda x, scale, shift=None, *, axis, epsilon: ops.layer_norm(
        x, axis, scale, shift, epsilon
    ),
    "InstanceNormalization": lambda x, scale, shift, epsilon: ops.group_norm(
        x, x.shape[1], scale, shift, epsilon
    ),
    "GroupNormalization": lambda x, scale, shift, epsilon, num_groups: ops.group_norm(
        x, num_groups, scale, shift, epsilon
    ),
    "RMSNormalization": _rms_norm,
    "MeanVarianceNormalization": lambda x, axes: (
        (x - ops.reduce(x, "mean", axes)) / (apply("sqrt", ops.variance(x, axes)) + 1e-9)
    ),
    "com.microsoft.Gelu": _plain("gelu"),
    "com.microsoft.BiasGelu": lambda x, bias: ops.gelu(x + bias),
    "com.microsoft.FastGelu": lambda x, bias=None: ops.gelu(ops.affine(x, None, bias), "tanh"),
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
}
