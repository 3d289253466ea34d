"""Softmax over rows, in three passes that stay in cache: maximum, exponentials, scaling.

Its gradient takes two.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

from rlens_tvm.backends.blocks import ceil_div, combinations, imbalance
from rlens_tvm.backends.cpu.code import Arguments, Code, Index
from rlens_tvm.backends.cpu.templates.epilogue import decay
from rlens_tvm.backends.cpu.templates.moves import Block, across
from rlens_tvm.backends.cpu.templates.sums import Sums
from rlens_tvm.backends.template import CpuTemplate, HotLoop, knob
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.softmax import Softmax
from rlens_tvm.ops.workload import Workload

_CONSTANTS = 9  # that the exponential keeps in registers


@dataclass(frozen=True)
class Rows(CpuTemplate[Softmax]):
    family = "rows"

    mr: int = knob(2, high=16)  # rows at a time, to hide the latency of their reductions
    unroll: int = knob(1, high=8)

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return isinstance(workload, Softmax)

    @classmethod
    def space(cls, workload: Softmax, target: Target, threads: int) -> Iterator[Self]:
        choices = cls.choices(target)
        rows = [min(mr, workload.M) for mr in choices["mr"]]
        for knobs in combinations(mr=rows, unroll=choices["unroll"]):
            yield cls(workload, target, **knobs)

    @property
    def hot_loop(self) -> HotLoop:
        return HotLoop(
            self.mr,
            0 if self.workload.backward else self.mr + _CONSTANTS,
            self.mr,
            self.unroll,
            self.unroll,
        )

    def estimate(self, threads: int) -> float:
        w = self.workload
        each = 8 + 0.25 * max(0, self.mr - 2)  # more rows at once crowd the cache
        cycles = w.M * (each * ceil_div(w.N, self.target.lanes) + 10 + 60 / self.mr)
        return cycles * imbalance(ceil_div(w.M, self.mr), threads)

    def run(self, code: Code, arguments: Arguments) -> None:
        w = self.workload
        with code.share(ceil_div(w.M, self.mr), arguments) as task:
            first = task * self.mr
            blocks = [Block(tensor + first * w.N, w.N) for tensor in arguments.tensors]
            for _, rows in code.tiles(w.M, self.mr, code.minimum(self.mr, w.M - first)):
                body = partial(self._backward if w.backward else self._forward, code, rows)
                code.call(f"tile_{rows}", body, *blocks, work=rows)

    def _vectors(
        self, code: Code, rows: int, sums: Sums | None = None
    ) -> Iterator[tuple[int, Index, int]]:
        steps = sums.along if sums else code.tiles
        for start, length in steps(self.workload.N, code.lanes * self.unroll):
            for column in range(0, length, code.lanes):
                yield from ((row, start + column, length - column) for row in range(rows))

    def _backward(self, code: Code, rows: int, softmax: Block, gradient: Block, out: Block) -> None:
        sums = Sums(code, rows)
        for row, column, count in self._vectors(code, rows, sums):
            y, dy = (code.load(side.at(row, column), count) for side in (softmax, gradient))
            code.assign(sums.cells[row], code.fma(y, dy, sums.cells[row].value))
        totals = [across(code, operator.add, value) for value in sums.values]
        for row, column, count in self._vectors(code, rows):
            y, dy = (code.load(side.at(row, column), count) for side in (softmax, gradient))
            code.store(out.at(row, column), y * (dy - totals[row]), count)

    def _forward(self, code: Code, rows: int, source: Block, out: Block) -> None:
        lowest, zero = code.constant(-math.inf), code.constant(0)
        peaks = [code.cell(lowest) for _ in range(rows)]
        for row, column, count in self._vectors(code, rows):
            value = code.first_lanes(code.load(source.at(row, column), count), count, lowest)
            code.assign(peaks[row], code.maximum(peaks[row].value, value))
        shifts = [across(code, code.maximum, peak.value) for peak in peaks]

        sums = Sums(code, rows)
        for row, column, count in self._vectors(code, rows, sums):
            shifted = code.load(source.at(row, column), count) - shifts[row]
            value = decay(code, shifted * code.constant(math.log2(math.e)))
            value = code.let(code.first_lanes(value, count, zero))
            code.store(out.at(row, column), value, count)
            code.assign(sums.cells[row], sums.cells[row].value + value)

        scales = [code.let(code.constant(1) / across(code, operator.add, s)) for s in sums.values]
        for row, column, count in self._vectors(code, rows):
            at = out.at(row, column)
            code.store(at, code.load(at, count) * scales[row], count)
