"""Finds the patches where Winograd's algorithm would break the rule on accuracy.

Its rounding error follows all that a patch holds, but an output's allowance follows only the
products of its own window, S = sum |x| |g|. Working S out would cost a whole convolution. So each
patch and each filter is summed up in three numbers, and the test compares those:

    error  is about  EPSILON * |patch| * |filter|, in 2-norms, and is given a margin
    S      is about  the least 1-norm of a window * the filter's mean weight * (1 - risk)

The estimate of S fails where the few values that make up a window meet weights near zero. Call a
weight's shortfall the share by which it is under 1/_FAINT of the mean. By Cauchy and Schwarz,
`risk` = |shortfalls| * |window| / the window's 1-norm bounds how much of a window can lie on such
weights, so for any data S is at least 1/_FAINT of its estimate.

Data meets many weak weights at once where they form a pattern, so patterns count sooner: more
weights under 1/_WEAK than chance gives, and places under 1/_WEAK_IN_ALL in a vector of filters.

A NaN, an infinity or an overflow fails the test, since every comparison with a NaN is false.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from rlens_tvm.backends.blocks import ceil_div, round_up
from rlens_tvm.backends.cpu.code import Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.templates.image import Image
from rlens_tvm.backends.cpu.templates.moves import Block, across, copy, totals
from rlens_tvm.backends.cpu.templates.winograd_forms import Form, Points
from rlens_tvm.ir.dtypes import FLOAT32, INT32
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.workload import ACCURACY

# The least margin, and that for each unit of amplification; test_accuracy.py sweeps through them.
_LEAST_MARGIN, _MARGIN = 4.0, 4.4
_FAINT, _WEAK, _WEAK_IN_ALL = 32.0, 8.0, 4.0
_USUAL_CAUTION = 33  # just over F(4x4, 3x3)'s
_CHANCE = 0.05  # a weight's square shortfall under 1/_WEAK, where a normal one's averages 0.03
_FEW = 1.25  # added to the shortfalls: a window of a value or two may meet any weak weight
_LEAST = 2.0**-126
_LARGEST_ERROR = 1e33  # beyond it, a transformed product may overflow where a plain one would not
_UNDERFLOW = 1e-34  # stands for the squares that were too small for float32
# A channel that the filters hardly read would count as a risk to all of them, so it is left out of
# the 1-norms. These masks give a value's size, and one that is under 2**-63.
_READ, _UNREAD = 0x7FFFFFFF, 0x1FFFFFFF
_TAPS_AT_ONCE = 9
_SAMPLED_FILTERS = 16  # any choice of channels is sound, so a few filters may make it


class Patching(NamedTuple):
    """How one group's output is cut into patches, and those into bands of rows."""

    w: Conv2d
    down: Form
    across: Form
    band: int

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.w.OH, self.down.m), ceil_div(self.w.OW, self.across.m)

    @property
    def point_runs(self) -> tuple[list[Points], list[Points]]:
        return self.down.point_runs(self.w.OH), self.across.point_runs(self.w.OW)

    def runs(self, rows: int, columns: int) -> tuple[int, int]:
        """So many runs of so many evenly spaced patches. If they overlap across, a row is a run."""
        return (rows, columns) if self.across.m == 1 else (1, rows * columns)

    @property
    def width(self) -> int:
        """Of a staged row."""
        return max(self.across.reach(self.grid[1]), self.w.padded[1])

    @property
    def channels(self) -> int:
        return self.w.C // self.w.groups

    @property
    def positions(self) -> int:
        return self.down.points * self.across.points

    @property
    def terms(self) -> int:
        """The products for one patch and one filter."""
        return self.down.products * self.across.products * self.channels

    @property
    def held(self) -> int:
        """About how many values a band keeps in scratch."""
        each = self.terms + self.positions * min(96, self.w.K)
        return (
            self.down.reach(self.band) * self.width * self.channels
            + self.band * self.grid[1] * each
        )

    @property
    def multiple(self) -> int:
        return self.down.multiple * self.across.multiple

    @property
    def amplification(self) -> float:
        return self.down.amplification * self.across.amplification

    @property
    def margin(self) -> float:
        return max(_LEAST_MARGIN, _MARGIN * self.amplification)

    @property
    def caution(self) -> float:
        """How readily the guard turns a patch away: its norm grows with its windows."""
        return self.margin * math.sqrt(self.down.m * self.across.m)


