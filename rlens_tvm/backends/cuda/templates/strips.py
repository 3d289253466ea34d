"""Depthwise convolution. Each thread sums a strip of outputs, one above another.

It loads each input of the strip once for all the outputs that use it. Neighbouring threads take
what lies next in memory, which is channels or columns, and the cache serves their overlap.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from rlens_tvm.backends.blocks import ceil_div, combinations
from rlens_tvm.backends.cuda.grid import Grid
from rlens_tvm.backends.cuda.template import ADDRESSING, L2_BYTES_A_CYCLE
from rlens_tvm.backends.cuda.templates.product import within
from rlens_tvm.backends.cuda.templates.sums import Summing
from rlens_tvm.backends.statements import Index
from rlens_tvm.backends.template import HotLoop, Packed, knob
from rlens_tvm.ir.gpu import VECTOR_BYTES, Launch
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.workload import Workload

_TALLEST = 16  # filter; its rows are unrolled


@dataclass(frozen=True)
class Strips(Summing):
    family = "strips"

    workload: Conv2d
    th: int = knob(4, high=16)  # rows in a strip
    tc: int = knob(4, high=16)  # its channels, as far as they make a vector
    block: int = knob(128, low=32, high=1024)

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        w = workload
        return isinstance(w, Conv2d) and w.groups == w.C and w.R <= _TALLEST

    @classmethod
    def space(cls, workload: Matmul | Conv2d, target: Target, threads: int) -> Iterator[Self]:
        assert isinstance(workload, Conv2d)
        every = (cls(workload, target, **knobs) for knobs in combinations(**cls.choices(target)))
        return cls.launchable(t for t in every if t.width == t.tc and t.th < 2 * workload.OH)

    @property
    def width(self) -> int:
        w = self.workload
        most = VECTOR_BYTES // max(w.dtype.nbytes, w.out.nbytes)
        return math.gcd(self.tc, w.C, most) if w.layout == "nhwc" and w.K == w.C else 1

    @property
    def packed(self) -> Packed:
        """As [R, S, K], where neighbouring threads have different channels."""
        w = self.workload
        return Packed(w.tensors[1].size, w.dtype) if w.layout == "nhwc" else Packed()

    @property
    def _extents(self) -> dict[str, int]:
        """What tells one thread from another, the fastest first."""
        w = self.workload
        sizes = {"x": w.OW, "y": ceil_div(w.OH, self.th), "c": w.K // self.width, "n": w.N}
        return {name: sizes[name] for name in ("cxyn" if w.layout == "nhwc" else "xycn")}

    @property
    def _uses(self) -> dict[int, list[tuple[int, int]]]:
        """For each input row of a strip, the output rows and the filter rows that need it."""
        w, uses = self.workload, dict[int, list[tuple[int, int]]]()
        for i in range(self.th):
            for r in range(w.R):
                uses.setdefault(i * w.stride[0] + r * w.dilation[0], []).append((i, r))
        return uses

    @cached_property
    def launch(self) -> Launch:
        return Launch(ceil_div(math.prod(self._extents.values()), self.block), self.block)

    @property
    def hot_loop(self) -> HotLoop:
        w = self.workload
        loaded = len(self._uses) * ceil_div(self.width * w.dtype.nbytes, 4)
        return HotLoop(self.th * self.width, w.R * self.width + loaded + ADDRESSING, loaded, 1, w.R)

    @property
    def block_work(self) -> tuple[float, float]:
        w, loads = self.workload, len(self._uses) + self.workload.R
        each = w.S * (self.width * (self.th * w.R + loads * w.is_narrow) + 4 * loads) + 60
        moved = self.width * (len(self._uses) * w.dtype.nbytes + self.th * w.out.nbytes)
        issue, fetching = each * self.launch.warps / 4, moved * self.block / L2_BYTES_A_CYCLE
        return max(issue, fetching) + 0.3 * min(issue, fetching), w.S

    def pack(self, grid: Grid) -> None:
        self.transpose_weights(grid, self.workload.K, self.workload.reduction)

    def run(self, grid: Grid) -> None:
        w, width, (image, weights, *_) = self.workload, self.width, grid.tensors
        rest = number = grid.let(grid.block * self.block + grid.thread)
        at: dict[str, Index] = {}
        for name, extent in self._extents.items():
            rest, at[name] = grid.divide(rest, extent)
        top, channel = grid.let(at["y"] * self.th), grid.let(at["c"] * width)
        source = grid.divide(channel, w.K // w.C)[0]

        def offset(c: Index, y: Index, x: Index, channels: int, height: int, across: int) -> Index:
            if w.layout == "nhwc":
                return ((at["n"] * height + y) * across + x) * channels + c
            return ((at["n"] * channels + c) * height + y) * across + x

        with grid.when(within(number, math.prod(self._extents.values()), self.block)):
            sums = grid.registers(self.th * width, self.sum_type, fill=0)
            taps, pixel = grid.registers(w.R * width, w.dtype), grid.registers(width, image.dtype)
            with grid.loop(w.S) as s:
                x = grid.let(at["x"] * w.stride[1] + s * w.dilation[1] - w.pad[1])
                for r in range(w.R):
                    tap = r * w.S + s
                    own = (
                        tap * w.K + channel if self.packed.elements else channel * w.reduction + tap
                    )
                    grid.move(taps + r * width, weights + own, width)
                for row, uses in sorted(self._uses.items()):
                    y = grid.let(top * w.stride[0] + (row - w.pad[0]))
                    inside = grid.all(row >= w.pad[0] or y >= 0, y < w.H, x >= 0, x < w.W)
                    grid.move(pixel, image + offset(source, y, x, w.C, w.H, w.W), width, inside)
                    for i, r in uses:
                        with grid.loop(width, unroll=True) as c:
                            grid.multiply_add(
                                sums + (i * width + c), pixel + c, taps + (r * width + c)
                            )
            for i in range(self.th):
                with grid.when(within(top + i, w.OH, self.th)):
                    to = offset(channel, top + i, at["x"], w.K, w.OH, w.OW)
                    self.output(grid, 0, to, sums + i * width, width, lambda c: channel + c)
