"""Packs the operands of paired.py, and finds the tiles where it would break the rule on accuracy.

A pair adds a's to b's, so each row and column is scaled to a like norm. The scales are powers of
two and never under 1, so they lose nothing. In every other step the first term has its sign flipped
on both sides. Its product stays, and the excess a1 a2 + b1 b2 cancels and does not pile up.

The error then follows |row| |column| in 2-norms, but the rule allows a share of S = sum |a| |b|.
Scale both to a root mean square of 1, and call a weight's shortfall the share by which it is under
_FAINT. By Cauchy and Schwarz, for any data,

    S / terms  >=  _FAINT * (the row's mean |a|  -  the root mean square of the column's shortfalls)

A tile is paired only if that difference is at least _MARGIN for all of its rows and columns. A NaN,
an infinity or a size out of range fails, since every comparison with a NaN is false.
"""

import math
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

from rlens_tvm.backends.blocks import ceil_div, round_up
from rlens_tvm.backends.cpu.code import Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.templates.moves import Block, across, copy, pack_panel, totals
from rlens_tvm.ir.dtypes import FLOAT32, INT32

TERMS = 3  # in a step
_PERIOD = 2 * TERMS  # of the signs
_FAINT, _MARGIN, _DRIFT = 1 / 16, 0.1, 0.01  # test_paired.py sweeps hard data through the threshold
_SCALED = 24  # the exponent of a root mean square once it is scaled
_LEAST_SQUARE, _MOST_SQUARE = 2.0**-80, 2.0 ** (2 * _SCALED)


class Head(NamedTuple):
    """Of a row, at the start of its strip; or of a vector of columns, before their panel."""

    unit: Pointer  # undoes the scale
    offset: Pointer  # takes its pairs' own products away: a column's first, a row's after its unit
    density: Pointer  # the least mean |a| of the strip's rows, or in a first vector, what all need

    @classmethod
    def of_row(cls, strip: Block, rows: int, i: Index) -> "Head":
        return cls(strip.start + (2 + i), strip.start + (2 + rows + i), strip.start + 1)

    @classmethod
    def of_columns(cls, panel: Block, j: Index) -> "Head":
        return cls(*(panel.at(-1 - n, j) for n in range(len(cls._fields))))


def step_of(strip: Block, rows: int, k: Index) -> Block:
    """The rows' terms from `k` on. They follow the count of terms and the heads, step by step."""
    return Block(strip.start + (4 + k) * rows, TERMS)


def is_unsafe(code: Code, strip: Block, panel: Block) -> Any:
    density = code.broadcast(Head.of_row(strip, 1, 0).density)
    return code.any_fails(code.load(Head.of_columns(panel, 0).density) <= density, code.lanes)


def _scale(code: Code, square: Vector, is_zero: Any) -> tuple[Vector, Vector, Vector]:
    """For a mean square: the scale, what undoes it, and the root, which is NaN if out of range."""
    number, one = partial(code.constant, dtype=INT32), code.constant(1)
    fits = code.all(square >= code.constant(_LEAST_SQUARE), square < code.constant(_MOST_SQUARE))
    exponent = (code.reinterpret(INT32, square) >> number(24)) - number(63 + _SCALED)
    scale, unit = (
        code.select(fits, code.reinterpret(FLOAT32, (number(127) + e) << number(23)), one)
        for e in (-exponent, exponent)
    )
    root = code.select(fits, code.sqrt(square), code.constant(math.nan))
    return code.let(scale), code.let(code.select(is_zero, code.constant(0), unit)), code.let(root)


def _drift(code: Code, excess: Vector, square: Vector, terms: int) -> Vector:
    """Some data undoes the flips. Its sums are then far from their results, and round as far."""
    share = code.let(excess / square)
    return share * share * code.constant(_DRIFT / terms)


# Rows, with vectors along them


def pack_rows(
    code: Code, strip: Block, source: Block, rows: int, terms: int, as_differences: bool
) -> None:
    """`as_differences` takes from each paired term the one in the row above."""
    if source.column != 1:
        source, turned = Block(code.scratch(rows * strip.row), strip.row), source
        copy(code, source, turned, rows, terms)
    shape = {"rows": rows, "terms": terms, "as_differences": as_differences}
    code.call_shared(f"pack_rows_{rows}x{terms}", _pack_rows, strip, source, **shape)


