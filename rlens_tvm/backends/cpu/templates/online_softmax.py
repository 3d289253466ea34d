"""The running softmax that both attention families keep.

Each query has the largest score so far and the sum of its weights. When a block of keys raises the
largest, the sum and the results so far are scaled down to match.
"""

import math
from collections.abc import Mapping

import numpy as np

from rlens_tvm.backends.cpu.code import Code, Vector
from rlens_tvm.backends.cpu.templates.epilogue import decay
from rlens_tvm.ops.attention import Attention

# The largest score starts here. From minus infinity, a block that is all masked would give NaN.
LOWEST = float(np.finfo(np.float32).min)
EXPONENTIAL_CYCLES = 5.0  # a vector, with its maximum and its sum
_LOG2_E = math.log2(math.e)


def query_scale(w: Attention) -> float:
    """Scores are kept as powers of 2, unless a mask is added: scaled up, it could overflow."""
    return (1 if w.masks else _LOG2_E) / math.sqrt(w.D)


def weight(code: Code, w: Attention, score: Vector, largest: Vector) -> Vector:
    below = score - largest
    return decay(code, below * code.constant(_LOG2_E) if w.masks else below)


def fade(code: Code, w: Attention, before: Vector, largest: Vector) -> Vector:
    """Exactly 1 while the largest score stands, or early keys would drift over many blocks."""
    return code.let(
        code.select(before < largest, weight(code, w, before, largest), code.constant(1))
    )


def masked(code: Code, score: Vector, masks: Mapping[str, Vector]) -> Vector:
    """A fill replaces the score, so that not even a NaN in the key gets past it."""
    if (fill := masks.get("fill")) is not None:
        score = code.select(fill < code.constant(0), fill, score)
    return code.let(score + masks["mask"] if "mask" in masks else score)


def normaliser(code: Code, w: Attention, total: Vector) -> Vector:
    """The largest score weighs 1, so only a query that sees no key has less."""
    total, blind = code.let(total), code.constant(math.nan if w.strict else 0)
    return code.let(code.select(total < code.constant(0.5), blind, code.constant(1) / total))
