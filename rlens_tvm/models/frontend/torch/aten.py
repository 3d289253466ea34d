"""torch's operators in ours. A translator's parameters bear the names in the operator's schema.

It may also ask for the `result_shape` and the `result_type` that torch has worked out.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from rlens_tvm.models.frontend.translation import Translator
from rlens_tvm.models.graph import composites as ops
from rlens_tvm.models.graph import indexing, windows
from rlens_tvm.models.graph.meanings import Shape, Window
from rlens_tvm.models.graph.nodes import Node, Operand, apply, as_float, cast
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import product

Ints = Sequence[int]
_JOINS = {"sum": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}


def _unary(op: str) -> Translator:
    return lambda x: apply(op, x)


def _binary(op: str) -> Translator:
    return lambda x, other: apply(op, x, other)


def _add(op: str, x: Operand, other: Operand, alpha: float) -> Node:
    return apply(op, x, other if alpha == 1 else apply("multiply", other, alpha))


def _power(x: Node, exponent: float) -> Node:
    """torch takes a root for these, which differs from a power at minus infinity."""
    root = {0.5: "sqrt", -0.5: "rsqrt"}.get(exponent)
    return apply(root, x) if root else ops.power(x, exponent)


def _addmm(x: Node, mat1: Node, mat2: Node, beta: float, alpha: float) -> Node:
    """torch does not read what it would multiply by zero."""
    if not alpha:
        raise Unsupported("alpha=0 is not supported")
    product = ops.scaled(apply("matmul", mat1, mat2), alpha)
    return product + ops.scaled(x, beta) if beta else product


def _divide(x: Node, other: Operand, rounding_mode: str | None = None) -> Node:
    return ops.divide(f"{rounding_mode}_divide" if rounding_mode else "divide", x, other)


def _require_dense(device: torch.device | None, layout: Any) -> None:
    if (device and device.type != "cpu") or layout not in (None, torch.strided):
        raise Unsupported("models are compiled for dense tensors on the CPU")


def _cast(
    x: Node,
    dtype: torch.dtype | None,
    device: Any,
    layout: Any,
    pin_memory: Any,
    non_blocking: bool,
    memory_format: Any,
) -> Node:
    _require_dense(device, layout)
    return cast(x, dtype or x.dtype)


def _making(make: Callable[..., Node]) -> Translator:
    """For an operator that makes a tensor from sizes. Its `dtype` shows in the result's type."""

    def translator(
        first: Any,
        *,
        result_shape: Shape,
        result_type: torch.dtype,
        dtype: Any,
        device: Any,
        layout: Any,
        pin_memory: Any,
        memory_format: Any = None,
        fill_value: Any = 0,
        end: Any = None,
        step: Any = 1,
    ) -> Node:
        _require_dense(device, layout)
        return make(first, fill_value, end, step, result_shape, result_type)

    return translator


def _arange(first: Any, _: Any, end: Any, step: Any, shape: Shape, dtype: torch.dtype) -> Node:
    return ops.arange(0 if end is None else first, first if end is None else end, step, dtype)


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


def _window(axes: int, stride: Ints, dilation: Ints, padding: Ints) -> Window:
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
        numbers = ops.reshape(apply("count", size=product(x.shape[-axes:])), x.shape[-axes:])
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
    """`keepdim` shows in the result's shape, and `dtype` in its type."""

    def translator(
        x: Node,
        result_shape: Shape,
        result_type: torch.dtype,
        results: Ints,
        dim: Any = None,
        keepdim: bool = False,
        dtype: Any = None,
    ) -> list[Node]:
        axes = [dim] if isinstance(dim, int) else dim
        if kind == "any" and dim == []:
            return [cast(ops.truth(x), result_type)]
        own = ops.truth(x) if kind == "any" else x
        own = own if kind in ("max", "min") else cast(own, result_type)
        found = [ops.reduce(own, "max" if kind == "any" else kind, axes)]
        found += [ops.position_of(x, kind, dim)] if 1 in results else []
        return [ops.reshape(each, result_shape) for each in found]

    return translator


def _position_of(kind: str, x: Node, dim: int | None, keepdim: bool, result_shape: Shape) -> Node:
    rows = ops.reshape(x, [-1]) if dim is None else x
    return ops.reshape(ops.position_of(rows, kind, dim or 0), result_shape)


def _scan(kind: str, x: Node, dim: int, dtype: Any, result_type: torch.dtype) -> Node:
    return ops.scan(cast(x, result_type), kind, dim)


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
        normal = ops.centred(x, axes) * apply("rsqrt", ops.variance(x, axes) + eps)
        return ops.affine(normal, *(v and ops.by_channel(v, x) for v in (weight, bias)))
    return ops.batch_norm(x, weight, bias, running_mean, running_var, eps)


