"""Products on the ordinary units: each thread sums a tile of tm x tn outputs in registers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from rlens_tvm.backends.blocks import combinations
from rlens_tvm.backends.cuda.grid import Grid
from rlens_tvm.backends.cuda.template import ADDRESSING
from rlens_tvm.backends.cuda.templates.blocked import Blocked
from rlens_tvm.backends.cuda.templates.panels import Layout, Panel
from rlens_tvm.backends.cuda.templates.product import Matrix, as_product
from rlens_tvm.backends.statements import Index, Pointer
from rlens_tvm.backends.template import HotLoop, knob
from rlens_tvm.ir.gpu import WARP, Launch
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul

_WARP_DOWN, _WARP_ACROSS = 4, 8  # the shape in which a warp reads least from shared memory


@dataclass(frozen=True)
class Tiled(Blocked):
    family = "tiled"

    tm: int = knob(8, high=16)
    tn: int = knob(8, high=16)
    ty: int = knob(16, high=64)  # threads down a block
    tx: int = knob(16, high=64)  # and across it
    bk: int = knob(8, high=64)
    stages: int = knob(2, low=2, high=4)
    split: int = knob(1, high=64)  # blocks that share a sum

    @classmethod
    def space(cls, workload: Matmul | Conv2d, target: Target, threads: int) -> Iterator[Self]:
        p, choices = as_product(workload), cls.choices(target)
        every = cls.launchable(
            cls(workload, target, tm=tm, tn=tn, ty=ty, tx=tx, **knobs)
            for tm, tn in choices["tiles"]
            for ty, tx in choices["threads"]
            if (tm == 1 or tm * ty < 2 * p.a.rows) and (tn == 1 or tn * tx < 2 * p.b.rows)
            for knobs in combinations(bk=choices["bk"], stages=choices["stages"])
        )
        return cls.with_splits(every)

    @cached_property
    def panels(self) -> tuple[Panel, Panel]:
        def panel(rows: int, matrix: Matrix) -> Panel:
            layout = Layout.PADDED if matrix.by_rows else Layout.DENSE
            return Panel(rows, self.bk, self.sum_type, False, layout)

        return panel(self.tm * self.ty, self.product.a), panel(self.tn * self.tx, self.product.b)

    @property
    def has_compact_warps(self) -> bool:
        return not (self.ty % _WARP_DOWN or self.tx % _WARP_ACROSS)

    @property
    def may_be_default(self) -> bool:
        """NVRTC may split a vector load, and a long warp's pieces would then share banks."""
        along_warp = self.tm if self.tx < self.ty else self.tn
        return super().may_be_default and (self.has_compact_warps or along_warp == 1)

    @property
    def threads(self) -> int:
        return self.ty * self.tx

    @cached_property
    def launch(self) -> Launch:
        return Launch(self.blocks, self.threads, self.stages * self.stage_bytes)

    @property
    def hot_loop(self) -> HotLoop:
        operands, staging = self.tm + self.tn, self.staging_registers
        return HotLoop(self.tm * self.tn, operands + staging + ADDRESSING, operands, 1, self.bk)

    @property
    def block_work(self) -> tuple[float, float]:
        loads = sum(count // math.gcd(count, 4) for count in (self.tm, self.tn))
        step = max((self.tm * self.tn + loads) / 4, 1.5 * loads) + 0.3 * loads
        return self.pipeline_work(self.bk * step * self.launch.warps, self.stages)

    def run(self, grid: Grid) -> None:
        place, (y, x), (a, b) = self.place(grid), self._position(grid), self.panels
        sums = grid.registers(self.tm * self.tn, self.sum_type, fill=0)
        # A thread's rows and columns come in groups of one vector, with its neighbours' between.
        high, wide = math.gcd(self.tm, 4), math.gcd(self.tn, 4)

        def operand(start: Pointer, count: int, width: int, threads: int) -> Pointer:
            values = grid.registers(count, self.sum_type)
            with grid.loop(count // width, unroll=True) as group:
                grid.move(values + group * width, start + group * (threads * width), width)
            return values

        def multiply(a_start: Pointer, b_start: Pointer) -> None:
            a_start, b_start = grid.pin(a_start + y * high), grid.pin(b_start + x * wide)
            with grid.loop(self.bk, unroll=True) as k:
                left = operand(a_start + k * a.pitch, self.tm, high, self.ty)
                right = operand(b_start + k * b.pitch, self.tn, wide, self.tx)
                with grid.loop(self.tm, unroll=True) as i, grid.loop(self.tn, unroll=True) as j:
                    grid.multiply_add(sums + (i * self.tn + j), left + i, right + j)

        self.pipeline(grid, place, self.stages, multiply)
        with grid.loop(self.tm, unroll=True) as i, grid.loop(self.tn // wide, unroll=True) as group:
            above, within = grid.divide(i, high)
            row, column = (above * self.ty + y) * high + within, (group * self.tx + x) * wide
            self.store(grid, place, row, column, sums + (i * self.tn + group * wide), wide)

    def _position(self, grid: Grid) -> tuple[Index, Index]:
        if not self.has_compact_warps:
            return grid.divide(grid.thread, self.tx)
        warp, lane = grid.divide(grid.thread, WARP)
        down, across = grid.divide(warp, self.tx // _WARP_ACROSS)
        y, x = grid.divide(lane, _WARP_ACROSS)
        return grid.let(down * _WARP_DOWN + y), grid.let(across * _WARP_ACROSS + x)
