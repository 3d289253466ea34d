"""Operators that work element by element. A chain of them becomes one loop."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlens_tvm.ir.dtypes import BOOL, FLOAT32, DType
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.codegen.terms import Formula, converted
from rlens_tvm.models.graph import nodes
from rlens_tvm.models.graph.nodes import Elementwise, Node, Operand, Operator, first_shape
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.rounding import FUNCTION_ERROR, exact
from rlens_tvm.models.graph.sizes import Extent, least, most
from rlens_tvm.models.graph.torch_types import TORCH_TYPES, carried, dtype_of


def _comparison(name: str, meaning: Callable[..., Tensor], on_sizes: Any) -> Elementwise:
    def lower(places: Places, node: Node) -> Formula:
        common = carried(dtype_of(torch.result_type(*(x.value for x in node.inputs))))
        return places.formula(node, common, common)

    return Elementwise(name, meaning, lower=lower, on_sizes=on_sizes, compares=True)


def _equal(a: Extent, b: Extent) -> bool:
    return a == b or not (a < b or a > b)


def _division(name: str, divide: Callable[[Tensor, Tensor], Tensor], on_sizes: Any) -> Elementwise:
    """An integer that is divided by zero is a fault of the run; here it must only not stop one."""

    def meaning(x: Tensor, y: Tensor) -> Tensor:
        return divide(x, y if y.is_floating_point() else y.where(y != 0, 1))

    return Elementwise(name, meaning, on_sizes=on_sizes)


def _quotient(a: Extent, b: Extent) -> Extent:
    if a < 0 or b < 1:
        raise Unsupported("it does not round down")
    return a // b


def _rest(a: Extent, b: Extent) -> Extent:
    return a - _quotient(a, b) * b


def _as_gelu(_: Any, value: Tensor, x: Tensor) -> Tensor:
    """Its tail is a difference of large terms."""
    return FUNCTION_ERROR * x.abs()


# A node's own signs stand for these, so they are defined beside it.
ADD, SUBTRACT, MULTIPLY, DIVIDE = nodes.ADD, nodes.SUBTRACT, nodes.MULTIPLY, nodes.DIVIDE
NEGATIVE, LOGICAL_OR = nodes.NEGATIVE, nodes.LOGICAL_OR
SQRT = Elementwise("sqrt", torch.sqrt)
RSQRT = Elementwise("rsqrt", torch.rsqrt)
EXP = Elementwise("exp", torch.exp)
LOG = Elementwise("log", torch.log)
EXPM1 = Elementwise("expm1", torch.expm1)
LOG1P = Elementwise("log1p", torch.log1p)
ERF = Elementwise("erf", torch.erf)
TANH = Elementwise("tanh", torch.tanh)
SIGMOID = Elementwise("sigmoid", torch.sigmoid)
SIN = Elementwise("sin", torch.sin)
COS = Elementwise("cos", torch.cos)
TAN = Elementwise("tan", torch.tan)
ASIN = Elementwise("asin", torch.asin)
ACOS = Elementwise("acos", torch.acos)
ATAN = Elementwise("atan", torch.atan)
ATAN2 = Elementwise("atan2", torch.atan2)
SINH = Elementwise("sinh", torch.sinh)
COSH = Elementwise("cosh", torch.cosh)
ASINH = Elementwise("asinh", torch.asinh)
ACOSH = Elementwise("acosh", torch.acosh)
ATANH = Elementwise("atanh", torch.atanh)
FLOOR = Elementwise("floor", torch.floor)
CEIL = Elementwise("ceil", torch.ceil)
ROUND = Elementwise("round", torch.round)
TRUNC = Elementwise("trunc", torch.trunc)
POWER = Elementwise("power", torch.pow)
SILU = Elementwise("silu", functional.silu)
GELU = Elementwise("gelu", functional.gelu, rounding=_as_gelu)
GELU_TANH = Elementwise("gelu_tanh", partial(GELU.meaning, approximate="tanh"), rounding=_as_gelu)
RELU = Elementwise("relu", torch.relu, rounding=exact)
SIGN = Elementwise("sign", torch.sign, rounding=exact)
CLIP = Elementwise("clip", torch.clip, rounding=exact)
ABS = Elementwise("abs", torch.abs, rounding=exact, on_sizes=lambda a: most(a, -a))
MAXIMUM = Elementwise("maximum", torch.maximum, rounding=exact, on_sizes=most)
MINIMUM = Elementwise("minimum", torch.minimum, rounding=exact, on_sizes=least)
FLOOR_DIVIDE = _division("floor_divide", torch.floor_divide, _quotient)
TRUNC_DIVIDE = _division("trunc_divide", partial(torch.div, rounding_mode="trunc"), _quotient)
REMAINDER = _division("remainder", torch.remainder, _rest)
FMOD = _division("fmod", torch.fmod, _rest)
LESS = _comparison("less", torch.less, operator.lt)
LESS_EQUAL = _comparison("less_equal", torch.less_equal, operator.le)
GREATER = _comparison("greater", torch.greater, operator.gt)
GREATER_EQUAL = _comparison("greater_equal", torch.greater_equal, operator.ge)
EQUAL = _comparison("equal", torch.eq, _equal)
NOT_EQUAL = _comparison("not_equal", torch.not_equal, lambda a, b: not _equal(a, b))
LOGICAL_NOT = Elementwise("logical_not", torch.logical_not)
LOGICAL_AND = Elementwise("logical_and", torch.logical_and)
BITWISE_NOT = Elementwise("bitwise_not", torch.bitwise_not, on_truths=LOGICAL_NOT)
BITWISE_AND = Elementwise("bitwise_and", torch.bitwise_and)
BITWISE_OR = Elementwise("bitwise_or", torch.bitwise_or)
BITWISE_XOR = Elementwise("bitwise_xor", torch.bitwise_xor)
BITWISE_LEFT_SHIFT = Elementwise("bitwise_left_shift", torch.bitwise_left_shift)
BITWISE_RIGHT_SHIFT = Elementwise("bitwise_right_shift", torch.bitwise_right_shift)
WHERE = Elementwise(
    "where",
    torch.where,
    lower=lambda places, node: places.formula(node, BOOL, node.dtype, node.dtype),
    rounding=exact,
    on_sizes=lambda test, a, b: a if test else b,
)
CAST = Elementwise(
    "cast",
    lambda x, dtype: x.to(TORCH_TYPES[dtype]),
    lower=lambda places, node: converted(places[node.inputs[0]], node.dtype),
    rounding=exact,
    on_sizes=lambda a: a,
)
NONZERO = Operator(
    "nonzero",
    lambda x: x,
    first_shape,
    lambda places, node: places.checked(node, "an integer", "is 0, and the model divides by it"),
    exact,
    may_fail=True,
)


def cast(node: Node, dtype: DType) -> Node:
    return node if node.dtype == dtype else CAST(node, dtype=dtype)


def as_float(node: Node) -> Node:
    return cast(node, FLOAT32)


def truth(x: Node) -> Node:
    return cast(x, BOOL)


def scaled(x: Node, factor: Any) -> Node:
    return x if factor == 1 else x * factor


def affine(x: Node, scale: Node | None, shift: Node | None) -> Node:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def power(x: Operand, exponent: Operand) -> Node:
    known = exponent.number if isinstance(exponent, Node) else exponent
    if isinstance(x, Node) and known in (2, 3) and x.dtype.is_float:
        return x * x if known == 2 else x * x * x
    return POWER(x, exponent)


def divide(op: Operator, x: Operand, other: Operand) -> Node:
    """One of the operators that fail where an integer is divided by zero."""
    result = op(x, other)
    if result.dtype.is_float or result.is_known:
        return result
    if (divisor := result.inputs[1]).is_constant and not divisor.value.all():
        raise Unsupported("it divides an integer by zero")
    return op(x, NONZERO(divisor))


def clip(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    if x.dtype.is_float:
        return CLIP(x, -math.inf if min is None else min, math.inf if max is None else max)
    x = x if min is None else MAXIMUM(x, min)
    return x if max is None else MINIMUM(x, max)


def leaky(x: Node, slope: Operand) -> Node:
    return WHERE(LESS(x, 0), x * slope, x)


def elu(x: Node, alpha: float, scale: float = 1, input_scale: float = 1) -> Node:
    below = scaled(EXPM1(scaled(x, input_scale)), alpha)
    return scaled(WHERE(GREATER(x, 0), x, below), scale)


def gelu(x: Node, approximate: str = "none") -> Node:
    return {"none": GELU, "tanh": GELU_TANH}[approximate](x)


def exclusive_or(x: Node, other: Node) -> Node:
    return NOT_EQUAL(truth(x), truth(other))


def is_nan(x: Node) -> Node:
    return NOT_EQUAL(x, x)