# By an operator's full name, or by the name that all its overloads share.
TRANSLATORS: dict[str, Translator] = {
    **{
        name: _unary(name)
        for name in (
            *("abs", "ceil", "cos", "erf", "exp", "expm1", "floor", "log", "log1p", "logical_not"),
            *("relu", "rsqrt", "sigmoid", "sin", "sqrt", "tanh", "tan", "asin", "acos", "atan"),
            *("sinh", "cosh", "asinh", "acosh", "atanh", "sign", "trunc", "bitwise_not"),
        )
    },
    **{name: _binary(name) for name in ("maximum", "minimum", "logical_and", "logical_or")},
    **{name: _binary(name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "atan2")},
    **{
        name: partial(lambda op, x, other: ops.divide(op, x, other), name)
        for name in ("remainder", "fmod")
    },
    "round.default": _unary("round"),
    "isnan": ops.is_nan,
    "isinf": lambda x: apply("equal", apply("abs", as_float(x)), math.inf),
    "neg": _unary("negative"),
    "eq": _binary("equal"),
    "ne": _binary("not_equal"),
    "lt": _binary("less"),
    "le": _binary("less_equal"),
    "gt": _binary("greater"),
    "ge": _binary("greater_equal"),
    "div": _divide,
    "logical_xor": ops.exclusive_or,
    "add": partial(_add, "add"),
    "sub": partial(_add, "subtract"),
    "mul": _binary("multiply"),
    "reciprocal": lambda x: apply("divide", 1, x),
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "pow": ops.power,
    "pow.Tensor_Scalar": _power,
    "clamp": ops.clip,
    "hardtanh": lambda x, min_val, max_val: ops.clip(x, min_val, max_val),
    "leaky_relu": lambda x, negative_slope: ops.leaky(x, negative_slope),
    "elu": ops.elu,
    "gelu": ops.gelu,
    "where.self": lambda condition, self, other: apply("where", condition, self, other),
    # A graph holds values, and has no say in how they lie in memory.
    "alias": lambda x: x,
    "clone": lambda x, memory_format: x,
    "_to_copy": _cast,
    "copy": lambda x, src, non_blocking: ops.broadcast(cast(src, x.dtype), x.shape),
    "arange": _making(_arange),
    "scalar_tensor": _making(lambda value, *rest: ops.full([], value, rest[-1])),
    **dict.fromkeys(
        ("full", "full_like", "empty", "empty_like"),
        _making(lambda _, fill, end, step, shape, dtype: ops.full(shape, fill, dtype)),
    ),
    "view.default": lambda x, size: ops.reshape(x, size),
    "squeeze.dims": lambda x, dim, result_shape: ops.reshape(x, result_shape),
    "unsqueeze": lambda x, dim, result_shape: ops.reshape(x, result_shape),
    "expand": lambda x, size, implicit, result_shape: ops.broadcast(x, result_shape),
    "permute": ops.permute,
    "slice.Tensor": ops.along,
    "repeat": ops.tile,
    "select.int": lambda x, dim, index: indexing.select(x, dim, index),
    "index_select": _index_select,
    # The others concern gradients.
    "embedding": lambda x, indices, padding_idx, scale_grad_by_freq, sparse: indexing.select(
        x, 0, indices, False
    ),
    **dict.fromkeys(("index.Tensor", "_unsafe_index.Tensor"), indexing.index),
    "index_put": lambda x, indices, values, accumulate: indexing.put(
        x, indices, values, "add" if accumulate else None
    ),
    "gather": lambda x, dim, index, sparse_grad: indexing.gather(x, dim, index, False),
    **dict.fromkeys(("scatter.src", "scatter.value"), _scatter),
    "scatter_add": lambda x, dim, index, src: indexing.scatter(x, dim, index, src, "add", False),
    "scatter_reduce.two": lambda x, dim, index, src, reduce: indexing.scatter(
        x, dim, index, src, _JOINS[reduce], False
    ),
    "slice_scatter": lambda x, src, dim, start, end, step: indexing.write_slice(
        x, src, dim, start, end, step
    ),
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
    **{
        name: _reduction(kind)
        for kind, names in {
            "sum": ("sum",),
            "mean": ("mean",),
            "prod": ("prod",),
            "any": ("any",),
            "max": ("amax", "max.default", "max.dim"),
            "min": ("amin", "min.default", "min.dim"),
        }.items()
        for name in names
    },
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
