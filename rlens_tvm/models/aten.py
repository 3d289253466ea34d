"""torch's operators in ours. A translator's parameters bear the names in the operator's schema."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from rlens_tvm.models import operators as ops
from rlens_tvm.models.graph import Node, Operand, Unsupported, Window, apply, as_float
from rlens_tvm.models.operators import Shape
from rlens_tvm.models.translating import Translator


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


def _cast(x: Node, dtype: torch.dtype | None, device: torch.device | None, layout: Any) -> Node:
    if (device and device.type != "cpu") or layout not in (None, torch.strided):
        raise Unsupported("models are compiled for dense tensors on the CPU")
    return {None: x, torch.bool: ops.truth(x)}.get(dtype) or as_float(x)


def _index(x: Node, indices: Sequence[Node | None], result_shape: Shape) -> Node:
    for axis, index in enumerate(indices):
        if index and index.value.dtype in (torch.bool, torch.uint8):
            raise Unsupported("it must take one fixed index")
        x = ops.pick(x, axis, index, (*x.shape[:axis], 1, *x.shape[axis + 1 :])) if index else x
    return ops.reshape(x, result_shape)


def _flip(x: Node, dims: Shape) -> Node:
    if x.rank and any(x.shape[axis] > 1 for axis in dims):
        raise Unsupported("there is no kernel for it")
    return x


def _pad(x: Node, pad: Shape, value: float) -> Node:
    sides = [*pad, *[0] * (2 * x.rank - len(pad))]
    fill = bool(value) if x.value.dtype == torch.bool else value
    return ops.pad(x, sides[-2::-2], sides[::-2], fill)


def _window(axes: int, stride: Shape, dilation: Shape, padding: Shape) -> Window:
    """One number stands for every axis."""
    stride, dilation, padding = ([*v] * (axes // len(v)) for v in (stride, dilation, padding))
    return ops.window(stride, dilation, padding, padding)


def _convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,  # only for a transposed one
    groups: int,
) -> Node:
    if transposed:
        raise Unsupported("there is no kernel for a transposed convolution")
    return ops.convolve(x, weight, bias, _window(x.rank - 2, stride, dilation, padding), groups)


def _pool(
    kind: str,
    x: Node,
    kernel_size: Shape,
    stride: Shape,
    padding: Shape,
    ceil_mode: bool,  # it shows in the result's shape
    result_shape: Shape,
    dilation: Shape = (1,),
    count_include_pad: bool = False,
) -> Node:
    frame = _window(2, stride or kernel_size, dilation, padding)
    images, shape = ops.reshape(x, (1, *x.shape)[-4:]), (1, *result_shape)[-4:]
    size = kernel_size[0], kernel_size[-1]
    return ops.reshape(ops.pool(images, kind, size, frame, shape, count_include_pad), result_shape)


def _adaptive_pool(x: Node, output_size: Shape, result_shape: Shape) -> Node:
    size, rest = zip(*map(divmod, x.shape[-2:], output_size), strict=True)
    if any(rest):
        raise Unsupported("its output size must divide its input's")
    return _pool("avg", x, size, size, [0], False, result_shape)


def _reduction(reduce: Callable[..., Node]) -> Translator:
    """`keepdim` shows in the result's shape, and `dtype` in its type, which must be ours."""

    def translator(
        x: Node, result_shape: Shape, dim: Any = None, keepdim: bool = False, dtype: Any = None
    ) -> Node:
        axes = [dim] if isinstance(dim, int) else dim
        return ops.reshape(reduce(as_float(x) if dtype else x, axes=axes), result_shape)

    return translator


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
        normal = (x - ops.reduce(x, "mean", axes)) * apply("rsqrt", ops.variance(x, axes) + eps)
        return ops.affine(normal, *(v and ops.by_channel(v, x) for v in (weight, bias)))
    return ops.batch_norm(x, weight, bias, running_mean, running_var, eps)


# By an operator's full name, or by the name that all its overloads share.
TRANSLATORS: dict[str, Translator] = {
    **{
        name: _unary(name)
        for name in (
            *("abs", "ceil", "cos", "erf", "exp", "expm1", "floor", "log", "log1p", "logical_not"),
            *("relu", "rsqrt", "sigmoid", "sin", "sqrt", "tanh"),
        )
    },
    **{name: _binary(name) for name in ("maximum", "minimum", "logical_and", "logical_or")},
    "neg": _unary("negative"),
    "eq": _binary("equal"),
    "ne": _binary("not_equal"),
    "lt": _binary("less"),
    "le": _binary("less_equal"),
    "gt": _binary("greater"),
    "ge": _binary("greater_equal"),
    "div": _binary("divide"),
    "logical_xor": ops.exclusive_or,
    # Every tensor that is not a constant or a float is a truth value.
    "bitwise_not": _unary("logical_not"),
    "bitwise_and": _binary("logical_and"),
    "bitwise_or": _binary("logical_or"),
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
    "_to_copy": lambda x, dtype, layout, device, pin_memory, non_blocking, memory_format: _cast(
        x, dtype, device, layout
    ),
    "copy": lambda x, src, non_blocking, result_shape: ops.broadcast(
        _cast(src, x.value.dtype, None, None), result_shape
    ),
    "view.default": lambda x, size: ops.reshape(x, size),
    "squeeze.dims": lambda x, dim, result_shape: ops.reshape(x, result_shape),
    "unsqueeze": lambda x, dim, result_shape: ops.reshape(x, result_shape),
    "expand": lambda x, size, implicit, result_shape: ops.broadcast(x, result_shape),
    "permute": ops.permute,
    "slice.Tensor": ops.along,
    "select.int": ops.pick,
    "index_select": ops.pick,
    "index.Tensor": _index,
    "flip": _flip,
    "split_with_sizes": ops.split,
    "cat.default": ops.concat,
    "constant_pad_nd": _pad,
    **dict.fromkeys(("mm", "bmm"), lambda x, mat2: apply("matmul", x, mat2)),
    "addmm": _addmm,
    "convolution": _convolution,
    "max_pool2d_with_indices": partial(_pool, "max"),
    "avg_pool2d": partial(_pool, "avg"),
    "_adaptive_avg_pool2d": _adaptive_pool,
    **{
        name: _reduction(partial(ops.reduce, kind=kind))
        for kind, names in {
            "sum": ("sum",),
            "mean": ("mean",),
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
