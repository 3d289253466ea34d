"""Products on tensor cores: each warp sums wm x wn fragments of 16 x 16, in float32 or int32.

From sm_75 they are read with `ldmatrix` from swizzled panels, for `mma`. Volta has only WMMA,
for which every line must start at a multiple of what a lane holds: 32 bytes, or 8 of int8.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

from rlens_tvm.backends.blocks import combinations
from rlens_tvm.backends.cuda.grid import Grid
from rlens_tvm.backends.cuda.template import ADDRESSING
from rlens_tvm.backends.cuda.templates.blocked import Blocked, Place
from rlens_tvm.backends.cuda.templates.panels import Layout, Panel
from rlens_tvm.backends.cuda.templates.product import Matrix, as_product
from rlens_tvm.backends.statements import Index, Pointer
from rlens_tvm.backends.template import HotLoop, knob
from rlens_tvm.ir.dtypes import BFLOAT16, FLOAT16, INT8, INT32, UINT8
from rlens_tvm.ir.gpu import WARP, Launch, generation
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.workload import Workload

_SIDE = 16
_WORDS = 8  # of a fragment of sums, in each lane
_STEP_BYTES = 32  # of the sum, in one fragment of an operand
_FIRST_GENERATION = {FLOAT16: 70, INT8: 72, UINT8: 75, BFLOAT16: 80}  # by the data's type


@dataclass(frozen=True)
class TensorCores(Blocked):
    family = "tensor"

    wm: int = knob(4, high=8)
    wn: int = knob(2, high=8)
    wy: int = knob(2, high=8)  # warps down a block
    wx: int = knob(4, high=8)  # and across it
    wk: int = knob(2, high=8)  # fragments in a slice of the sum
    stages: int = knob(2, low=2, high=6)
    split: int = knob(1, high=64)  # blocks that share a sum

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return super().applies(workload) and workload.tensors[0].dtype in _FIRST_GENERATION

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
        useful = (t for t in every if t.stages == 2 or any(f.background for f in t.feeds))
        return cls.with_splits(cls.launchable(useful))

    @property
    def obstacle(self) -> str | None:
        arch, dtype = self.target.mcpu, self.workload.data_dtype
        if generation(arch) < (first := _FIRST_GENERATION[dtype]):
            return f"{arch} has no tensor cores for {dtype}; they came with sm_{first}"
        return super().obstacle

    @property
    def slack(self) -> float:
        # Tensor cores cut a float's sums short instead of rounding them.
        return 1.0 if self.workload.is_quantized else 4.0

    @property
    def is_volta(self) -> bool:
        return generation(self.target.mcpu) < 75

    @property
    def sums_pitch(self) -> int:
        """Where a warp lays out one fragment of sums."""
        return 24 if self.is_volta else 20

    @property
    def step(self) -> int:
        return _STEP_BYTES // self.workload.dtype.nbytes

    @property
    def needs_rows(self) -> bool:
        """`ldmatrix` can transpose pairs of bytes, but not single ones."""
        return self.workload.is_quantized and not self.is_volta

    @property
    def transposes_weights(self) -> bool:
        return self.needs_rows and isinstance(self.workload, Matmul) and not self.workload.tb

    @cached_property
    def panels(self) -> tuple[Panel, Panel]:
        def panel(fragments: int, matrix: Matrix) -> Panel:
            dtype, by_rows = self.workload.tensors[matrix.tensor].dtype, matrix.by_rows
            padded = Layout.PADDED_IN_PAIRS if dtype.is_float else Layout.PADDED
            layout = padded if self.is_volta else Layout.SWIZZLED
            shape = _SIDE * fragments, self.step * self.wk
            return Panel(*shape, dtype, by_rows or self.needs_rows, layout)

        return panel(self.wm * self.wy, self.product.a), panel(self.wn * self.wx, self.product.b)

    @property
    def threads(self) -> int:
        return WARP * self.wy * self.wx

    @cached_property
    def launch(self) -> Launch:
        finishing = 4 * _SIDE * self.sums_pitch * self.wy * self.wx
        return Launch(self.blocks, self.threads, max(self.stages * self.stage_bytes, finishing))

    @property
    def hot_loop(self) -> HotLoop:
        # Volta holds each operand twice.
        operands = (self.wm + self.wn) * (_WORDS if self.is_volta else 4)
        held = operands + self.staging_registers + ADDRESSING
        return HotLoop(_WORDS * self.wm * self.wn, held, operands, 1, self.wk)

    @property
    def block_work(self) -> tuple[float, float]:
        arch = generation(self.target.mcpu)
        products = self.wm * self.wn * (8 if arch < 80 else 2.5 if 90 <= arch < 120 else 4)
        loads = 4 * (self.wm + self.wn)
        step = max(products, loads) + 0.3 * min(products, loads)
        return self.pipeline_work(self.wk * step * self.launch.warps, self.stages)

    def run(self, grid: Grid) -> None:
        place = self.place(grid)
        warp, lane = grid.divide(grid.thread, WARP)
        y, x = grid.divide(warp, self.wx)
        corner = grid.let(y * (_SIDE * self.wm)), grid.let(x * (_SIDE * self.wn))
        sums = grid.registers(_WORDS * self.wm * self.wn, self.sum_type, fill=0)
        multiply = self._by_wmma if self.is_volta else partial(self._by_mma, lane)
        self.pipeline(grid, place, self.stages, partial(multiply, grid, sums, corner))
        self._write_out(grid, place, sums, corner)

    def _by_mma(
        self, lane: Index, grid: Grid, sums: Pointer, corner: tuple[Index, Index], *starts: Pointer
    ) -> None:
        # A fragment is four matrices, and eight lanes name the lines of each.
        matrix, line = grid.divide(lane, 8)
        high, low = grid.divide(matrix, 2)
        first_is_data = self.product.a.tensor == 0

        def operand(side: int, count: int, k: int) -> Pointer:
            panel, words = self.panels[side], grid.registers(4 * count, INT32)
            down, along = (high, low) if side else (low, high)
            row, k = corner[side] + down * 8, k * self.step + along * (self.step // 2)
            for i in range(count):
                if panel.by_rows:  # whole fragments further down have the same swizzle
                    at = panel.offset(row + line, k) + i * _SIDE * panel.pitch
                else:
                    at = panel.offset(row + i * _SIDE, k + line)
                load = "load_matrices" if panel.by_rows else "load_transposed"
                grid.call(load, words + 4 * i, starts[side] + at)
            return words

        data = self.workload.data_dtype
        name = f"mma_{data}" if first_is_data or data != UINT8 else "mma_by_uint8"
        for k in range(self.wk):
            rows, columns = operand(0, self.wm, k), operand(1, self.wn, k)
            with grid.loop(self.wm, unroll=True) as i, grid.loop(2 * self.wn, unroll=True) as j:
                grid.call(name, sums + (i * 2 * self.wn + j) * 4, rows + i * 4, columns + j * 2)

    def _by_wmma(
        self, grid: Grid, sums: Pointer, corner: tuple[Index, Index], *starts: Pointer
    ) -> None:
        a, b = self.panels
        # The hardware calls the second operand's rows its columns.
        orders = "row" if a.by_rows else "col", "col" if b.by_rows else "row"

        def operand(side: int, count: int, k: Index) -> Pointer:
            panel, words = self.panels[side], grid.registers(_WORDS * count, INT32)
            with grid.loop(count, unroll=True) as i:
                at = starts[side] + panel.offset(corner[side] + i * _SIDE, k * _SIDE)
                grid.call(f"load_{'ab'[side]}_{orders[side]}", words + i * _WORDS, at, panel.pitch)
            return words

        with grid.loop(a.depth // _SIDE, unroll=True) as k:
            rows, columns = operand(0, self.wm, k), operand(1, self.wn, k)
            with grid.loop(self.wm, unroll=True) as i, grid.loop(self.wn, unroll=True) as j:
                cell, name = sums + (i * self.wn + j) * _WORDS, "multiply_{}_{}".format(*orders)
                grid.call(name, cell, rows + i * _WORDS, columns + j * _WORDS)

    def _write_out(
        self, grid: Grid, place: Place, sums: Pointer, corner: tuple[Index, Index]
    ) -> None:
        """By way of shared memory, each lane gets eight neighbouring outputs."""
        grid.barrier()
        warp, lane = grid.divide(grid.thread, WARP)
        (row, half), (line, pair) = grid.divide(lane, 2), grid.divide(lane, 4)
        pitch = self.sums_pitch
        own = grid.shared(self.sum_type) + warp * (_SIDE * pitch)
        values = grid.registers(_WORDS, self.sum_type)
        with grid.loop(self.wm, unroll=True) as i, grid.loop(self.wn, unroll=True) as j:
            fragment = sums + (i * self.wn + j) * _WORDS
            if self.is_volta:
                grid.call("store_fragment", own, fragment, pitch)
            for n in () if self.is_volta else range(4):
                at = (line + n % 2 * 8) * pitch + n // 2 * 8 + 2 * pair
                grid.move(own + at, fragment + 2 * n, 2)
            grid.call("sync_warp")
            grid.copy(values, own + (row * pitch + half * _WORDS), _WORDS)
            grid.call("sync_warp")
            at = corner[0] + i * _SIDE + row, corner[1] + j * _SIDE + half * _WORDS
            self.store(grid, place, *at, values, _WORDS)
