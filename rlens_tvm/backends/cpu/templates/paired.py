"""Winograd's paired inner product of 1968, for cores that add on pipes of their own.

    a1 b1 + a2 b2  =  (a1 + b2) (a2 + b1) - a1 a2 - b1 b2

The last two terms belong to a row and to a column, so packing sums them. A step has one such pair
and one plain term: two additions and two multiply-adds for three products. paired_packing.py
prepares the operands, and says which tiles must be summed plainly.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from rlens_tvm.backends.blocks import round_up
from rlens_tvm.backends.cpu.code import Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.templates import paired_packing
from rlens_tvm.backends.cpu.templates.epilogue import Quantization
from rlens_tvm.backends.cpu.templates.microkernel import Microkernel, Packs, Ports
from rlens_tvm.backends.cpu.templates.moves import Block
from rlens_tvm.backends.cpu.templates.paired_packing import TERMS, Head
from rlens_tvm.backends.cpu.templates.product import as_product
from rlens_tvm.backends.cpu.templates.tile import Ahead, Tile
from rlens_tvm.backends.template import HotLoop
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import InputError

LEAST_SIDE = 32  # a smaller product cannot repay the packing


@dataclass(frozen=True)
class Paired(Microkernel):
    prefix, packs, rounds_more = "paired_", Packs.BOTH, True
    longest_sum, row_head = 384, 8

    @classmethod
    def takes(cls, workload: Workload) -> bool:
        return not workload.is_quantized and workload.reduction <= cls.longest_sum**2

    @classmethod
    def suits(cls, workload: Workload, target: Target) -> bool:
        if not (p := as_product(workload)):
            return False
        return min(p.m, p.n, p.k) >= LEAST_SIDE and target.isa in ("avx2", "avx512")

    @classmethod
    def make(cls, workload: Workload, target: Target, mr: int, nv: int, keeps_type: bool) -> Self:
        if target.lanes < 2 * TERMS:
            raise InputError(f"paired_gemm needs AVX2 or AVX-512, which {target.mcpu} lacks")
        return cls(target, mr, nv, depth=TERMS)

    @property
    def runs_down(self) -> bool:
        """Whether each sum a + b moves on to the next row, by adding the difference of the a's.

        That rounds a little more, but b then needs no registers of its own.
        """
        return self.target.registers < 32

    def tile(self, code: Code, rows: int, width: int) -> Tile:
        return _PairedTile(code, rows, width, self)

    def steps(
        self, code: Code, strip: Block, total: int, extent: Index, unroll: int
    ) -> Iterator[tuple[Index, int]]:
        """Both sides are filled up to a whole step, so the loop needs no tail.

        The count comes from the strip. Where LLVM knows it, it copies some sums on every turn.
        """
        return code.tiles(round_up(total, TERMS), unroll * TERMS, code.load_index(strip.start))

    def hot_loop(self, unroll: int) -> HotLoop:
        held, spare = 3 * self.nv, 4
        if self.runs_down:
            held, spare = 2 * min(self.mr, self.nv), int(self.mr < self.nv)
        return HotLoop(self.mr * self.nv, held, TERMS * self.mr, unroll, 2 * unroll, spare, True)

    def ports(self, rows: int, vectors: int) -> Ports:
        # Each row makes the chains of running sums longer, and two vectors cannot hide that.
        cells, waits = rows * vectors, rows * (0.3 * rows if vectors > 2 else 1.6)
        adds = 2 * cells + waits * self.runs_down
        return Ports(2 * cells, load=TERMS * (rows + vectors), add=adds, chain=2)

    def packing_cycles(self, terms: int) -> tuple[float, float]:
        """The data takes a store for each step, and sums across the lanes for each strip."""
        return self.target.lanes * (0.6 + 120 / (self.mr * terms)), 2

    @property
    def head(self) -> int:
        return len(Head._fields) * self.pitch

    def panel(self, start: Pointer) -> Block:
        return Block(start + self.head, self.pitch)

    def pack(
        self, code: Code, panel: Block, first: Index, source: Block, terms: int, width: int
    ) -> None:
        paired_packing.pack_columns(code, panel, source, terms, width)

    def reads_in_place(self, dtype: DType, is_row_major: bool, terms: int) -> bool:
        return False

    def pack_data(self, code: Code, strip: Block, source: Block, rows: int, terms: int) -> None:
        paired_packing.pack_rows(code, strip, source, rows, terms, self.runs_down)

    def is_unsafe(self, code: Code, strip: Block, panel: Block) -> Any:
        return paired_packing.is_unsafe(code, strip, panel)

    def unpack(self, code: Code, to: Block, panel: Block, terms: Index, width: int) -> Block:
        code.call_shared(f"unpack_{width}", paired_packing.unpack, to, panel, terms, width=width)
        return to


class _PairedTile(Tile):
    def __init__(self, code: Code, rows: int, width: int, loop: Paired) -> None:
        super().__init__(code, rows, width)
        running = self._step_by_columns if rows < len(self._columns) else self._step_by_rows
        self._step = running if loop.runs_down else self._step_whole

    def multiply(
        self,
        a: Block,
        b: Block,
        steps: Iterator[tuple[Index, int]],
        ahead: Ahead | None = None,
        **_: Any,
    ) -> None:
        self._strip = a
        for cells in self._sums:
            for j, cell in zip(self._columns, cells, strict=True):
                self._code.assign(cell, self._code.load(Head.of_columns(b, j).offset))
        for start, count in steps:
            for k in (start + turn for turn in range(0, count, TERMS)):
                self._fetch(ahead, k)
                self._step(paired_packing.step_of(a, len(self._sums), k), b._replace(start=b.at(k)))

    def finish(self, panel: Block, quantization: Quantization) -> None:
        code, zero = self._code, self._code.constant(0)
        for i, cells in enumerate(self._sums):
            row = Head.of_row(self._strip, len(self._sums), i)
            unit, offset = code.broadcast(row.unit), code.broadcast(row.offset)
            for cell in cells:
                code.assign(cell, code.fma(cell.value, unit, offset))
        for j, column in zip(self._columns, zip(*self._sums, strict=True), strict=True):
            unit = code.load(Head.of_columns(panel, j).unit)
            for cell in column:
                code.assign(cell, code.fma(cell.value, unit, zero))  # no zero gets a sign

    def _step_whole(self, a: Block, b: Block) -> None:
        code, (b1, b2, b3) = self._code, (self._term(b, k) for k in range(TERMS))
        for i, cells in enumerate(self._sums):
            a1, a2, a3 = (code.broadcast(a.at(i, k)) for k in range(TERMS))
            for j, cell in enumerate(cells):
                s, t = code.let(a1 + b2[j]), code.let(a2 + b1[j])
                code.assign(cell, code.fma(s, t, code.let(code.fma(a3, b3[j], cell.value))))

    def _step_by_rows(self, a: Block, b: Block) -> None:
        self._add_term(a, 2, self._term(b, 2))
        code, factors = self._code, [list[Vector](), list[Vector]()]
        for i, cells in enumerate(self._sums):
            for k, sums in enumerate(factors):
                difference = code.broadcast(a.at(i, k))
                sums[:] = [code.let(value + difference) for value in sums or self._term(b, 1 - k)]
            for cell, s, t in zip(cells, *factors, strict=True):
                code.assign(cell, code.fma(s, t, cell.value))

    def _step_by_columns(self, a: Block, b: Block) -> None:
        code, rows = self._code, range(len(self._sums))
        columns = list(zip(self._columns, zip(*self._sums, strict=True), strict=True))
        plain = [code.broadcast(a.at(i, 2)) for i in rows]
        for j, cells in columns:
            weights = code.load(b.at(2, j))
            for cell, data in zip(cells, plain, strict=True):
                code.assign(cell, code.fma(data, weights, cell.value))
        differences = [[code.broadcast(a.at(i, k)) for k in (0, 1)] for i in rows]
        for j, cells in columns:
            s, t = code.load(b.at(1, j)), code.load(b.at(0, j))
            for cell, (first, second) in zip(cells, differences, strict=True):
                s, t = code.let(s + first), code.let(t + second)
                code.assign(cell, code.fma(s, t, cell.value))

    def _term(self, b: Block, k: int) -> list[Vector]:
        return [self._code.load(b.at(k, j)) for j in self._columns]
