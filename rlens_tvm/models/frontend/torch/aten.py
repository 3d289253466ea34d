"""torch's operators in ours. A translator's parameters bear the names in the operator's schema.

It may also ask for the `result_shape` and the `result_type` that torch has worked out, in which
such arguments as `keepdim` and `dtype` show.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from rlens_tvm.ir.dtypes import DType
from rlens_tvm.models import operators as ops
from rlens_tvm.models.frontend.translation import Translator
from rlens_tvm.models.graph.nodes import Node, Operand, Operator
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import Shape, product
from rlens_tvm.models.operators import indexing, windows

Ints = Sequence[int]
_JOINS = {"sum": ops.ADD, "prod": ops.MULTIPLY, "amax": ops.MAXIMUM, "amin": ops.MINIMUM}


def _binary(op: Operator) -> Translator:
    return lambda x, other: op(x, other)


def _add(op: Operator, x: Operand, other: Operand, alpha: float) -> Node:
    return op(x, other if alpha == 1 else ops.MULTIPLY(other, alpha))


def _power(x: Node, exponent: float) -> Node:
    """torch takes a root for these, which differs from a power at minus infinity."""
    root = {0.5: ops.SQRT, -0.5: ops.RSQRT}.get(exponent)
    return root(x) if root else ops.power(x, exponent)


def _addmm(x: Node, mat1: Node, mat2: Node, beta: float, alpha: float) -> Node:
    """torch does not read what it would multiply by zero."""
    if not alpha:
        raise Unsupported("alpha=0 is not supported")
    product = ops.scaled(ops.MATMUL(mat1, mat2), alpha)
    return product + ops.scaled(x, beta) if beta else product


def _divide(x: Node, other: Operand, rounding_mode: str | None = None) -> Node:
    op = {None: ops.DIVIDE, "floor": ops.FLOOR_DIVIDE, "trunc": ops.TRUNC_DIVIDE}[rounding_mode]
    return ops.divide(op, x, other)


def _full(_: Any, dtype: Any, result_shape: Shape, result_type: DType, fill_value: Any = 0) -> Node:
    return ops.full(result_shape, fill_value, result_type)


def _arange(first: Any, dtype: Any, result_type: DType, end: Any = None, step: Any = 1) -> Node:
    start, end = (0, first) if end is None else (first, end)
    return ops.arange(start, end, step, result_type)


def _index_select(x: Node, dim: int, index: Node, result_shape: Shape) -> Node:
    rows = x if x.rank else ops.reshape(x, [1])
    return ops.reshape(indexing.select(rows, dim, ops.reshape(index, [-1]), False), result_shape)


def _scatter(x: Node, dim: int, index: Node, src: Any = None, value: Any = None) -> Node:
    return indexing.scatter(x, dim, index, src or value, None, False)


def _pad(x: Node, pad: Shape, value: Any = 0, *, mode: str | None = None) -> Node:
    sides = [*pad, *[0] * (2 * x.rank - len(pad))]
    if mode:
        return indexing.pad(x, sides[-2::-2], sides[::-2], mode)
    return ops.pad(x, sides[-2::-2], sides[::-2], value)


def _each(axes: int, values: Ints) -> list[int]:
    """One number stands for every axis."""
    return [*values] * (axes // len(values))


def _window(axes: int, stride: Ints, dilation: Ints, padding: Ints) -> windows.Window:
    return windows.window(*(_each(axes, v) for v in (stride, dilation, padding, padding)))


def _convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,  # it shows in the result's shape
    groups: int,
    result_shape: Shape,
) -> Node:
    frame = _window(x.rank - 2, stride, dilation, padding)
    if transposed:
        return windows.convolve_transposed(x, weight, bias, frame, groups, result_shape[2:])
    return windows.convolve(x, weight, bias, frame, groups)


def _pool(
    kind: str,
    axes: int,
    x: Node,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,  # it shows in the result's shape
    result_shape: Shape,
    results: Ints,
    dilation: Ints = (1,),
    count_include_pad: bool = False,
) -> list[Node]:
    frame, size = _window(axes, stride or kernel_size, dilation, padding), _each(axes, kernel_size)
    images, out = ops.reshape(x, (1, *x.shape)[-2 - axes :]), result_shape[-axes:]
    found = [windows.pool(images, kind, size, frame, out, count_include_pad)]
    if 1 in results:
        numbers = ops.reshape(ops.COUNT(size=product(x.shape[-axes:])), x.shape[-axes:])
        found.append(windows.positions_of_maxima(images, size, frame, out, numbers, True))
    return [ops.reshape(each, result_shape) for each in found]


def _adaptive_pool(x: Node, output_size: Ints, result_shape: Shape) -> Node:
    lengths = ops.fixed(x.shape[-len(output_size) :], "the sizes that it pools")
    size, rest = zip(*map(divmod, lengths, output_size), strict=True)
    if not any(rest):
        return _pool("avg", len(size), x, size, size, [0], False, result_shape, [0])[0]
    for axis, (length, out) in enumerate(zip(lengths, output_size, strict=True), -len(size)):
        for_each = [
            ops.along(x, axis, n * length // out, -(-(n + 1) * length // out)) for n in range(out)
        ]
        x = ops.concat([ops.reduce(part, "mean", [axis]) for part in for_each], axis)
    return x


def _reduction(kind: str) -> Translator:
    def translator(
        x: Node,
        result_shape: Shape,
        result_type: DType,
        results: Ints,
        dim: Any = None,
        keepdim: bool = False,
        dtype: Any = None,
    ) -> list[Node]:
        axes = [dim] if isinstance(dim, int) else dim
        if kind == "any" and dim == []:
            return [ops.cast(ops.truth(x), result_type)]
        own = ops.truth(x) if kind == "any" else x
        own = own if kind in ("max", "min") else ops.cast(own, result_type)
        found = [ops.reduce(own, "max" if kind == "any" else kind, axes)]
        found += [ops.position_of(x, kind, dim)] if 1 in results else []
        return [ops.reshape(each, result_shape) for each in found]

    return translator


def _position_of(kind: str, x: Node, dim: int | None, keepdim: bool, result_shape: Shape) -> Node:
    rows = ops.reshape(x, [-1]) if dim is None else x
    return ops.reshape(ops.position_of(rows, kind, dim or 0), result_shape)


def _scan(kind: str, x: Node, dim: int, dtype: Any, result_type: DType) -> Node:
    return ops.scan(ops.cast(x, result_type), kind, dim)


def _sort(x: Node, dim: int, descending: bool, stable: bool | None = None) -> list[Node]:
    return indexing.top(x, (x.shape or [1])[dim], dim, descending)


def _variance(
    x: Node, dim: Any, correction: float | None, keepdim: bool, result_shape: Any
) -> Node:
    return ops.reshape(ops.variance(x, dim, 1 if correction is None else correction), result_shape)


def _norm(x: Node, ord: float, dim: Any, keepdim: bool, dtype: Any, result_shape: Shape) -> Node:
    return ops.reshape(ops.norm(x, ord, dim), result_shape)


def _batch_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    momentum: float,  # only for statistics that are updated
    eps: float,
    running_mean: Node | None = None,
    running_var: Node | None = None,
    training: bool = False,
) -> Node:
    if training or not (running_mean and running_var):
        axes = [0, *range(2, x.rank)]
        normal = ops.centred(x, axes) * ops.RSQRT(ops.variance(x, axes) + eps)
        return ops.affine(normal, *(v and ops.by_channel(v, x) for v in (weight, bias)))
    return ops.batch_norm(x, weight, bias, running_mean, running_var, eps)


# torch has these under our names.
_UNARY = (
    *(ops.ABS, ops.CEIL, ops.FLOOR, ops.TRUNC, ops.SIGN, ops.RELU, ops.SIGMOID, ops.ERF, ops.EXP),
    *(ops.EXPM1, ops.LOG, ops.LOG1P, ops.SQRT, ops.RSQRT, ops.SIN, ops.COS, ops.TAN, ops.ASIN),
    *(ops.ACOS, ops.ATAN, ops.SINH, ops.COSH, ops.TANH, ops.ASINH, ops.ACOSH, ops.ATANH),
    *(ops.LOGICAL_NOT, ops.BITWISE_NOT),
)
_BINARY = (
    *(ops.MAXIMUM, ops.MINIMUM, ops.ATAN2, ops.LOGICAL_AND, ops.LOGICAL_OR, ops.BITWISE_AND),
    *(ops.BITWISE_OR, ops.BITWISE_XOR),
)
# By an operator's full name, or by the name that all its overloads share.
TRANSLATORS: dict[str, Translator] = {
    **{op.name: op for op in _UNARY},
    **{op.name: _binary(op) for op in _BINARY},
    "remainder": lambda x, other: ops.divide(ops.REMAINDER, x, other),
    "fmod": lambda x, other: ops.divide(ops.FMOD, x, other),
    "round.default": ops.ROUND,
    "isnan": ops.is_nan,
    "isinf": lambda x: ops.EQUAL(ops.ABS(ops.as_float(x)), math.inf),
    "neg": ops.NEGATIVE,
    "eq": _binary(ops.EQUAL),
    "ne": _binary(ops.NOT_EQUAL),
    "lt": _binary(ops.LESS),
    "le": _binary(ops.LESS_EQUAL),
    "gt": _binary(ops.GREATER),
    "ge": _binary(ops.GREATER_EQUAL),
    "div": _divide,
    "logical_xor": ops.exclusive_or,
    "add": partial(_add, ops.ADD),
    "sub": partial(_add, ops.SUBTRACT),
    "mul": _binary(ops.MULTIPLY),
    "reciprocal": lambda x: ops.DIVIDE(1, x),
    "log2": lambda x: ops.LOG(x) / math.log(2),
    "log10": lambda x: ops.LOG(x) / math.log(10),
    "pow": ops.power,
    "pow.Tensor_Scalar": _power,
    "clamp": ops.clip,
    "hardtanh": lambda x, min_val, max_val: ops.clip(x, min_val, max_val),
    "leaky_relu": lambda x, negative_slope: ops.leaky(x, negative_slope),
    "elu": ops.elu,
    "gelu": ops.gelu,
    "where.self": lambda condition, self, other: ops.WHERE(condition, self, other),
    **dict.fromkeys(("alias", "clone"), lambda x: x),
    "_to_copy": lambda x, dtype, result_type: ops.cast(x, result_type),
    "copy": lambda x, src: ops.broadcast(ops.cast(src, x.dtype), x.shape),
    "arange": _arange,
    "scalar_tensor": lambda value, dtype, result_type: ops.full([], value, result_type),
    **dict.fromkeys(("full", "full_like", "empty", "empty_like"), _full),
    "view.default": lambda x, size: ops.reshape(x, size),
    "squeeze.dims": lambda x, dim, result_shape: ops.reshape(x, result_shape),
    "unsqueeze": lambda x, dim, result_shape: ops.reshape(x, result_shape),
    "expand": lambda x, size, implicit, result_shape: ops.broadcast(x, result_shape),
    "permute": ops.permute,
    "slice.Tensor": ops.along,
    "repeat": ops.tile,
    "select.int": indexing.select,
    "index_select": _index_select,
    # The others concern gradients.
    "embedding": lambda x, indices, padding_idx, scale_grad_by_freq, sparse: indexing.select(
        x, 0, indices, False
    ),
    **dict.fromkeys(("index.Tensor", "_unsafe_index.Tensor"), indexing.index),
    "index_put": lambda x, indices, values, accumulate: indexing.put(
        x, indices, values, ops.ADD if accumulate else None
    ),
    "gather": lambda x, dim, index, sparse_grad: indexing.gather(x, dim, index, False),
    **dict.fromkeys(("scatter.src", "scatter.value"), _scatter),
    "scatter_add": lambda x, dim, index, src: indexing.scatter(x, dim, index, src, ops.ADD, False),
    "scatter_reduce.two": lambda x, dim, index, src, reduce: indexing.scatter(
        x, dim, index, src, _JOINS[reduce], False
    ),
    "slice_scatter": indexing.write_slice,
    "topk": lambda x, k, dim, largest, sorted: indexing.top(x, k, dim, largest),
    "sort": _sort,
    "flip": ops.flip,
    **{
        f"{name}_pad{axes}d": partial(lambda mode, x, padding: _pad(x, padding, mode=mode), mode)
        for name, mode in (("reflection", "reflect"), ("replication", "edge"))
        for axes in (1, 2, 3)
    },
    "split_with_sizes": ops.split,
    "cat.default": ops.concat,
    "constant_pad_nd": _pad,
    **dict.fromkeys(("mm", "bmm"), lambda x, mat2: ops.matmul(x, mat2)),
    "addmm": _addmm,
    "convolution": _convolution,
    **{f"max_pool{axes}d_with_indices": partial(_pool, "max", axes) for axes in (2, 3)},
    **{f"avg_pool{axes}d": partial(_pool, "avg", axes) for axes in (2, 3)},
    **{f"_adaptive_avg_pool{axes}d": _adaptive_pool for axes in (2, 3)},
    **{f"arg{kind}": partial(_position_of, kind) for kind in ("max", "min")},
    **{f"cum{kind}": partial(_scan, kind) for kind in ("sum", "prod")},
    **{kind: _reduction(kind) for kind in ("sum", "mean", "prod", "any")},
    **dict.fromkeys(("amax", "max.default", "max.dim"), _reduction("max")),
    **dict.fromkeys(("amin", "min.default", "min.dim"), _reduction("min")),
    "var.correction": _variance,
    "linalg_vector_norm": _norm,
    # half_to_float is for float16.
    "_softmax": lambda x, dim, half_to_float: ops.softmax(x, dim),
    "_log_softmax": lambda x, dim, half_to_float: ops.log_softmax(x, dim),
    "native_layer_norm": lambda x, normalized_shape, weight, bias, eps: ops.layer_norm(
        x, x.rank - len(normalized_shape), weight, bias, eps
    ),
    "native_group_norm": lambda x, weight, bias, N, C, HxW, group, eps: ops.reshape(
        ops.group_norm(ops.reshape(x, (N, C, HxW)), group, weight, bias, eps), x.shape
    ),
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_native_batch_norm_legit.no_stats": _batch_norm,
}
