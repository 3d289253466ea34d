"""An operand's slice in shared memory, and its way there.

Shared memory has 32 banks of four bytes. Lanes that need different words of one bank at the same
time take turns, so each layout here spreads a warp's accesses over all of them.
"""

import math
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from rlens_tvm.backends.blocks import ceil_div
from rlens_tvm.backends.cuda.grid import Grid
from rlens_tvm.backends.cuda.templates.product import Matrix, within
from rlens_tvm.backends.statements import Index, Pointer
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.gpu import VECTOR_BYTES, WARP

_BANK_BYTES = 128
_BANK_VECTORS = _BANK_BYTES // VECTOR_BYTES


class Layout(Enum):
    DENSE = auto()
    PADDED = auto()  # an odd number of vectors from one line to the next
    PADDED_IN_PAIRS = auto()  # an odd number of pairs of them
    SWIZZLED = auto()  # dense, with each line's vectors in an order of its own


class Panel(NamedTuple):
    """One stage of it. A line is what lies together: a row if it is `by_rows`, or else a column."""

    rows: int
    depth: int
    dtype: DType
    by_rows: bool
    layout: Layout

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.dtype.nbytes

    @property
    def length(self) -> int:
        return self.depth if self.by_rows else self.rows

    @property
    def pitch(self) -> int:
        unit = self.vector * (2 if self.layout == Layout.PADDED_IN_PAIRS else 1)
        is_padded = self.layout in (Layout.PADDED, Layout.PADDED_IN_PAIRS)
        return (ceil_div(self.length, unit) | is_padded) * unit

    @property
    def size(self) -> int:
        return self.pitch * (self.rows if self.by_rows else self.depth)

    def offset(self, row: Index, k: Index) -> Index:
        line, along = (row, k) if self.by_rows else (k, row)
        if self.layout == Layout.SWIZZLED:
            span = math.gcd(self.pitch // self.vector, _BANK_VECTORS)
            shift = (_BANK_VECTORS // span).bit_length() - 1
            along = along ^ ((line >> shift) & (span - 1)) * self.vector
        return line * self.pitch + along


class Feed(NamedTuple):
    """How one operand gets into its panel."""

    matrix: Matrix
    panel: Panel
    width: int  # of the vectors that are fetched
    turns: int  # vectors for each thread
    as_is: bool  # a vector lands unchanged
    background: bool  # and needs no registers on its way

    @property
    def transposes(self) -> bool:
        return self.matrix.by_rows != self.panel.by_rows

    @property
    def shape(self) -> tuple[int, int]:
        """The slice's lines in global memory, and the vectors in each."""
        rows, depth = self.panel[:2]
        lines, length = (rows, depth) if self.matrix.by_rows else (depth, rows)
        return lines, length // self.width

    @property
    def together(self) -> int:
        """The vectors of one line that neighbouring threads take.

        Transposed, eight elements of each of several lines fall into different banks.
        """
        in_line = self.shape[1]
        return math.gcd(in_line, max(1, 8 // self.width)) if self.transposes else in_line

    @property
    def has_conflicts(self) -> bool:
        panel = self.panel
        if self.transposes:
            return self.shape[0] % (WARP // self.together) != 0
        at_once = min(_BANK_BYTES // panel.dtype.nbytes, WARP * self.width)
        return panel.pitch != panel.length and panel.length % at_once != 0


class Feeder:
    """One thread's share of moving an operand into shared memory, in steps of `step` of the sum."""

    def __init__(
        self, grid: Grid, feed: Feed, k: int, step: int, item: Index, first_row: Index
    ) -> None:
        self._grid, self._feed, self._item, self._first = grid, feed, item, first_row
        self._tensor, self._sum = grid.tensors[feed.matrix.tensor], (k, step)
        if not feed.background:
            self._held = grid.registers(feed.turns * feed.width, self._tensor.dtype)

    def fetch(self, first_k: Index, to: Pointer) -> None:
        grid, (matrix, panel, width, *_, background) = self._grid, self._feed
        for turn, row, k in self._vectors():
            at_row, at_k = grid.let(self._first + row), grid.let(first_k + k)
            offset, inside = matrix.locate(grid, self._item, at_row, at_k)
            bounds = within(at_row, matrix.rows, panel.rows), within(at_k, *self._sum)
            source, valid = self._tensor + offset, grid.all(inside, *bounds)
            if background:
                grid.start_copy(to + panel.offset(row, k), source, width, valid)
            else:
                grid.move(self._held + turn * width, source, width, valid)

    def deposit(self, to: Pointer) -> None:
        grid, (matrix, panel, width, _, as_is, background) = self._grid, self._feed
        for turn, row, k in () if background else self._vectors():
            held = self._held + turn * width
            if self._feed.transposes:
                with grid.loop(width, unroll=True) as i:
                    at = (row, k + i) if matrix.by_rows else (row + i, k)
                    grid.write(to + panel.offset(*at), grid.read(held + i))
                continue
            if not as_is:
                narrow, held = held, grid.registers(width, panel.dtype)
                with grid.loop(width, unroll=True) as i:
                    grid.write(held + i, grid.read(narrow + i))
            grid.move(to + panel.offset(row, k), held, width)

    def _vectors(self) -> Iterator[tuple[Index, Index, Index]]:
        """Neighbouring threads take neighbouring vectors, so that their loads merge."""
        grid, feed, threads = self._grid, self._feed, self._grid.launch.threads
        (lines, in_line), together = feed.shape, feed.together
        band, has_bands = together * lines, together < in_line

        def digits(number: Index) -> list[Index]:
            rest, first = grid.divide(number, together)
            last, line = grid.divide(rest, lines) if has_bands else (0, rest)
            return [first, line, last]

        # Where no digit can carry, a turn only adds constants, which the compiler would not see.
        fits = not has_bands or threads % band == 0 or band % threads == 0
        is_regular = fits and threads % together == 0
        own = digits(grid.thread)
        for turn in range(feed.turns):
            number = grid.let(turn * threads + grid.thread)
            steps = zip(own, digits(turn * threads), strict=True)
            first, line, last = [a + b for a, b in steps] if is_regular else digits(number)
            along = (last * together + first) * feed.width
            with grid.when(within(number, lines * in_line, threads)):
                yield (turn, line, along) if feed.matrix.by_rows else (turn, along, line)
