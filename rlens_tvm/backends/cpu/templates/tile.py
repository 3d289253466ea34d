"""The register tile: rows of broadcast scalars times a few vectors, summed in registers."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from rlens_tvm.backends.blocks import ceil_div, round_up
from rlens_tvm.backends.cpu.code import Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.templates.epilogue import Quantization
from rlens_tvm.backends.cpu.templates.moves import Block
from rlens_tvm.ir.dtypes import FLOAT32, DType

LINE_BYTES = 64
WAYS, WAY_BYTES = 8, 4096  # of L1: it holds so many lines that are a multiple of that apart
# Where all terms are alike, so are their roundings, and a longer chain could break the rule.
LONGEST_SUM = 2304


class Ahead(NamedTuple):
    """Memory that a later tile needs, fetched into L2 while this one computes."""

    start: Pointer
    step: Index  # elements for each term of the sum
    offsets: range  # the cache lines to fetch in each step

    def moved(self, terms: Index) -> "Ahead":
        return self._replace(start=self.start + terms * self.step)


def share_columns(
    code: Code, panel: Block, width: int, tiles: int, tile: Index, far: bool
) -> Ahead:
    """The columns of the next panel that fall to one of the `tiles` that use this panel.

    Fetched lines may push this panel out of L1, so the work is left to the last tiles. But many
    fetches from main memory are dropped, so there the first tiles start and the rest ask again.
    """
    line = panel.start.dtype.held_by(LINE_BYTES)
    lines = ceil_div(width, line)
    each = ceil_div(lines, tiles)
    turn = tile if far else tile - (tiles - ceil_div(lines, each))
    first = code.maximum(code.minimum(turn * each, lines - each), 0)
    step = code.let(panel.row * code.indicator(turn >= 0))
    return Ahead(panel.start + first * line, step, range(0, each * line, line))


def share_run(code: Code, panel: Block, terms: int, depth: int, tiles: Index, tile: Index) -> Ahead:
    """The same for a packed panel. Its fetches are evenly paced, so the products hide them all."""
    line, step = panel.start.dtype.held_by(LINE_BYTES), code.let(code.cover(panel.row, tiles))
    most = step * depth if isinstance(step, int) else min(panel.row * depth, 2 * line)
    first = code.minimum(tile * step, panel.row - step) * terms
    return Ahead(panel.start + first, step, range(0, most, line))


class Tile:
    def __init__(self, code: Code, rows: int, width: int, sums: DType = FLOAT32) -> None:
        self._code = code
        self._width = width
        self._columns = range(0, width, code.lanes)
        zero = code.constant(0, sums)
        self._sums = [[code.cell(zero) for _ in self._columns] for _ in range(rows)]
        self._running = self._sums  # what its steps add to

    @property
    def values(self) -> list[list[Vector]]:
        return [[cell.value for cell in row] for row in self._sums]

    def multiply(
        self,
        a: Block,
        b: Block,
        steps: Iterator[tuple[Index, int]],
        *,
        padded: bool = True,
        keep: Block | None = None,
        ahead: Ahead | None = None,
        rows: range | None = None,
    ) -> None:
        """Adds a[i, k] * b[k, j] for each k of `steps`, which come from `Code.tiles`.

        `padded` says that b's rows may be read to the end of their last vector. With `keep`, b is
        also written there, so that the first tile to use a panel packs it for the others.
        With `rows`, the other rows of `a` count as zeros, and are not read.
        """
        code = self._code
        for start, count in steps:
            for k in (start + turn for turn in range(count)):
                vectors = []
                for column in self._columns:
                    vectors.append(
                        code.load(b.at(k, column), None if padded else self._width - column)
                    )
                    if keep is not None:
                        code.store(keep.at(k, column), vectors[-1])
                self._fetch(ahead, k)
                self._add_term(a, k, vectors, rows)

    def _add_term(
        self, a: Block, k: Index, vectors: list[Vector], rows: range | None = None
    ) -> None:
        for i in rows or range(len(self._sums)):
            scalar = self._code.broadcast(a.at(i, k))
            for cell, vector in zip(self._sums[i], vectors, strict=True):
                self._code.assign(cell, self.add_product(cell.value, scalar, vector))

    def add_product(self, sums: Vector, data: Vector, weights: Vector) -> Vector:
        return self._code.fma(data, weights, sums)

    def in_runs(self, terms: int, step: int, held: Block | None) -> Iterator[tuple[Index, int]]:
        """Steps for `multiply`. With `held`, each run's sums move there, for `add` to fetch."""
        code = self._code
        for start, count in code.tiles(terms, round_up(LONGEST_SUM, step) if held else terms):
            yield from ((start + within, size) for within, size in code.tiles(count, step))
            if held:
                self._move_to(held)

    def short_sum(
        self, terms: int, step: int, opens: bool, closes: bool
    ) -> Iterator[tuple[Index, int]]:
        """Steps for `multiply`, with the first and last of the tile's whole sum outside the loop.

        Sums that start at -0 start with a plain product, and the last steps hide the stores. On
        Zen 3 a tile of over eight vectors otherwise loses some 25 cycles.
        """
        code, head, tail = self._code, int(opens), 2 * closes
        if opens:
            for cell in chain.from_iterable(self._sums):
                code.assign(cell, code.constant(-0.0))
        yield 0, head
        yield from ((head + k, count) for k, count in code.tiles(terms - head - tail, step))
        yield terms - tail, tail

    def _move_to(self, held: Block) -> None:
        code = self._code
        for i, row in enumerate(self._running):
            for column, cell in zip(self._columns, row, strict=True):
                code.store(at := held.at(i, column), code.load(at) + cell.value)
                code.assign(cell, code.constant(0))

    def finish(self, panel: Block, quantization: Quantization) -> None:
        """Follows the last `multiply` by a packed panel. Sums of floats are whole already."""

    def _fetch(self, ahead: Ahead | None, k: Index) -> None:
        if ahead is not None:
            for offset in ahead.offsets:
                self._code.prefetch(ahead.moved(k).start + offset, level=2)

    def prefetch(self, out: Block) -> None:
        for i in range(len(self._sums)):
            for column in range(0, self._width, LINE_BYTES // 4):
                self._code.prefetch(out.at(i, column))

    def add(self, partial: Block) -> None:
        code = self._code
        for i, row in enumerate(self._sums):
            for column, cell in zip(self._columns, row, strict=True):
                code.assign(
                    cell, cell.value + code.load(partial.at(i, column), self._width - column)
                )

    def add_faded(self, results: Block, fade: Block) -> None:
        """Scales the results by `fade`, and adds the tile to them. Both have whole vectors."""
        code = self._code
        for i, row in enumerate(self._sums):
            for column, cell in zip(self._columns, row, strict=True):
                at = results.at(i, column)
                code.store(at, code.fma(code.load(at), code.load(fade.at(i, column)), cell.value))
