"""Bias, residual and activation, applied to a tile on its way out of the registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rlens_tvm.backends.cpu.templates.moves import Block

if TYPE_CHECKING:
    from rlens_tvm.backends.cpu.code import Arguments, Code, Index, Vector

# Minimax fits, highest power first: log2 of the normal distribution's tail on [0, 6], weighted so
# that GELU errs by under 2e-7, and 2**x on [-0.5, 0.5].
_LOG2_TAIL = (
    *(2.76723866e-05, -0.000720562193, 0.00791653416, -0.0531513537),
    *(-0.458969695, -1.15113673, -0.999999351),
)
_EXP2 = (0.00132670091, 0.00967549814, 0.0555074285, 0.24022121, 0.693146949, 1.00000007)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low mantissa bits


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
) -> None:
    """Stores `width` columns of each row. A bias is per row if its column stride is 0."""
    lanes = code.lanes
    columns = range(0, width, lanes)

    def finish(row: Index, values: Sequence[Vector]) -> None:
        for column, value in zip(columns, values, strict=True):
            if bias is not None:
                at = bias.at(row, column)
                value += code.load(at, width - column) if bias.column else code.broadcast(at)
            if residual is not None:
                value += code.load(residual.at(row, column), width - column)
            code.store(out.at(row, column), activate(code, value, act), width - column)

    if act != "gelu" or len(tile) == 1:
        for row, values in enumerate(tile):
            finish(row, values)
        return
    # GELU needs many registers and instructions, so it runs in a loop over a copy of the tile.
    held = Block(code.stack(len(tile) * len(columns) * lanes), len(columns) * lanes)
    store_tile(code, tile, held, held.row)
    with code.loop(len(tile)) as row:
        finish(row, [code.load(held.at(row, column)) for column in columns])


def activate(code: Code, value: Vector, act: str) -> Vector:
    if act == "none":
        return value
    x, zero = code.let(value), code.constant(0)
    positive = code.select(x < zero, zero, x)  # in this order a NaN stays a NaN
    if act == "relu":
        return positive
    if act == "relu6":
        return code.select(x > code.constant(6), code.constant(6), positive)
    # gelu(x) = max(x, 0) - |x| * tail(|x|), and beyond 6 the second term is below 1e-8.
    size = code.minimum(code.absolute(x), code.constant(6))
    return positive - size * exp2(code, code.let(_polynomial(code, _LOG2_TAIL, size)))


def exp2(code: Code, power: Vector) -> Vector:
    """2**power, for powers from -125 to 127."""
    shifted = code.let(power + code.constant(_ROUNDER))
    fraction = code.let(power - (shifted - code.constant(_ROUNDER)))
    scale = code.reinterpret("uint32", shifted) * code.constant(1 << 23, "uint32")
    bits = code.reinterpret("uint32", _polynomial(code, _EXP2, fraction)) + scale
    return code.reinterpret("float32", bits)


def _polynomial(code: Code, coefficients: Sequence[float], x: Vector) -> Vector:
    total = code.constant(coefficients[0])
    for coefficient in coefficients[1:]:
        total = code.fma(total, x, code.constant(coefficient))
    return total
