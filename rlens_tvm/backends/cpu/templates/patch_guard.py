"""Finds the patches where Winograd's algorithm would break the rule on accuracy.

Its rounding error follows all that a patch holds, but an output's allowance follows only the
products of its own window, S = sum |x| |g|. Working S out would cost a whole convolution. So each
patch and each filter is summed up in three numbers, and the test compares those:

    error  is about  EPSILON * |patch| * |filter|, in 2-norms, and is given a margin
    S      is about  the least 1-norm of a window * the filter's mean weight * (1 - risk)

The estimate of S fails where the few values that make up a window meet weights near zero. Call a
weight's shortfall the share by which it is under 1/_FAINT of the mean. By Cauchy and Schwarz,
`risk` = |shortfalls| * |window| / the window's 1-norm bounds how much of a window can lie on such
weights, so for any data S is at least 1/_FAINT of its estimate. A NaN, an infinity or an overflow
fails the test, since every comparison with a NaN is false.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rlens_tvm.backends.blocks import ceil_div, round_up
from rlens_tvm.backends.cpu.code import Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.templates.image import Image
from rlens_tvm.backends.cpu.templates.moves import Block, copy, totals
from rlens_tvm.ir.dtypes import FLOAT32, INT32
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.workload import ACCURACY

_MARGINS = {2: 4.0, 4: 8.0}  # by patch size; test_accuracy.py sweeps outliers against them
_FAINT = 128.0
_FEW = 1.25  # added to the shortfalls: a window of a value or two may meet any weak weight
_LEAST = 2.0**-126
_LARGEST_ERROR = 1e33  # beyond it, a transformed product may overflow where a plain one would not
_UNDERFLOW = 1e-34  # stands for the squares that were too small for float32
# A channel that no filter reads would count as a risk to all of them, so it is left out of the
# 1-norms. These masks give a value's size, and one that is under 2**-63.
_READ, _UNREAD = 0x7FFFFFFF, 0x1FFFFFFF
_SAMPLED_FILTERS = 16  # any choice of channels is sound, so a few filters may make it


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


def mark_channels(code: Code, w: Conv2d, weights: Pointer, masks: Pointer) -> None:
    """Writes _READ or _UNREAD for each channel."""
    count, whole = min(w.K, _SAMPLED_FILTERS), code.cell(code.constant(0))
    with code.loop(w.C) as c:
        use = code.cell(code.constant(0))
        with code.loop(count) as k:
            centre = code.broadcast(weights + (k * (w.K // count * w.reduction) + c * 9 + 4))
            code.assign(use, use.value + code.absolute(centre))
        code.store(masks + c, use.value, 1)
        code.assign(whole, whole.value + use.value)
    for c, width in code.tiles(w.C, code.lanes):
        is_idle = code.load(masks + c, width) * code.constant(_FAINT * w.C) < whole.value
        mask = code.select(is_idle, *(code.constant(bits, INT32) for bits in (_UNREAD, _READ)))
        code.store(masks + c, code.reinterpret(FLOAT32, mask))


def measure_filters(
    code: Code, w: Conv2d, m: int, weights: Block, masks: Pointer, to: Filters
) -> None:
    """For one vector of filters, whose `weights` have a row for each channel and tap."""
    zero, one = code.constant(0), code.constant(1)
    signed, squares, shortfalls, *taps = (code.cell(zero) for _ in range(12))

    def channel(c: Index) -> list[Vector]:
        return [code.load(weights.at(c * 9 + tap)) for tap in range(9)]

    with code.loop(w.C) as c:
        code.assign(signed, signed.value + _total(code, values := channel(c)))
        for tap, value in zip(taps, values, strict=True):
            code.assign(tap, tap.value + code.absolute(value))
    # A harmonic mean, since at an edge of the image a window may have only the weakest taps.
    mean = code.let(code.constant(9 / w.C) / _total(code, [one / tap.value for tap in taps]))
    unit = code.let(one / code.maximum(code.constant(_LEAST), mean))
    with code.loop(w.C) as c:
        square = short = zero
        for size in (code.let(code.absolute(value) * unit) for value in channel(c)):
            lack = code.maximum(code.fma(size, code.constant(-_FAINT), one), zero)
            square, short = code.fma(size, size, square), code.fma(lack, lack, short)
        code.assign(squares, squares.value + square)
        code.assign(shortfalls, shortfalls.value + _masked(code, short, code.broadcast(masks + c)))
    margin = _MARGINS[m] * min(1, w.C / 16) ** 0.25 * FLOAT32.epsilon / ACCURACY
    # Where weights share a sign, a sum's roundings may too, and then grow with its length.
    whole = _total(code, [code.constant(_LEAST), *(tap.value for tap in taps)])
    lean = code.fma((tilt := code.let(signed.value / whole)) * tilt, code.constant(w.C / 80), one)
    norm = code.sqrt(squares.value) * code.constant(16) / unit  # infinite if a transform overflows
    code.store(to.error, norm * lean * code.constant(margin / 16))
    code.store(to.mean, mean)
    code.store(to.shortfall, code.sqrt(shortfalls.value) + code.constant(_FEW))


def _masked(code: Code, value: Vector, mask: Vector) -> Vector:
    bits = code.reinterpret(INT32, value) & code.reinterpret(INT32, mask)
    return code.reinterpret(FLOAT32, bits)


class Guard:
    """Follows one band of m by m patches, `across` in each of up to `band` rows."""

    def __init__(self, code: Code, w: Conv2d, m: int, across: int, band: int) -> None:
        self._code, self._w, self._m, self._width = code, w, m, across * m + 2
        self._height, pitch = band * m, round_up(self._width, code.lanes) + code.lanes

        def claim(rows: int) -> Block:
            return Block(code.scratch(rows * pitch), pitch)

        self._sizes, self._squares = claim(band * m + 2), claim(band * m + 2)  # of each pixel
        self._patches = Patches(claim(band), claim(band), claim(band))

    def carry_over(self) -> None:
        """Makes the last two rows of pixels the first."""
        for rows in (self._sizes, self._squares):
            copy(self._code, rows, rows._replace(start=rows.at(self._height)), 2, rows.row)

    def measure_pixels(self, staged: Image, row: Index, masks: Pointer) -> None:
        rows = (block.at(row) for block in (self._sizes, self._squares))
        self._code.call("measure_pixels", self._measure_pixels, staged.moved(row), masks, *rows)

    def _measure_pixels(
        self, line: Image, masks: Pointer, sizes: Pointer, squares: Pointer
    ) -> None:
        code, half = self._code, self._code.lanes // 2
        with code.loop(ceil_div(self._width, half)) as group:
            count = min(half, self._width)
            x = code.minimum(group * half, self._width - count)
            sums = [code.cell(code.constant(0)) for _ in range(code.lanes)]
            for c, width in code.tiles(self._w.C, code.lanes):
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
        pixels = (b._replace(start=b.at(row * self._m)) for b in (self._sizes, self._squares))
        patches = Patches(*(block._replace(start=block.at(row)) for block in self._patches))
        self._code.call("measure_patches", self._measure_patches, *pixels, patches, rows_left)

    def _measure_patches(self, sizes: Block, squares: Block, to: Patches, rows_left: Index) -> None:
        code, m, zero = self._code, self._m, self._code.constant(0)

        def windows(pixels: Block, x: Index) -> list[Vector]:
            rows = [
                _total(code, [code.load(pixels.at(y, x + s)) for s in range(3)])
                for y in range(m + 2)
            ]
            return [_total(code, rows[y : y + 3]) for y in range(m)]

        def over_patch(join: Callable[[Vector, Vector], Vector], values: list[Vector]) -> Vector:
            value = values[0]
            for other in values[1:]:
                value = code.let(join(value, other))
            for span in (1, 2)[: m // 2]:
                swapped = code.shuffle([value], [lane ^ span for lane in range(code.lanes)])
                value = code.let(join(value, swapped))
            return value

        with code.loop(ceil_div(self._w.OW, code.lanes)) as vector:
            x, norms, least, peaks = vector * code.lanes, [], [], []
            for y, (size, square) in enumerate(
                zip(windows(sizes, x), windows(squares, x), strict=True)
            ):
                outputs = code.select(rows_left > y, self._w.OW, 0) if y else self._w.OW
                is_inside = code.lane_numbers(x - outputs) < code.constant(0, INT32)
                square = code.let(square + code.minimum(size, code.constant(_UNDERFLOW)))
                norms.append(code.let(code.select(is_inside, square, zero)))
                least.append(code.let(code.select(is_inside, size, code.constant(math.inf))))
                peaks.append(code.let(code.select(is_inside, square / (size * size), zero)))
            # A pixel counts once for each window that holds it, much as the transforms weigh it.
            code.store(to.norm.at(0, x), code.sqrt(over_patch(lambda a, b: a + b, norms)))
            code.store(to.least.at(0, x), over_patch(code.minimum, least))
            code.store(to.peakedness.at(0, x), code.sqrt(over_patch(code.maximum, peaks)))

    @contextmanager
    def where_unsafe(
        self, rows: Index, filters: Filters, bias: Block | None, count: int
    ) -> Iterator[tuple[Index, Index]]:
        """Yields the row and column of each patch that fails for one of a vector of filters."""
        code, zero = self._code, self._code.constant(0)
        error, mean, shortfall = (code.load(numbers) for numbers in filters)
        floor = code.let(code.absolute(code.load(bias.start, count))) if bias else zero
        with code.loop(rows) as y, code.loop((self._width - 2) // self._m) as x:
            norm, least, peaked = (code.broadcast(b.at(y, x * self._m)) for b in self._patches)
            sure = code.let(least - least * peaked * shortfall)
            allowed = code.fma(code.select(sure > zero, sure, zero), mean, floor)
            limit = code.minimum(code.constant(_LARGEST_ERROR), code.let(allowed))
            with code.when(code.any_fails(norm * error <= limit, count)):
                yield y, x


def _total(code: Code, values: list[Vector]) -> Vector:
    return code.let(sum(values[1:], values[0]))
