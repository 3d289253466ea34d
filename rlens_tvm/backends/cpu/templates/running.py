"""The running softmax that both attention families keep.

Each query has the largest score so far and the sum of its weights. When a block of keys raises the
largest, the sum and the results so far are scaled down to match.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from rlens_tvm.backends.cpu.templates.epilogue import decay
from rlens_tvm.ops.attention import Attention

if TYPE_CHECKING:
    from rlens_tvm.backends.cpu.code import Code, Vector

# The largest score starts here. From minus infinity, a block that is all masked would give NaN.
LOWEST = float(np.finfo(np.float32).min)
EXPONENTIAL_CYCLES = 5.0  # a vector, with its maximum and its sum
_LOG2_E = math.log2(math.e)


def query_scale(w: Attention) -> float:
    """Scores are kept as powers of 2, unless a mask is added: scaled up, it could overflow."""
    return (1 if w.mask else _LOG2_E) / math.sqrt(w.D)


def weight(code: Code, w: Attention, score: Vector, largest: Vector) -> Vector:
    below = score - largest
    return decay(code, below * code.constant(_LOG2_E) if w.mask else below)


def normaliser(code: Code, total: Vector) -> Vector:
    """The largest score weighs 1, so only a query that sees no key has less. It gives 0."""
    total = code.let(total)
    return code.let(
        code.select(total < code.constant(0.5), code.constant(0), code.constant(1) / total)
    )
