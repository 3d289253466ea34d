"""How far the rule on accuracy lets an operator's result be off. leeway.py follows it further."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rlens_tvm.ops.workload import ACCURACY

FUNCTION_ERROR = 1e-5  # of an element-wise function, as a share of its value
# From the operator's meaning, its result, its operands and its settings, each element's error.
Rounding = Callable[..., Tensor | None]


def exact(*_: Any, **__: Any) -> None:
    return None


def as_sum(meaning: Callable[..., Tensor], _: Tensor, *operands: Tensor, **attrs: Any) -> Tensor:
    """A share of what the terms would come to if none cancelled another."""
    return ACCURACY * meaning(*(x.abs() for x in operands), **attrs)


def as_function(_: Any, value: Tensor, *operands: Tensor) -> Tensor:
    """A small whole number is taken to be exact: it may be a mask, or a position."""
    is_exact = (value == value.round()) & (value.abs() < 1024)
    return FUNCTION_ERROR * value.abs().masked_fill(is_exact, 0)
