"""float16 products on tensor cores: each warp sums wm x wn fragments of 16 x 16 in float32."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

from rlens_tvm.backends.blocking import combinations
from rlens_tvm.backends.cuda.template import ADDRESSING
from rlens_tvm.backends.cuda.templates.blocked import Blocked, Panel, Place
from rlens_tvm.backends.cuda.templates.product import as_product
from rlens_tvm.backends.template import HotLoop, knob
from rlens_tvm.ir.dtypes import FLOAT16, FLOAT32, DType
from rlens_tvm.ir.gpu import WARP, Launch, generation
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.workload import Workload

if TYPE_CHECKING:
    from rlens_tvm.backends.cuda.grid import Grid
    from rlens_tvm.backends.statements import Index, Pointer

_SIDE = 16
_WORDS = 8  # of a fragment, in each lane
_FINISHED = Panel(_SIDE, _SIDE, FLOAT32, True)  # where a warp lays out one fragment of sums


@dataclass(frozen=True)
class TensorCores(Blocked):
    family = "tensor"

    wm: int = knob(4, high=8)
    wn: int = knob(2, high=8)
    wy: int = knob(2, high=8)  # warps down a block
    wx: int = knob(4, high=8)  # and across it
    wk: int = knob(2, high=8)  # fragments in a slice of the sum
    stages: int = knob(2, low=2, high=6)

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return super().applies(workload) and workload.tensors[0].dtype == FLOAT16

    @classmethod
    def space(cls, workload: Matmul | Conv2d, target: Target, threads: int) -> Iterator[Self]:
        p, choices = as_product(workload), cls.choices(target)
        every = (
            cls(workload, target, wm=wm, wn=wn, wy=wy, wx=wx, **knobs)
            for wm, wn in choices["tiles"]
            for wy, wx in choices["warps"]
            if _SIDE * (wm * wy - 1) < 2 * p.a.rows and _SIDE * (wn * wx - 1) < 2 * p.b.rows
            for knobs in combinations(wk=choices["wk"], stages=choices["stages"])
        )
        # What passes through registers is only ever one slice ahead.
        return cls.launchable(
            t for t in every if t.stages == 2 or any(f.background for f in t.feeds)
        )

    @property
    def obstacle(self) -> str | None:
        if generation(self.target.mcpu) < 70:
            return f"{self.target.mcpu} has no tensor cores; they came with sm_70"
        return super().obstacle

    @property
    def slack(self) -> float:
        return 4.0  # tensor cores cut their sums short instead of rounding them

    @cached_property
    def panels(self) -> tuple[Panel, Panel]:
        p, depth = self.product, _SIDE * self.wk
        return (
            Panel(_SIDE * self.wm * self.wy, depth, FLOAT16, p.a.by_rows),
            Panel(_SIDE * self.wn * self.wx, depth, FLOAT16, p.b.by_rows),
        )

    @property
    def threads(self) -> int:
        return WARP * self.wy * self.wx

    @cached_property
    def launch(self) -> Launch:
        finishing = 4 * _FINISHED.size * self.wy * self.wx
        return Launch(self.blocks, self.threads, max(self.stages * self.stage_bytes, finishing))

    @property
    def hot_loop(self) -> HotLoop:
        # Volta holds each operand twice.
        operands = (self.wm + self.wn) * (_WORDS if generation(self.target.mcpu) < 75 else 4)
        held = operands + self.staging_registers + ADDRESSING
        return HotLoop(_WORDS * self.wm * self.wn, held, operands, 1, self.wk)

    @property
    def block_work(self) -> tuple[float, float]:
        products = self.wm * self.wn * (4 if generation(self.target.mcpu) >= 80 else 8)
        loads = 4 * (self.wm + self.wn)
        step = max(products, loads) + 0.3 * min(products, loads)
        return self.pipeline_work(self.wk * step * self.launch.warps, self.stages)

    def run(self, grid: Grid) -> None:
        place, (a, b) = self.place(grid), self.panels
        y, x = grid.divide(grid.divide(grid.thread, WARP)[0], self.wx)
        top, left = grid.let(y * (_SIDE * self.wm)), grid.let(x * (_SIDE * self.wn))
        sums = grid.registers(_WORDS * self.wm * self.wn, fill=0)
        # The hardware calls the second operand's rows its columns.
        a_order, b_order = "row" if a.by_rows else "col", "col" if b.by_rows else "row"

        def operand(load: str, start: Pointer, panel: Panel, count: int) -> Pointer:
            words = grid.registers(_WORDS * count, DType.INT32)
            with grid.loop(count, unroll=True) as i:
                grid.call(load, words + i * _WORDS, start + panel.offset(i * _SIDE, 0), panel.pitch)
            return words

        def multiply(a_start: Pointer, b_start: Pointer) -> None:
            a_start = grid.pin(a_start + a.offset(top, 0))
            b_start = grid.pin(b_start + b.offset(left, 0))
            with grid.loop(self.wk, unroll=True) as k:
                rows = operand(f"load_a_{a_order}", a_start + a.offset(0, k * _SIDE), a, self.wm)
                columns = operand(f"load_b_{b_order}", b_start + b.offset(0, k * _SIDE), b, self.wn)
                with grid.loop(self.wm, unroll=True) as i, grid.loop(self.wn, unroll=True) as j:
                    fragments = (
                        sums + (i * self.wn + j) * _WORDS,
                        rows + i * _WORDS,
                        columns + j * _WORDS,
                    )
                    grid.call(f"multiply_{a_order}_{b_order}", *fragments)

        self.pipeline(grid, place, self.stages, multiply)
        self._finish(grid, place, sums, top, left)

    def _finish(self, grid: Grid, place: Place, sums: Pointer, top: Index, left: Index) -> None:
        """Only in shared memory does a lane learn which outputs it has."""
        grid.barrier()
        warp, lane = grid.divide(grid.thread, WARP)
        row, half = grid.divide(lane, _SIDE // _WORDS)
        own, values = grid.shared(FLOAT32) + warp * _FINISHED.size, grid.registers(_WORDS)
        with grid.loop(self.wm, unroll=True) as i, grid.loop(self.wn, unroll=True) as j:
            grid.call("store_fragment", own, sums + (i * self.wn + j) * _WORDS, _FINISHED.pitch)
            grid.call("sync_warp")
            for first in range(0, _WORDS, 4):
                grid.move(values + first, own + _FINISHED.offset(row, half * _WORDS + first), 4)
            grid.call("sync_warp")
            corner = top + i * _SIDE + row, left + j * _SIDE + half * _WORDS
            self.store(grid, place, *corner, values, _WORDS)