class Filters(NamedTuple):
    """Packed with the weights. Each has a number for each filter."""

    error: Pointer  # for a patch whose norm is 1, over the allowance for products that sum to 1
    mean: Pointer
    shortfall: Pointer

    @classmethod
    def at(cls, start: Pointer, filters: int, first: Index) -> "Filters":
        return cls(*(start + (n * filters + first) for n in range(len(cls._fields))))


class Patches(NamedTuple):
    """Scratch. Each has a row for each row of patches, with the number at a patch's first pixel."""

    norm: Block
    least: Block  # of its windows' 1-norms
    peakedness: Block  # the most that a window's 2-norm is of its 1-norm


def mark_channels(code: Code, p: Patching, weights: Pointer, masks: Pointer) -> None:
    """Writes _READ or _UNREAD for each of a group's channels."""
    w, filters, taps = p.w, p.w.K // p.w.groups, p.w.R * p.w.S
    count, whole = min(filters, _SAMPLED_FILTERS), code.cell(code.constant(0))
    with code.loop(p.channels) as c:
        use = code.cell(code.constant(0))
        with code.loop(count) as k:
            centre = code.broadcast(
                weights + (k * (filters // count * w.reduction) + c * taps + taps // 2)
            )
            code.assign(use, use.value + code.absolute(centre))
        code.store(masks + c, use.value, 1)
        code.assign(whole, whole.value + use.value)
    for c, width in code.tiles(p.channels, code.lanes):
        is_idle = code.load(masks + c, width) * code.constant(_WEAK * p.channels) < whole.value
        mask = code.select(is_idle, *(code.constant(bits, INT32) for bits in (_UNREAD, _READ)))
        code.store(masks + c, code.reinterpret(FLOAT32, mask))


def measure_filters(code: Code, p: Patching, weights: Block, masks: Pointer, to: Filters) -> None:
    """For one vector of filters, whose `weights` have a row for each channel and tap."""
    zero, one, taps = code.constant(0), code.constant(1), p.w.R * p.w.S
    signed, whole, inverses, squares = (code.cell(zero) for _ in range(4))

    def some_taps(c: Index, first: Index, count: int) -> list[Vector]:
        return [code.load(weights.at(c * taps + first + tap)) for tap in range(count)]

    # A lone weight is often near 0 by chance, so such taps are pooled, and judged more strictly.
    together, faint = (1, _FAINT) if p.channels > 1 else (3, _WEAK)
    faint *= min(1, _USUAL_CAUTION / p.caution)  # a larger patch's margin has less to spare
    for first, count in code.tiles(taps, _TAPS_AT_ONCE):
        sizes = [code.cell(zero) for _ in range(count)]
        with code.loop(p.channels) as c:
            code.assign(signed, signed.value + _total(code, values := some_taps(c, first, count)))
            for cell, value in zip(sizes, values, strict=True):
                code.assign(cell, cell.value + code.absolute(value))
        code.assign(whole, _total(code, [cell.value for cell in (whole, *sizes)]))
        for tap in range(0, count, together):
            own = [cell.value for cell in sizes[tap : tap + together]]
            code.assign(inverses, inverses.value + code.constant(len(own) ** 2) / _total(code, own))
    # A harmonic mean, since at an edge of the image a window may have only the weakest taps.
    mean = code.let(code.constant(taps / p.channels) / inverses.value)
    unit = code.let(one / code.maximum(code.constant(_LEAST), mean))
    lacks = [code.cell(zero) for _ in range(3)]
    with code.loop(p.channels) as c:
        for first, count in code.tiles(taps, _TAPS_AT_ONCE):
            scaled = [code.let(code.absolute(x) * unit) for x in some_taps(c, first, count)]
            code.assign(squares, squares.value + _total(code, [size * size for size in scaled]))
            largest = [across(code, code.maximum, size) for size in scaled]
            tests = (scaled, faint, 0), (scaled, _WEAK, _CHANCE), (largest, _WEAK_IN_ALL, 0)
            for cell, (values, fraction, chance) in zip(lacks, tests, strict=True):
                parts = _lacking(code, values, fraction), code.constant(count * chance)
                found, usual = (_masked(code, x, code.broadcast(masks + c)) for x in parts)
                code.assign(cell, cell.value + (found - usual))
    few, many, shared = (cell.value for cell in lacks)
    shortfalls = code.maximum(code.maximum(few, shared), (many - one) * code.constant(2))
    chain = p.down.phases * p.across.phases * p.channels
    margin = p.margin * min(1, chain / 16) ** 0.25 * FLOAT32.epsilon / ACCURACY
    # Where weights share a sign, a sum's roundings may too, and then grow with its length.
    tilt = code.let(signed.value / (whole.value + code.constant(_LEAST)))
    lean = code.fma(tilt * tilt, code.constant(chain / 20), one)
    norm = code.sqrt(squares.value) * code.constant(16) / unit  # infinite if a transform overflows
    code.store(to.error, norm * lean * code.constant(margin / 16))
    code.store(to.mean, mean)
    code.store(to.shortfall, code.sqrt(shortfalls) + code.constant(_FEW))


def _lacking(code: Code, sizes: list[Vector], fraction: float) -> Vector:
    """The sum of the squares of the shares by which they are under 1 / `fraction`."""
    total = zero = code.constant(0)
    for size in sizes:
        lack = code.maximum(code.fma(size, code.constant(-fraction), code.constant(1)), zero)
        total = code.let(code.fma(lack, lack, total))
    return total


def _masked(code: Code, value: Vector, mask: Vector) -> Vector:
    bits = code.reinterpret(INT32, value) & code.reinterpret(INT32, mask)
    return code.reinterpret(FLOAT32, bits)


class Guard:
    """Follows one band of patches."""

    def __init__(self, code: Code, p: Patching) -> None:
        self._code, self._p = code, p
        pitch = round_up(p.width, code.lanes) + round_up(p.across.reach(1), code.lanes)

        def claim(rows: int) -> Block:
            return Block(code.scratch(rows * pitch), pitch)

        self._sizes, self._squares = (claim(p.down.reach(p.band)) for _ in range(2))  # of pixels
        self._patches = Patches(claim(p.band), claim(p.band), claim(p.band))
        self._columns = claim(2 * p.down.m)

    def carry_over(self, first: int, count: int) -> None:
        """Moves those rows of pixels to the top."""
        for rows in (self._sizes, self._squares):
            copy(self._code, rows, rows._replace(start=rows.at(first)), count, rows.row)

    def measure_pixels(self, staged: Image, row: Index, masks: Pointer) -> None:
        rows = (block.at(row) for block in (self._sizes, self._squares))
        self._code.call("measure_pixels", self._measure_pixels, staged.moved(row), masks, *rows)

    def _measure_pixels(
        self, line: Image, masks: Pointer, sizes: Pointer, squares: Pointer
    ) -> None:
        code, half = self._code, self._code.lanes // 2
        if self._p.channels == 1:
            for x, count in code.tiles(self._p.width, code.lanes):
                value = code.load(line.start + x, count)
                code.store(sizes + x, _masked(code, value, code.broadcast(masks)))
                code.store(squares + x, value * value)
            return
        with code.loop(ceil_div(self._p.width, half)) as group:
            count = min(half, self._p.width)
            x = code.minimum(group * half, self._p.width - count)
            sums = [code.cell(code.constant(0)) for _ in range(code.lanes)]
            for c, width in code.tiles(self._p.channels, code.lanes):
                mask = code.load(masks + c)
                for i, (size, square) in enumerate(zip(sums[:count], sums[half:], strict=False)):
                    value = code.load(line.moved(0, x + i, c).start, width)
                    code.assign(size, size.value + _masked(code, value, mask))
                    code.assign(square, code.fma(value, value, square.value))
            (both,) = totals(code, [cell.value for cell in sums])
            code.store(sizes + x, both)  # the next group overwrites the upper half
            code.store(squares + x, code.shuffle([both], [i ^ half for i in range(code.lanes)]))

    def measure_patches(self, row: Index, rows_left: Index) -> None:
        """`rows_left` of the output lie at or below that row of patches."""
        top = row * (self._p.down.m * self._p.down.stride)
        pixels = (block._replace(start=block.at(top)) for block in (self._sizes, self._squares))
        patches = Patches(*(block._replace(start=block.at(row)) for block in self._patches))
        operands = *pixels, self._columns, patches, rows_left
        self._code.call("measure_patches", self._measure_patches, *operands)

    def _measure_patches(
        self, sizes: Block, squares: Block, columns: Block, to: Patches, rows_left: Index
    ) -> None:
        """Sums down each window, then across it, and then over a patch's windows."""
        code, (w, down, across, _), zero = self._code, self._p, self._code.constant(0)
        vectors = ceil_div(across.reach(self._p.grid[1]), code.lanes)
        with code.loop(vectors) as vector:
            for n, pixels in enumerate((sizes, squares)):
                rows = [code.load(pixels.at(y, vector * code.lanes)) for y in range(down.reach(1))]
                for y in range(down.m):
                    total = _total(code, rows[y * down.stride :][: down.taps])
                    code.store(columns.at(2 * y + n, vector * code.lanes), total)
        with code.loop(vectors) as vector:
            x, norms, least, peaks = vector * code.lanes, [], [], []
            for y in range(down.m):
                size, square = (
                    _total(code, [code.load(columns.at(2 * y + n, x + s)) for s in range(w.S)])
                    for n in (0, 1)
                )
                end = w.OW * across.stride
                end = code.select(rows_left > y, end, 0) if y and w.OH % down.m else end
                is_inside = code.lane_numbers(x - end) < code.constant(0, INT32)
                square = code.let(square + code.minimum(size, code.constant(_UNDERFLOW)))
                norms.append(code.let(code.select(is_inside, square, zero)))
                least.append(code.let(code.select(is_inside, size, code.constant(math.inf))))
                peaks.append(code.let(code.select(is_inside, square / (size * size), zero)))
            # A pixel counts once for each window that holds it, much as the transforms weigh it.
            joins = operator.add, code.minimum, code.maximum
            for block, join, values in zip(to, joins, (norms, least, peaks), strict=True):
                code.store(block.at(0, x), reduce(join, values))
        with code.loop(vectors) as vector:
            for block, join in zip(to, joins, strict=True):
                at = block.at(0, vector * code.lanes)
                value = reduce(join, [code.load(at + n * across.stride) for n in range(across.m)])
                code.store(at, value if block is to.least else code.sqrt(value))

    @contextmanager
    def where_unsafe(
        self, rows: Index, filters: Filters, bias: Block | None, count: int
    ) -> Iterator[tuple[Index, Index]]:
        """Yields the row and column of each patch that fails for one of a vector of filters."""
        code, zero = self._code, self._code.constant(0)
        error, mean, shortfall = (code.load(numbers) for numbers in filters)
        floor = code.let(code.absolute(code.load(bias.start, count))) if bias else zero
        with code.loop(rows) as y, code.loop(self._p.grid[1]) as x:
            first = x * (self._p.across.m * self._p.across.stride)
            norm, least, peaked = (code.broadcast(b.at(y, first)) for b in self._patches)
            sure = code.let(least - least * peaked * shortfall)
            allowed = code.fma(code.select(sure > zero, sure, zero), mean, floor)
            limit = code.minimum(code.constant(_LARGEST_ERROR), code.let(allowed))
            with code.when(code.any_fails(norm * error <= limit, count)):
                yield y, x


def _total(code: Code, values: list[Vector]) -> Vector:
    return code.let(sum(values[1:], values[0]))