def _pack_rows(
    code: Code, strip: Block, source: Block, rows: int, terms: int, as_differences: bool
) -> None:
    sums, scales = Block(code.stack(3 * rows * code.lanes), code.lanes), code.stack(rows)
    with code.loop(rows) as i:
        for n, vector in enumerate(_measure_row(code, source.at(i), terms)):
            code.store(sums.at(n * rows + i), vector)
    _scale_rows(code, strip, sums, scales, rows, terms)
    code.store(strip.start, code.constant(round_up(terms, TERMS)), 1)
    group = code.lanes // 4 * TERMS
    whole = max(0, (terms - code.lanes) // group + 1)
    move = partial(_interleave, code, strip, source, scales, rows, as_differences)
    with code.loop(whole) as turn:
        move(turn * group, code.lanes)
    for k in range(whole * group, terms, group):
        move(k, terms - k)


def _measure_row(code: Code, row: Pointer, terms: int) -> list[Vector]:
    """The sums of its sizes, of its squares and of its excess, each spread over the lanes."""
    zero = code.constant(0)
    chains = [[code.cell(zero) for _ in range(3)] for _ in range(TERMS)]
    for start, count in code.tiles(terms, TERMS * code.lanes):  # after which the signs repeat
        for k, (sizes, squares, excess) in zip(range(0, count, code.lanes), chains, strict=False):
            value, following = (code.load(row + (start + k + n), count - k - n) for n in (0, 1))
            places = ((k + lane) % _PERIOD for lane in range(code.lanes))
            signs = code.lanes_of([{0: 1, TERMS: -1}.get(place, 0) for place in places])
            code.assign(sizes, sizes.value + code.absolute(value))
            code.assign(squares, code.fma(value, value, squares.value))
            code.assign(excess, code.fma(value * signs, following, excess.value))
    return [a.value + b.value + c.value for a, b, c in zip(*chains, strict=True)]


def _scale_rows(
    code: Code, strip: Block, sums: Block, scales: Pointer, rows: int, terms: int
) -> None:
    """Writes their scales and their heads, with a row in each lane."""
    zero, one, mean = (code.constant(value) for value in (0, 1, 1 / terms))
    least, firsts = one, range(0, rows, code.lanes)
    # Cells keep TVM from expanding each use of a value into all that it came from.
    vectors = ([code.load(sums.at(n * rows + i)) for i in range(rows)] for n in range(3))
    joined = [[code.cell(total).value for total in totals(code, each)] for each in vectors]
    for i, size, squares, excess in zip(firsts, *joined, strict=True):
        scale, unit, root = _scale(code, square := code.let(squares * mean), size <= zero)
        head = Head.of_row(strip, rows, i)
        code.store(scales + i, scale, rows - i)
        code.store(head.unit, unit, rows - i)
        code.store(head.offset, -excess * scale, rows - i)
        density = size * mean / root - _drift(code, excess, square, terms)
        density = code.let(code.select(size <= zero, one, density))
        least = code.select(density > zero, code.minimum(density, least), zero)
    code.store(head.density, across(code, code.minimum, code.cell(least).value), 1)


def _interleave(
    code: Code,
    strip: Block,
    source: Block,
    scales: Pointer,
    rows: int,
    as_differences: bool,
    k: Index,
    left: int,
) -> None:
    """Moves some whole steps of each row, from term `k` on. Each gets four lanes of a vector."""
    terms = [lane // 4 * TERMS + min(lane % 4, TERMS - 1) for lane in range(code.lanes)]
    signs = code.lanes_of([-1 if term % _PERIOD == TERMS else 1 for term in terms])
    loaded = (code.shuffle([code.load(source.at(i, k), left)], terms) for i in range(rows))
    values = [code.let(row * (code.broadcast(scales + i) * signs)) for i, row in enumerate(loaded)]
    if as_differences:
        paired = code.lanes_of([-(term % TERMS < 2) for term in terms])
        values[1:] = [code.let(code.fma(above, paired, own)) for above, own in pairwise(values)]
    for lane in range(0, min(code.lanes, ceil_div(left, TERMS) * 4), 4):
        step = step_of(strip, rows, k + terms[lane])
        for i, value in enumerate(values):  # the next store overwrites the fourth lane
            code.store_lanes(step.at(i), value, range(lane, lane + 4))


# Columns, with one in each lane


def pack_columns(code: Code, panel: Block, source: Block, terms: int, width: int) -> None:
    if is_turned := source.column != 1:
        pack_panel(code, panel, source, terms, width)
    name, unread = f"pack_columns_{terms}x{width}", None if is_turned else source
    code.call_shared(name, _pack_columns, panel, unread, terms=terms, width=width)


def _pack_columns(code: Code, panel: Block, source: Block | None, terms: int, width: int) -> None:
    vectors = ceil_div(width, code.lanes)
    held = Block(code.stack(3 * vectors * code.lanes), vectors * code.lanes)
    for j, sums in _measure_columns(code, panel, source, terms, width).items():
        for n, vector in enumerate(sums):
            code.store(held.at(n, j), vector)
    most, beyond = code.cell(code.constant(0)), code.constant(math.inf)
    with code.loop(vectors) as number:
        squares, excess, bits = (code.load(held.at(n, number * code.lanes)) for n in range(3))
        own = panel._replace(start=panel.at(0, number * code.lanes))
        need = _scale_columns(code, own, terms, squares, excess, code.reinterpret(INT32, bits))
        code.assign(most, code.maximum(code.select(need < beyond, need, beyond), most.value))
    code.store(Head.of_columns(panel, 0).density, most.value + code.constant(_MARGIN))


def _measure_columns(
    code: Code, panel: Block, source: Block | None, terms: int, width: int
) -> dict[int, tuple[Vector, Vector, Vector]]:
    """Copies any `source`. For each vector: the sum of squares, the excess, and every bit set."""
    zero, columns = code.constant(0), range(0, width, code.lanes)
    squares, excesses = ({j: [code.cell(zero), code.cell(zero)] for j in columns} for _ in range(2))
    bits, before = {j: code.cell(code.constant(0, INT32)) for j in columns}, dict[int, Vector]()
    for start, count in code.tiles(terms, _PERIOD):
        for turn, j in product(range(count), columns):
            value = code.load((source or panel).at(start + turn, j), width - j)
            if source:
                code.store(panel.at(start + turn, j), value)
            square, excess = squares[j][turn % 2], excesses[j][turn // TERMS]
            code.assign(square, code.fma(value, value, square.value))
            code.assign(bits[j], bits[j].value | code.reinterpret(INT32, value))
            if turn % TERMS == 1:
                code.assign(excess, code.fma(before[j], value, excess.value))
            before[j] = value
    return {
        j: (
            code.let(squares[j][0].value + squares[j][1].value),
            code.let(excesses[j][0].value - excesses[j][1].value),
            code.reinterpret(FLOAT32, bits[j].value),
        )
        for j in columns
    }


def _scale_columns(
    code: Code, panel: Block, terms: int, squares: Vector, excess: Vector, bits: Vector
) -> Vector:
    """Gives the density that each needs of a row, less the margin."""
    zero, mean, head = code.constant(0), code.constant(1 / terms), Head.of_columns(panel, 0)
    is_zero = (bits & code.constant(2**31 - 1, INT32)) <= code.constant(0, INT32)
    scale, unit, root = _scale(code, square := code.let(squares * mean), is_zero)
    faint, flipped = code.let(root * code.constant(_FAINT)), code.let(-scale)
    lacks = [code.cell(zero) for _ in range(TERMS)]
    for start, count in code.tiles(terms, _PERIOD):
        for turn in range(count):
            value, total = code.load(at := panel.at(start + turn)), lacks[turn % TERMS]
            code.store(at, value * (flipped if turn == TERMS else scale))
            lack = code.let(code.maximum(faint - code.absolute(value), zero))
            code.assign(total, code.fma(lack, lack, total.value))
    for k in range(terms, round_up(terms, TERMS)):
        code.store(panel.at(k), zero)
    shortfall = code.sqrt(sum((cell.value for cell in lacks), zero) * mean) / faint
    code.store(head.unit, unit)
    code.store(head.offset, -excess * scale * scale)
    return code.let(code.select(is_zero, zero, shortfall + _drift(code, excess, square, terms)))


def unpack(code: Code, to: Block, panel: Block, terms: Index, width: int) -> None:
    """Takes the scales and the signs out again, which is exact."""
    units = {j: code.load(Head.of_columns(panel, j).unit) for j in range(0, width, code.lanes)}
    with code.loop(terms) as k:
        is_flipped = code.divide(k + TERMS, _PERIOD)[1] < 1
        sign = code.let(code.select(is_flipped, code.constant(-1), code.constant(1)))
        for j, unit in units.items():
            code.store(to.at(k, j), code.load(panel.at(k, j)) * unit * sign)
