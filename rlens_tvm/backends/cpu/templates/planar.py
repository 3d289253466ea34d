"""Depthwise convolution of NCHW images with vectors along a row, so nothing is transposed.

A tile is mr rows by nv vectors of one channel's output. For each filter column it holds that
column's weights and loads every input row once. Padding is masked or left out of the code.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

from rlens_tvm.backends.blocks import ceil_div, combinations, even_block, imbalance
from rlens_tvm.backends.cpu.code import Arguments, Code, Pointer, Vector
from rlens_tvm.backends.cpu.templates.epilogue import store_tile
from rlens_tvm.backends.cpu.templates.moves import Block
from rlens_tvm.backends.cpu.templates.window import Axis, Run, is_depthwise
from rlens_tvm.backends.template import CpuTemplate, HotLoop, knob
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.workload import Workload

_LARGEST_FILTER = 9  # the whole filter is unrolled, once for each way a tile can meet the edges


@dataclass(frozen=True)
class Planar(CpuTemplate[Conv2d]):
    family = "planar"

    mr: int = knob(4, high=32)
    nv: int = knob(1, high=16)
    prefetch: int = knob(0, low=0, high=1)

    @classmethod
    def applies(cls, w: Workload) -> bool:
        if not (isinstance(w, Conv2d) and is_depthwise(w) and w.layout == "nchw"):
            return False
        small = max(*w.span, *w.pad, *w.trail, w.stride[0]) <= _LARGEST_FILTER
        return small and w.stride[1] <= 2 and not w.is_quantized

    @classmethod
    def space(cls, workload: Conv2d, target: Target, threads: int) -> Iterator[Self]:
        choices, vectors = cls.choices(target), ceil_div(workload.OW, target.lanes)
        for knobs in combinations(
            mr=[even_block(workload.OH, most) for most in choices["mr"]],
            nv=[even_block(vectors, most) for most in choices["nv"]],
            prefetch=[0, 1],
        ):
            template = cls(workload, target, **knobs)
            if template.hot_loop.registers <= target.registers + choices["over_limit"]:
                yield template

    @property
    def hot_loop(self) -> HotLoop:
        w = self.workload
        streamed = Axis.down(w).window(self.mr) * self.nv
        return HotLoop(self.mr * self.nv, w.R * w.stride[1], streamed, w.S, chain=w.R * w.S)

    def estimate(self, threads: int) -> float:
        w, loop = self.workload, self.hot_loop
        column = max(loop.accumulators * w.R / 2, loop.streamed * w.stride[1] + w.R, 4 * w.R)
        tiles = ceil_div(w.OH, self.mr) * ceil_div(w.OW, self.nv * self.target.lanes)
        cycles = tiles * (w.S * column + 1.5 * loop.accumulators + 10)
        return w.N * w.C * cycles * imbalance(w.N * w.C, threads)

    def run(self, code: Code, arguments: Arguments) -> None:
        w, down, across = self.workload, Axis.down(self.workload), Axis.across(self.workload)
        with code.share(w.N * w.C, arguments) as plane:
            channel = code.divide(plane, w.C)[1]
            source = Block(arguments.tensors[0] + plane * (w.H * w.W), w.W)
            out = Block(arguments.tensors[-1] + plane * (w.OH * w.OW), w.OW)
            bias = None if arguments.bias is None else Block(arguments.bias + channel, 0, 0)
            for y, rows, times in down.runs(code, self.mr):
                for x, columns, repeats in across.runs(code, self.nv * code.lanes):
                    code.call(
                        f"tile_{rows}_by_{columns}",
                        partial(self._tile, code, rows, columns),
                        source._replace(start=source.at(down.first(y), across.first(x))),
                        arguments.tensors[1] + channel * w.reduction,
                        out._replace(start=out.at(y, x)),
                        bias,
                        work=times * repeats * rows.outputs * columns.outputs,
                    )

    def _tile(
        self,
        code: Code,
        rows: Run,
        columns: Run,
        source: Block,
        weights: Pointer,
        out: Block,
        bias: Block | None,
    ) -> None:
        w, starts = self.workload, range(0, columns.outputs, code.lanes)
        sums = [[code.constant(0) for _ in starts] for _ in range(rows.outputs)]
        users = Axis.down(w).users(rows)
        if self.prefetch:  # the rows that the tile below adds, and its output
            step, window = self.mr * w.stride[0], Axis.down(w).window(self.mr)
            for y, x in itertools.product(range(step), range(0, columns.outputs * w.stride[1], 16)):
                code.prefetch(source.at(window + y, x))
            for y, x in itertools.product(range(self.mr), range(0, columns.outputs, 16)):
                code.prefetch(out.at(self.mr + y, x))
        # Filter columns that share their loads go together, so that no load stays live for long.
        for _, group in itertools.groupby(range(w.S), lambda s: s * w.dilation[1] // w.stride[1]):
            held = {s: [code.broadcast(weights + (r * w.S + s)) for r in range(w.R)] for s in group}
            for y, (v, x), s in itertools.product(users, enumerate(starts), held):
                first = x * w.stride[1] + s * w.dilation[1]
                value = self._load(code, source.at(y), first, columns.inside)
                for row, r in users[y]:
                    sums[row][v] = code.let(code.fma(value, held[s][r], sums[row][v]))
        store_tile(code, sums, out, columns.outputs, bias, w.act)

    def _load(self, code: Code, row: Pointer, first: int, inside: range) -> Vector:
        """Columns first, first + stride, ... of a row, with zeros where they are not `inside`."""
        stride, lanes = self.workload.stride[1], code.lanes
        phase = first % stride  # neighbouring taps then share their loads
        starts = range(first - phase, first - phase + stride * lanes, lanes)
        loaded = [code.load(row + x, inside.stop - x, skip=inside.start - x) for x in starts]
        return (
            code.shuffle(loaded, range(phase, stride * lanes, stride)) if stride > 1 else loaded[0]
        )
