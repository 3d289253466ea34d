"""Softmax and its gradient, with a power of two of threads on each row."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

from rlens_tvm.backends.blocks import ceil_div, combinations, round_up
from rlens_tvm.backends.cuda.grid import Grid, Value
from rlens_tvm.backends.cuda.template import GpuTemplate
from rlens_tvm.backends.statements import Index, Pointer
from rlens_tvm.backends.template import HotLoop, knob
from rlens_tvm.ir.dtypes import FLOAT32
from rlens_tvm.ir.gpu import WARP, Launch
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.softmax import Softmax
from rlens_tvm.ops.workload import Workload

_MOST_HELD = 128  # values of a row in one thread


@dataclass(frozen=True)
class Lanes(GpuTemplate[Softmax]):
    family = "lanes"

    tx: int = knob(32, high=1024)  # threads on a row, rounded down to a power of two
    ty: int = knob(4, high=1024)  # rows in a block, rounded up to whole warps
    hold: int = knob(1, low=0, high=1)  # keep a row that is short enough in registers

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return isinstance(workload, Softmax)

    @classmethod
    def space(cls, workload: Softmax, target: Target, threads: int) -> Iterator[Self]:
        choices = cls.choices(target)
        every = (
            cls(workload, target, tx=k["tx"], ty=max(1, k["block"] // k["tx"]), hold=k["hold"])
            for k in combinations(tx=choices["tx"], block=choices["block"], hold=[0, 1])
            if k["tx"] < 2 * workload.N
        )
        return cls.launchable(template for template in every if template.holds == template.hold)

    @property
    def lanes(self) -> int:
        return 1 << self.tx.bit_length() - 1

    @property
    def width(self) -> int:
        return math.gcd(self.workload.N, 4)

    @property
    def turns(self) -> int:
        return ceil_div(self.workload.N, self.lanes * self.width)

    @property
    def holds(self) -> bool:
        return bool(self.hold) and self.turns * self.width <= _MOST_HELD

    @cached_property
    def launch(self) -> Launch:
        threads = round_up(self.lanes * self.ty, WARP)
        shared_bytes = 2 * 4 * threads // WARP * (self.lanes > WARP)  # for two reductions
        return Launch(ceil_div(self.workload.M, threads // self.lanes), threads, shared_bytes)

    @property
    def hot_loop(self) -> HotLoop:
        values = self.width * (self.turns if self.holds else 1) * (1 + self.workload.backward)
        return HotLoop(values, 16, self.width, 1, self.turns if self.holds else 1)

    @property
    def block_work(self) -> tuple[float, float]:
        each = self.turns * (self.width * (16 if self.holds else 30) + 6)
        reducing = 6 * self.lanes.bit_length() + 30 * (self.lanes > WARP)
        return (each + reducing + 20) * self.launch.warps / 4, 1 if self.holds else self.turns

    def run(self, grid: Grid) -> None:
        row = _Row(self, grid)
        total, held = grid.registers(1, fill=0), self.holds
        if self.workload.backward:
            for y, dy in row.values(fetch=True):
                grid.write(total, grid.apply("fmaf", *map(grid.read, (y, dy, total))))
            dot = row.reduce(total, operator.add, 0)
            for y, dy in row.values(fetch=not held, store=True):
                grid.write(y, grid.read(y) * (grid.read(dy) - dot))
            return
        larger, peak = partial(grid.apply, "fmaxf"), grid.registers(1, fill=-math.inf)
        for (x,) in row.values(fetch=True):
            grid.write(peak, larger(grid.read(peak), grid.read(x)))
        shift = row.reduce(peak, larger, 0)
        for (x,) in row.values(fetch=not held):
            grid.write(x, grid.apply("expf", grid.read(x) - shift))
            grid.increase(total, grid.read(x))
        scale = grid.let(grid.constant(1) / row.reduce(total, operator.add, 1))
        for (x,) in row.values(fetch=not held, store=True):
            grid.write(
                x, (grid.read(x) if held else grid.apply("expf", grid.read(x) - shift)) * scale
            )


class _Row:
    """One thread's part of a row. Threads past the last row still take part in reductions."""

    def __init__(self, template: Lanes, grid: Grid) -> None:
        self._t, self._grid = template, grid
        self._y, self._x = grid.divide(grid.thread, template.lanes)
        self._row = grid.let(grid.block * (grid.launch.threads // template.lanes) + self._y)
        count = template.width * (template.turns if template.holds else 1)
        self._held = [grid.registers(count) for _ in grid.tensors[:-1]]

    def values(self, *, fetch: bool, store: bool = False) -> Iterator[list[Pointer]]:
        """Yields each input's element, inside a loop. It stores what is left in the first."""
        t, grid, w = self._t, self._grid, self._t.workload
        with grid.loop(t.turns, unroll=t.holds) as turn:
            column = grid.let((turn * t.lanes + self._x) * t.width)
            whole = w.N % (t.lanes * t.width) == 0
            with grid.when(grid.all(self._row < w.M, whole or column < w.N)):
                at: Index = self._row * w.N + column
                slots = [held + (turn * t.width if t.holds else 0) for held in self._held]
                for slot, tensor in zip(slots if fetch else (), grid.tensors, strict=False):
                    grid.move(slot, tensor + at, t.width)
                with grid.loop(t.width, unroll=True) as i:
                    yield [slot + i for slot in slots]
                if store:
                    grid.move(grid.tensors[-1] + at, slots[0], t.width)

    def reduce(self, cell: Pointer, combine: Callable[[Value, Value], Value], number: int) -> Value:
        """Each reduction has a `number` and shared memory of its own, so one barrier will do."""
        grid, lanes = self._grid, self._t.lanes

        def across(value: Value, count: int) -> Value:
            for power in range(count.bit_length() - 1):
                value = grid.let(combine(value, grid.apply("exchange", value, 1 << power)))
            return value

        value = across(grid.let(grid.read(cell)), min(lanes, WARP))
        if lanes <= WARP:
            return value
        warps = lanes // WARP
        parts = grid.shared(FLOAT32) + (number * grid.launch.warps + self._y * warps)
        warp, lane = grid.divide(self._x, WARP)
        with grid.when(lane == 0):
            grid.write(parts + warp, value)
        grid.barrier()
        return across(grid.let(grid.read(parts + grid.divide(lane, warps)[1])), warps)
