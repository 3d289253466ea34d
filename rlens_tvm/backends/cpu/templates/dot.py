"""Matrix-vector products, and those with up to four vectors, as dot products along the sum.

The large operand streams through once, unpacked. The small one is copied to scratch as float32.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

from rlens_tvm.backends.blocks import ceil_div, combinations, even_block, imbalance, round_up
from rlens_tvm.backends.cpu.code import Arguments, Code
from rlens_tvm.backends.cpu.templates.epilogue import store_tile
from rlens_tvm.backends.cpu.templates.moves import Block, copy, totals
from rlens_tvm.backends.cpu.templates.product import Product, as_product
from rlens_tvm.backends.cpu.templates.sums import Sums
from rlens_tvm.backends.cpu.templates.tile import LINE_BYTES
from rlens_tvm.backends.template import CpuTemplate, HotLoop, knob
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.ops.workload import Workload

_FEW = 4
_SHORT_ROW = 1024  # bytes. The hardware follows longer ones, and asking for the next hinders it


def _streams_a(p: Product) -> bool:
    return p.n <= _FEW and p.a.column == 1 and (p.m >= p.n or p.b.row != 1)


@dataclass(frozen=True)
class Dot(CpuTemplate[WeightedSum]):
    family = "dot"

    mr: int = knob(8, high=32)  # rows of the large operand in a tile
    mc: int = knob(4096)  # and in a task
    unroll: int = knob(1, high=8)
    prefetch: int = knob(0, low=0, high=2)  # 1: the next tile's rows; 2: further along these

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        p = as_product(workload)
        if p is None or p.bias_per_row or p.picks or workload.is_quantized:
            return False
        if "residual" in (t.name for t in workload.tensors):
            return False
        return _streams_a(p) or (p.m <= _FEW and p.b.row == 1)

    @classmethod
    def space(cls, workload: WeightedSum, target: Target, threads: int) -> Iterator[Self]:
        choices, (many, _) = cls.choices(target), cls(workload, target).sides
        for mr in dict.fromkeys(min(rows, many) for rows in choices["mr"]):
            mc = even_block(many, ceil_div(many, threads), mr)
            for knobs in combinations(unroll=choices["unroll"], prefetch=[0, 1, 2]):
                template = cls(workload, target, mr=mr, mc=mc, **knobs)
                if template.hot_loop.registers <= target.registers + choices["over_limit"]:
                    yield template

    @cached_property
    def product(self) -> Product:
        product = as_product(self.workload)
        assert product is not None
        return product

    @property
    def sides(self) -> tuple[int, int]:
        """The vectors in the large operand and in the small one."""
        p = self.product
        return (p.m, p.n) if _streams_a(p) else (p.n, p.m)

    @property
    def hot_loop(self) -> HotLoop:
        return HotLoop(self.mr * self.sides[1], self.sides[1], self.mr, self.unroll, self.unroll)

    def estimate(self, threads: int) -> float:
        p, (many, few), lanes = self.product, self.sides, self.target.lanes
        step = max(self.mr * few / 2, self.mr + few / 2, 4)
        cycles = ceil_div(many, self.mr) * (ceil_div(p.k, lanes) * step + 2 * self.mr * few + 15)
        row = (p.a if _streams_a(p) else p.b).dtype.size(p.k)
        if many * row * p.batch > self.target.l2_bytes / 2:
            wait = 0.05 if self.prefetch == (row <= _SHORT_ROW) else 0.06
            cycles += many * row * wait * (1 + max(0, self.mr - 8) / 8)
        return p.batch * cycles * imbalance(p.batch * ceil_div(many, self.mc), threads)

    def run(self, code: Code, arguments: Arguments) -> None:
        p, (many, few) = self.product, self.sides
        mc, pitch = round_up(min(self.mc, many), self.mr), round_up(p.k, 16) | 16
        small, blocks = Block(code.scratch(few * pitch), pitch), ceil_div(many, mc)
        with code.share(p.batch * blocks, arguments) as task:
            item, block = code.divide(task, blocks)
            a, b = p.a.block(arguments, item, 0, 0), p.b.block(arguments, item, 0, 0)
            b = Block(b.start, b.column, b.row)
            large, source = (a, b) if _streams_a(p) else (b, a)
            copy(code, small, source, few, p.k)
            for i, rows in code.tiles(many, self.mr, code.minimum(mc, many - block * mc)):
                first = block * mc + i
                corner = (first, 0) if _streams_a(p) else (0, first)
                code.call(
                    f"tile_{rows}",
                    partial(self._tile, code, rows),
                    large._replace(start=large.at(first)),
                    small,
                    p.output(arguments, item, *corner),
                    p.bias(arguments, *corner),
                    work=rows,
                )

    def _tile(
        self, code: Code, rows: int, large: Block, small: Block, out: Block, bias: Block | None
    ) -> None:
        p, few, lanes, act = self.product, self.sides[1], code.lanes, self.workload.act
        every = Sums(code, rows * few)
        sums = [every.cells[i * few :][:few] for i in range(rows)]
        line = LINE_BYTES // large.start.dtype.nbytes
        for start, length in every.along(p.k, lanes * self.unroll):
            for k in range(0, length, lanes):
                held = [code.load(small.at(j, start + k), length - k) for j in range(few)]
                for i, row in enumerate(sums):
                    if self.prefetch and k % line == 0:
                        down, along = (self.mr, 0) if self.prefetch == 1 else (0, 8 * line)
                        code.prefetch(large.at(i + down, start + k + along))
                    value = code.load(large.at(i, start + k), length - k)
                    for cell, vector in zip(row, held, strict=True):
                        code.assign(cell, code.fma(value, vector, cell.value))
        values = [[cell.value for cell in row] for row in sums]
        if not _streams_a(p):
            rows_of_sums = [totals(code, column) for column in zip(*values, strict=True)]
            store_tile(code, rows_of_sums, out, rows, bias, act)
            return
        # The tile's rows of the output lie end to end, so they are stored as one.
        flat = totals(code, list(itertools.chain(*values)))
        if bias is not None:
            each = code.load(bias.start, few)
            for number, first in enumerate(range(0, rows * few, lanes)):
                flat[number] += code.shuffle([each], [(first + i) % few for i in range(lanes)])
        store_tile(code, [flat], out, rows * few, None, act)
