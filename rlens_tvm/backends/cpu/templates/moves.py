"""Copies, transposes and fills of blocks, which convert types as they go; sums across lanes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rlens_tvm.backends.blocks import ceil_div
from rlens_tvm.backends.cpu.code import Code, Index, Pointer, Vector

_UNROLLED_VECTORS = 8


class Block(NamedTuple):
    """Element (i, j) is at `start + i * row + j * column`."""

    start: Pointer
    row: int
    column: int = 1

    def at(self, i: Index, j: Index = 0) -> Pointer:
        element: Pointer = self.start + (i * self.row + j * self.column)
        return element


def copy(code: Code, to: Block, source: Block, rows: int, columns: int, plus: int = 0) -> None:
    """Copies a block. One of each side's two strides must be 1, unless its extent is.

    `plus` is added to each integer on the way.
    """
    if to.start.dtype == source.start.dtype:
        to, source = to._replace(start=to.start.raw), source._replace(start=source.start.raw)
    if columns == 1:
        to, source = to._replace(column=1), source._replace(column=1)
    if rows == 1:
        to, source = to._replace(row=1), source._replace(row=1)
    along_rows = to.column == source.column == 1
    if (to.row == source.row == 1 and not (along_rows and columns > 1)) or to.column != 1:
        to, source = (Block(b.start, b.column, b.row) for b in (to, source))
        rows, columns = columns, rows
    if source.column == 1 and to.row == source.row == columns:
        rows, columns = 1, rows * columns
    mover = _copy_rows if source.column == 1 else _transpose
    strides = f"{to.start.dtype}_{to.row}_{source.start.dtype}_{source.row}_{source.column}"
    name = f"copy_{rows}x{columns}_{strides}{f'_plus_{plus % 256}' * bool(plus)}"
    code.call_shared(name, mover, to, source, rows=rows, columns=columns, plus=plus)


def _load(code: Code, at: Pointer, count: int, plus: int) -> Vector:
    value = code.load(at, count)
    return value + code.constant(plus, at.dtype.wide) if plus else value


def clear(code: Code, to: Block, rows: Index, columns: int, value: Vector = None) -> None:
    value = code.constant(0, to.start.dtype.wide) if value is None else value
    with code.loop(rows) as row:
        for column in _vectors(code, columns):
            code.store(to.at(row, column), value, columns)


def _vectors(code: Code, extent: int) -> Iterator[Index]:
    """Starts of vectors that cover `extent`. The last overlaps its neighbour to stay whole."""
    whole = extent // code.lanes
    for start, count in code.tiles(whole, _UNROLLED_VECTORS):
        yield from ((start + i) * code.lanes for i in range(count))
    if extent % code.lanes:
        yield max(0, extent - code.lanes)


def _copy_rows(code: Code, to: Block, source: Block, rows: int, columns: int, plus: int) -> None:
    with code.loop(rows) as row:
        for column in _vectors(code, columns):
            code.store(
                to.at(row, column), _load(code, source.at(row, column), columns, plus), columns
            )


@contextmanager
def _squares(code: Code, extent: int) -> Iterator[Index]:
    with code.loop(ceil_div(extent, code.lanes)) as square:
        yield code.minimum(square * code.lanes, max(0, extent - code.lanes))


def _transpose(code: Code, to: Block, source: Block, rows: int, columns: int, plus: int) -> None:
    with _squares(code, columns) as column, _squares(code, rows) as row:
        square = [
            _load(code, source.at(row, column + j), rows if j < columns else 0, plus)
            for j in range(code.lanes)
        ]
        span = code.lanes // 2
        while span:
            for low in (i for i in range(code.lanes) if not i & span):
                square[low], square[low + span] = exchange(
                    code, square[low], square[low + span], span
                )
            span //= 2
        for i in range(min(rows, code.lanes)):
            code.store(to.at(row + i, column), square[i], columns)


def exchange(code: Code, a: Vector, b: Vector, span: int) -> tuple[Vector, Vector]:
    """One butterfly step of a transpose: swaps a's odd runs of `span` lanes with b's even ones.

    The last two steps zip each four lanes instead. That ends alike, and x86 has no such swap of 1.
    """
    lanes = range(code.lanes)
    if span < 4:
        low = [i & ~3 | i >> 1 & 1 | code.lanes * (i & 1) for i in lanes]
        return code.shuffle([a, b], low), code.shuffle([a, b], [i + 2 for i in low])
    even = [i + code.lanes - span if i & span else i for i in lanes]
    odd = [i + code.lanes if i & span else i + span for i in lanes]
    return code.shuffle([a, b], even), code.shuffle([a, b], odd)


def pack_panel(code: Code, panel: Block, source: Block, rows: int, columns: int) -> None:
    """Copies a block and zeroes the rest of each row's last vector, which is read but not used."""
    if columns % code.lanes:
        last = columns // code.lanes * code.lanes
        clear(code, panel._replace(start=panel.start + last), rows, code.lanes)
    copy(code, panel, source, rows, columns)


def across(code: Code, combine: Callable[[Vector, Vector], Vector], value: Vector) -> Vector:
    """Combines all lanes, and leaves the result in each."""
    span = code.lanes // 2
    while span:
        swapped = code.shuffle([value], [lane ^ span for lane in range(code.lanes)])
        value, span = code.let(combine(value, swapped)), span // 2
    return value


def totals(code: Code, vectors: Sequence[Vector]) -> list[Vector]:
    """Sums each vector's lanes, and returns the sums side by side in vectors."""
    out = []
    for first in range(0, len(vectors), code.lanes):
        group, span = list(vectors[first : first + code.lanes]), code.lanes // 2
        while span:
            partners = itertools.zip_longest(group[:span], group[span:], fillvalue=code.constant(0))
            halves = [exchange(code, a, b, span) for a, b in partners]
            group, span = [code.let(even + odd) for even, odd in halves], span // 2
        out.append(group[0])
    return out
