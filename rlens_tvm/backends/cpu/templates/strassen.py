"""One level of Strassen's algorithm: seven products of quarters in place of eight.

The quarters are added up as they are packed, so no array is ever written out whole.

    for each block of a quarter of the output, mc rows by nc columns, shared among threads
      for each slice of kc steps of half the sum, and each of the seven products
        pack the block's rows of A
        for each panel of B: pack it, and add each register tile to one or two quarters' sums
      finish the block in each quarter

Halves of an odd M or N overlap by one, and the last term of an odd K is added at the end.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

from rlens_tvm.backends.blocking import ceil_div, combinations, even_block, imbalance, round_up
from rlens_tvm.backends.cpu.templates import tile
from rlens_tvm.backends.cpu.templates.epilogue import residual_for, store_tile
from rlens_tvm.backends.cpu.templates.moves import Block, clear
from rlens_tvm.backends.cpu.templates.product import Operand, Product, as_product
from rlens_tvm.backends.cpu.templates.tile import Tile
from rlens_tvm.backends.template import CpuTemplate, HotLoop, knob
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.workload import Workload

if TYPE_CHECKING:
    from rlens_tvm.backends.cpu.code import Arguments, Code, Index

# Quarters are numbered 1 to 4 along the rows, and a negative one is subtracted. Each product has
# those that make up its A, those that make up its B, and those of the output that it goes to.
_PRODUCTS = (
    ((1, 4), (1, 4), (1, 4)),
    ((3, 4), (1,), (3, -4)),
    ((1,), (2, -4), (2, 4)),
    ((4,), (3, -1), (1, 3)),
    ((1, 2), (4,), (2, -1)),
    ((3, -1), (1, 2), (4,)),
    ((2, -4), (3, 4), (1,)),
)


@dataclass(frozen=True)
class Strassen(CpuTemplate[Matmul]):
    family, rounds_more, may_be_default = "strassen", True, False

    mr: int = knob(6, high=32)
    nv: int = knob(2, high=16)
    kc: int = knob(256)
    mc: int = knob(384)
    nc: int = knob(512)
    unroll: int = knob(1, high=8)

    @classmethod
    def applies(cls, w: Workload) -> bool:
        if not isinstance(w, Matmul) or w.is_quantized:
            return False
        return min(w.M, w.N, w.K) > 1 and not (w.ta or w.tb)

    @classmethod
    def space(cls, workload: Matmul, target: Target, threads: int) -> Iterator[Self]:
        w, choices = workload, cls.choices(target)
        if min(w.M, w.N, w.K) < choices["smallest"]:
            return
        m, n, k = cls(w, target).halves
        for (mr, nv), (mc, nc) in itertools.product(
            tile.shapes(choices, target, m, n), choices["blocks"]
        ):
            for knobs in combinations(
                kc=[even_block(k, most, 16) for most in choices["kc"]],
                mc=[even_block(m, min(mc, ceil_div(m, threads)), mr)],
                nc=[even_block(n, nc, nv * target.lanes)],
                unroll=choices["unroll"],
            ):
                yield cls(w, target, mr=mr, nv=nv, **knobs)

    @cached_property
    def product(self) -> Product:
        product = as_product(self.workload)
        assert product is not None
        return product

    @property
    def nr(self) -> int:
        return self.nv * self.target.lanes

    @property
    def halves(self) -> tuple[int, int, int]:
        return ceil_div(self.workload.M, 2), ceil_div(self.workload.N, 2), self.workload.K // 2

    @cached_property
    def block(self) -> tuple[int, int, int]:
        """mc, nc and kc as whole tiles, and no larger than a quarter."""
        m, n, k = self.halves
        kc = min(round_up(self.kc, self.unroll), k)
        return round_up(min(self.mc, m), self.mr), round_up(min(self.nc, n), self.nr), kc

    @property
    def hot_loop(self) -> HotLoop:
        return tile.hot_loop(self.mr, self.nv, self.unroll)

    @property
    def slack(self) -> float:
        return 4.0

    def estimate(self, threads: int) -> float:
        (m, n, k), (mc, nc, kc), lanes = self.halves, self.block, self.target.lanes
        row_blocks, column_blocks = ceil_div(m, mc), ceil_div(n, nc)
        step = tile.step_cycles(m, n, self.mr, self.nv, lanes)
        cycles = 1.03 * step * (k * (1 + 0.01 / self.unroll) + 12 * ceil_div(k, kc))
        cycles += k * (8 * n * row_blocks + 4 * m * column_blocks) / lanes
        batch = self.workload.batch
        return 7 * batch * cycles * imbalance(batch * row_blocks * column_blocks, threads)

    def run(self, code: Code, arguments: Arguments) -> None:
        p, (m, n, k), (mc, nc, kc), nr = self.product, self.halves, self.block, self.nr
        pitch, row_blocks, column_blocks = round_up(kc, 16) | 16, ceil_div(m, mc), ceil_div(n, nc)
        a, b = Block(code.scratch(mc * pitch), pitch), Block(code.scratch(kc * nr), nr)
        sums = [Block(code.scratch(mc * nc + 16), nr) for _ in range(4)]  # panel by panel

        def quarters(side: Operand, numbers: Sequence[int], y: Index, x: Index) -> list[Block]:
            down, across = (p.m - m, k) if side is p.a else (k, p.n - n)
            corners = (divmod(abs(number) - 1, 2) for number in numbers)
            return [side.block(arguments, item, y + i * down, x + j * across) for i, j in corners]

        with code.share(p.batch * row_blocks * column_blocks, arguments) as task:
            outer, column_block = code.divide(task, column_blocks)
            item, row_block = code.divide(outer, row_blocks)
            row, column = row_block * mc, column_block * nc
            rows, columns = code.minimum(mc, m - row), code.minimum(nc, n - column)
            for quarter in sums:
                clear(code, quarter, mc * nc // nr, nr)
            for (first, depth), (of_a, of_b, outs) in (
                (part, product) for part in code.tiles(k, kc) for product in _PRODUCTS
            ):
                _add_up(code, a, quarters(p.a, of_a, row, first), of_a[-1], rows, depth)
                for j, width in code.tiles(n, nr, columns):
                    _add_up(code, b, quarters(p.b, of_b, first, column + j), of_b[-1], depth, width)
                    for i, height in code.tiles(m, self.mr, rows):
                        signs = [out > 0 for out in outs]
                        code.call(
                            f"tile_{height}x{width}_{len(outs)}_{signs[-1]}",
                            partial(self._tile, code, height, width, signs),
                            a._replace(start=a.at(i)),
                            b,
                            depth,
                            *(Block(sums[abs(out) - 1].at(i, j * mc), nr) for out in outs),
                            work=height * width,
                        )
            for number, quarter in enumerate(sums):
                self._finish(code, arguments, quarter, item, number, row, column)

    def _tile(
        self,
        code: Code,
        height: int,
        width: int,
        signs: list[bool],
        a: Block,
        b: Block,
        depth: Index,
        *outs: Block,
    ) -> None:
        sums = Tile(code, height, width)
        for out in outs:
            sums.prefetch(out)
        sums.multiply(a, b, code.tiles(self.halves[2], self.unroll, depth))
        for out, adds in zip(outs, signs, strict=True):
            for i, values in enumerate(sums.values):
                for j, value in zip(range(0, width, code.lanes), values, strict=True):
                    old = code.load(out.at(i, j))
                    code.store(out.at(i, j), old + value if adds else old - value)

    def _finish(
        self,
        code: Code,
        arguments: Arguments,
        sums: Block,
        item: Index,
        quarter: int,
        row: Index,
        column: Index,
    ) -> None:
        """Where two halves overlap, the second one's sums are stored."""
        p, (m, n, _), (mc, nc, _) = self.product, self.halves, self.block
        top, height = (p.m - m, m) if quarter // 2 else (0, p.m - m)
        left, breadth = (p.n - n, n) if quarter % 2 else (0, p.n - n)
        with code.loop(code.minimum(mc, height - row)) as i:
            for j, width in code.tiles(breadth, self.nr, code.minimum(nc, breadth - column)):
                y, x, last = top + row + i, left + column + j, Tile(code, 1, width)
                if p.k % 2:
                    sides = p.a.block(arguments, item, y, 0), p.b.block(arguments, item, 0, x)
                    last.multiply(*sides, iter([(p.k - 1, 1)]), padded=False)
                last.add(Block(sums.at(i, j * mc), 0))
                out, bias = p.output(arguments, item, y, x), p.bias(arguments, y, x)
                residual = residual_for(arguments, out)
                store_tile(code, last.values, out, width, bias, self.workload.act, residual)


def _add_up(
    code: Code, to: Block, sides: list[Block], sign: int, rows: Index, columns: int
) -> None:
    """One block, or its sum with another or its difference. It fills whole vectors."""

    def body(rows: Index, to: Block, *sides: Block) -> None:
        with code.loop(rows) as i:
            for start, count in code.tiles(columns, 4 * code.lanes):
                for j in range(0, count, code.lanes):
                    value, *other = (code.load(side.at(i, start + j), count - j) for side in sides)
                    if other:
                        value = value + other[0] if sign > 0 else value - other[0]
                    code.store(to.at(i, start + j), value)

    name = f"add_up_{columns}_{to.row}_{sides[0].row}_{len(sides)}_{sign > 0}"
    code.call(name, body, rows, to, *sides)
