"""Turns a panel's queries, mask and results, so that flash.py has a query in each lane."""

from collections.abc import Iterator, Sequence

from rlens_tvm.backends.blocks import round_up
from rlens_tvm.backends.cpu.code import Arguments, Code, Index, Pointer
from rlens_tvm.backends.cpu.templates.moves import Block, copy, pack_panel
from rlens_tvm.ops.attention import Attention


class Fixed:
    """For the workload's own sizes. A panel has up to `nr` queries, and a block `kc` keys."""

    def __init__(self, w: Attention, code: Code, arguments: Arguments, nr: int, kc: int) -> None:
        self.w, self.code, self.arguments, self.nr, self.kc = w, code, arguments, nr, kc
        sizes: Sequence[Index] = arguments.sizes or (w.B, w.T, w.S)
        self.B, self.T, self.S = sizes

    def widths(self, queries: Index) -> Iterator[int]:
        """Yields each width that the panel may have, inside the test for it."""
        return (width for _, width in self.code.tiles(self.T, self.nr, queries))

    def read_queries(self, to: Block, source: Pointer, width: int) -> None:
        pack_panel(self.code, to, Block(source, 1, self.w.D), self.w.D, width)

    def read_mask(self, to: Block, source: Pointer, keys: Index, width: int) -> None:
        for _, rows in self.code.tiles(self.S, self.kc, keys):
            pack_panel(self.code, to, Block(source, 1, self.S), rows, width)

    def write_results(self, to: Pointer, source: Block, width: int) -> None:
        copy(self.code, Block(to, 1, self.w.D), source, self.w.D, width)


class Varying(Fixed):
    """Widths are whole vectors, filled up with the last query. Rows go through scratch."""

    def widths(self, queries: Index) -> Iterator[int]:
        code, lanes, self._queries = self.code, self.code.lanes, queries
        self._staged = code.scratch(self.nr * max(self.w.D, round_up(self.kc, lanes)))
        for width in range(lanes, self.nr + 1, lanes):
            with code.when(code.all(queries > width - lanes, queries <= width)):
                yield width

    def read_queries(self, to: Block, source: Pointer, width: int) -> None:
        with self.code.loop(width) as i:
            self._move_row(self._staged + i * self.w.D, source + self._row(i) * self.w.D)
        super().read_queries(to, self._staged, width)

    def read_mask(self, to: Block, source: Pointer, keys: Index, width: int) -> None:
        code, lanes, pitch = self.code, self.code.lanes, round_up(self.kc, self.code.lanes)
        with code.loop(width) as i:
            row = source + self._row(i) * self.S
            for j, count in code.steps(keys, lanes):
                value = code.load(row + j) if count == lanes else code.broadcast(row + j)
                code.store(self._staged + (i * pitch + j), value, count)
        with code.loop(code.cover(keys, lanes)) as square:
            part = to._replace(start=to.at(square * lanes))
            copy(code, part, Block(self._staged + square * lanes, 1, pitch), lanes, width)

    def write_results(self, to: Pointer, source: Block, width: int) -> None:
        super().write_results(self._staged, source, width)
        with self.code.loop(self._queries) as i:
            self._move_row(to + i * self.w.D, self._staged + i * self.w.D)

    def _row(self, i: Index) -> Index:
        return self.code.minimum(i, self._queries - 1)

    def _move_row(self, to: Pointer, source: Pointer) -> None:
        copy(self.code, Block(to, self.w.D), Block(source, self.w.D), 1, self.w.D)
