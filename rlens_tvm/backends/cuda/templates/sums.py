"""What the templates for matmul and conv2d share: finishing outputs, and splitting their sums.

Blocks that share a sum each write their part to scratch memory. A second kernel adds the parts in
order, so every run gives the same bits, which atomic additions would not.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rlens_tvm.backends.cuda.grid import Grid, Value
from rlens_tvm.backends.cuda.template import GpuTemplate
from rlens_tvm.backends.statements import Index, Pointer
from rlens_tvm.backends.template import Packed
from rlens_tvm.ir.dtypes import FLOAT32, INT32, DType
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.workload import Workload

_SPLITS = 2, 4, 8, 16, 32
_FULL = 4  # blocks on each multiprocessor, past which a split adds nothing
_SHORTEST_PART = 128  # terms


@dataclass(frozen=True)
class Summing(GpuTemplate[Matmul | Conv2d]):
    split = 1  # a knob, in the families that can split a sum

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return isinstance(workload, Matmul | Conv2d)

    @property
    def sum_type(self) -> DType:
        return self.workload.dtype.wide

    @property
    def parts(self) -> int:
        """How many blocks share each sum."""
        return 1

    @classmethod
    def with_splits(cls, templates: Iterable[Any]) -> Iterator[Self]:
        """Adds the splits of each that leaves multiprocessors idle."""
        for t in templates:
            yield t
            room = _FULL * t.gpu.multiprocessors // t.launch.blocks
            for split in _SPLITS:
                if split <= min(room, t.workload.reduction // _SHORTEST_PART):
                    yield replace(t, split=split)

    @property
    def scratch(self) -> Packed:
        size = self.workload.tensors[-1].size
        return Packed(self.parts * size, self.sum_type) if self.parts > 1 else Packed()

    def join(self, grid: Grid) -> None:
        w, at = self.workload, grid.let(grid.block * grid.launch.threads + grid.thread)
        out, total = w.tensors[-1], grid.registers(1, self.sum_type, fill=0)
        channels, *after = out.shape[w.channel_axis :]
        with grid.when(at < out.size):
            with grid.loop(self.parts, unroll=True) as part:
                grid.increase(total, grid.read(grid.scratch + (part * out.size + at)))
            channel = grid.divide(grid.divide(at, math.prod(after))[0], channels)[1]
            self._finish(grid, at, total, 1, lambda _: channel)

    def output(
        self,
        grid: Grid,
        part: Index,
        at: Index,
        sums: Pointer,
        count: int,
        channel: Callable[[Index], Index],
    ) -> None:
        """Of one aligned vector of the output. `channel` gives that of each element."""
        if self.parts > 1:
            grid.copy(grid.scratch + (part * self.workload.tensors[-1].size + at), sums, count)
        else:
            self._finish(grid, at, sums, count, channel)

    def _finish(
        self, grid: Grid, at: Index, sums: Pointer, count: int, channel: Callable[[Index], Index]
    ) -> None:
        w, vector = self.workload, grid.registers(count, self.workload.out)
        named = {tensor.name: p for tensor, p in zip(w.tensors, grid.tensors, strict=True)}
        if w.residual:
            grid.move(vector, named["residual"] + at, count)
        with grid.loop(count, unroll=True) as i:
            value: Value = grid.read(sums + i)
            steps = ["bias", "scale"] if w.requantizes else ["scale", "bias"]
            for name in filter(named.__contains__, steps):
                own = grid.read(named[name] + channel(i))
                value = value + own if name == "bias" else value.astype(FLOAT32) * own
            if w.residual:
                value += grid.read(vector + i)
            if w.act != "none":
                value = grid.apply(w.act, value, gives=INT32 if w.out == INT32 else FLOAT32)
            if w.requantizes:
                zero, ends = grid.read(named["zero_out"]) if w.zero_out else 0, np.iinfo(w.out)
                value = grid.apply("quantize", value, zero, ends.min, ends.max, gives=INT32)
            grid.write(vector + i, value)
        grid.move(named["out"] + at, vector, count)

    def transpose_weights(self, grid: Grid, rows: int, columns: int) -> None:
        """A `pack` for weights that are matrices of that shape, one after another."""
        (source, to), at = grid.tensors, grid.let(grid.block * grid.launch.threads + grid.thread)
        with grid.when(at < self.packed.elements):
            matrix, spot = grid.divide(at, rows * columns)
            column, row = grid.divide(spot, rows)
            grid.move(to + at, source + ((matrix * rows + row) * columns + column), 1)
