"""Bias, scale, residual and activation, applied to a tile on its way out of the registers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlens_tvm.backends.cpu.code import Arguments, Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.templates.moves import Block
from rlens_tvm.ir.dtypes import FLOAT32, INT32, DType
from rlens_tvm.ops.weighted_sum import CLIPPED

# Minimax fits, highest power first: log2 of the normal distribution's tail on [0, 6], weighted so
# that GELU errs by under 2e-7, and 2**x on [-0.5, 0.5].
_LOG2_TAIL = (
    *(2.76723866e-05, -0.000720562193, 0.00791653416, -0.0531513537),
    *(-0.458969695, -1.15113673, -0.999999351),
)
_EXP2 = (0.00132670091, 0.00967549814, 0.0555074285, 0.24022121, 0.693146949, 1.00000007)
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low mantissa bits


class Quantization(NamedTuple):
    """An int8 workload's own inputs. Those that run along channels start at a tile's first."""

    scale: Pointer | None = None
    zero_a: Pointer | None = None
    zero_b: Pointer | None = None
    zero_out: Pointer | None = None

    @classmethod
    def at(cls, arguments: Arguments, channel: Index) -> "Quantization":
        return cls(*map(arguments.named.get, cls._fields)).moved(channel)

    def moved(self, channels: Index) -> "Quantization":
        scale, zero_b = self.scale, self.zero_b
        return self._replace(scale=scale and scale + channels, zero_b=zero_b and zero_b + channels)


def clipped(code: Code, weights: Vector) -> Vector:
    low, high = (code.constant(end, code.dtype_of(weights)) for end in (-CLIPPED, CLIPPED))
    return code.minimum(code.maximum(weights, low), high)


def residual_for(arguments: Arguments, out: Block) -> Block | None:
    """What is added to that block of the output."""
    if arguments.residual is None:
        return None
    return out._replace(start=arguments.residual + out.start.offset)


def store_tile(
    code: Code,
    tile: Sequence[Sequence[Vector]],
    out: Block,
    width: int,
    bias: Block | None = None,
    act: str = "none",
    residual: Block | None = None,
    quantization: Quantization | None = None,
) -> None:
    """Stores `width` columns of each row. A bias is per row if its column stride is 0."""
    lanes = code.lanes
    columns = range(0, width, lanes)
    scale, _, _, zero_out = quantization or Quantization()

    def add_bias(value: Vector, row: Index, column: int) -> Vector:
        if bias is None or bias.start.dtype.wide != code.dtype_of(value):
            return value
        at = bias.at(row, column)
        return value + (code.load(at, width - column) if bias.column else code.broadcast(at))

    def finish(row: Index, values: Sequence[Vector]) -> None:
        for column, value in zip(columns, values, strict=True):
            value = add_bias(value, row, column)
            if scale is not None:  # an integer bias comes before it, and a float one after
                value = code.as_float(value) * code.load(scale + column, width - column)
                value = add_bias(value, row, column)
            if residual is not None:
                value += code.load(residual.at(row, column), width - column)
            value = activate(code, value, act)
            if scale is not None and not out.start.dtype.is_float:
                value = _requantize(code, value, out.start.dtype, zero_out)
            code.store(out.at(row, column), value, width - column)

    if act not in ("gelu", "silu") or len(tile) == 1:
        for row, values in enumerate(tile):
            finish(row, values)
        return
    # They need many registers and instructions, so they run in a loop over a copy of the tile.
    pitch = len(columns) * lanes
    held = Block(code.stack(len(tile) * pitch, code.dtype_of(tile[0][0])), pitch)
    store_tile(code, tile, held, held.row)
    with code.loop(len(tile)) as row:
        finish(row, [code.load(held.at(row, column)) for column in columns])


def _requantize(code: Code, value: Vector, dtype: DType, zero: Pointer | None) -> Vector:
    """Rounds a tie to even, adds the zero point and saturates. Only the low byte is right."""
    limits = np.iinfo(dtype.storage)
    offset = code.broadcast(zero) if zero else code.constant(0, INT32)
    low, high = (code.constant(end) - code.as_float(offset) for end in (limits.min, limits.max))
    inside = code.minimum(code.maximum(value, low), high)
    return code.reinterpret(INT32, inside + code.constant(ROUNDER)) + offset


def activate(code: Code, value: Vector, act: str) -> Vector:
    if act == "none":
        return value
    x, zero = code.let(value), code.constant(0, code.dtype_of(value))
    positive = code.select(x < zero, zero, x)  # in this order a NaN stays a NaN
    if act == "relu":
        return positive
    if act == "relu6":
        return code.select(x > code.constant(6), code.constant(6), positive)
    if act == "silu":
        small = decay(code, code.absolute(x) * code.constant(-math.log2(math.e)))
        return x * code.select(x < zero, small, code.constant(1)) / (code.constant(1) + small)
    # gelu(x) = max(x, 0) - |x| * tail(|x|), and beyond 6 the second term is below 1e-8.
    size = code.minimum(code.absolute(x), code.constant(6))
    positive = code.select(x < zero, x * zero, x)  # as in torch, minus infinity gives a NaN
    return positive - size * exp2(code, code.let(_polynomial(code, _LOG2_TAIL, size)))


def exp2(code: Code, power: Vector) -> Vector:
    """2**power, for powers from -125 to 127."""
    shifted = code.let(power + code.constant(ROUNDER))
    fraction = code.let(power - (shifted - code.constant(ROUNDER)))
    scale = code.reinterpret("uint32", shifted) * code.constant(1 << 23, "uint32")
    bits = code.reinterpret("uint32", _polynomial(code, _EXP2, fraction)) + scale
    return code.reinterpret("float32", bits)


def decay(code: Code, power: Vector) -> Vector:
    """2**power, for any power up to 0. Under -126.5 it is 0, and a NaN stays a NaN."""
    power, lowest = code.let(power), code.constant(-FLOAT32.bias)
    power = code.let(code.select(lowest > power, lowest, power))
    rounder = code.constant(ROUNDER + FLOAT32.bias)
    shifted = code.let(power + rounder)
    scale = code.reinterpret("uint32", shifted) << code.constant(FLOAT32.mantissa, "uint32")
    fraction = code.let(power - (shifted - rounder))
    return code.let(_polynomial(code, _EXP2, fraction) * code.reinterpret(FLOAT32, scale))


def _polynomial(code: Code, coefficients: Sequence[float], x: Vector) -> Vector:
    total = code.constant(coefficients[0])
    for coefficient in coefficients[1:]:
        total = code.fma(total, x, code.constant(coefficient))
    return total
