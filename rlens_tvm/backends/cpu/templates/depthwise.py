"""Depthwise convolution with vectors across channels.

A tile is a run of mr pixels by nv vectors. For each filter row it holds that row's weights and
loads every input pixel once. Padding is free: taps outside the image are left out of the code.

int8 is summed in float32 too, which is exact while a sum stays under 2**24.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

from rlens_tvm.backends.blocks import ceil_div, combinations, even_block, imbalance, round_up
from rlens_tvm.backends.cpu.code import Arguments, Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.templates import image
from rlens_tvm.backends.cpu.templates.epilogue import Quantization, clipped, store_tile
from rlens_tvm.backends.cpu.templates.image import Image
from rlens_tvm.backends.cpu.templates.moves import Block, copy, pack_panel
from rlens_tvm.backends.cpu.templates.tile import LINE_BYTES, WAY_BYTES, WAYS
from rlens_tvm.backends.cpu.templates.window import Axis, Run, is_depthwise
from rlens_tvm.backends.template import CpuTemplate, HotLoop, Packed, knob
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.workload import Workload

_EXACT_TAPS = 2**24 // 255**2
_MISS_CYCLES = 4  # for a line from L2
_FOLLOWED = 9  # the pixels of a row that the hardware fetches ahead from L3, side by side


@dataclass(frozen=True)
class Depthwise(CpuTemplate[Conv2d]):
    family = "depthwise"

    mr: int = knob(7, high=32)
    nv: int = knob(1, high=8)
    band: int = knob(1)

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        exact = not workload.is_quantized or workload.reduction <= _EXACT_TAPS
        return isinstance(workload, Conv2d) and is_depthwise(workload) and exact

    @classmethod
    def space(cls, workload: Conv2d, target: Target, threads: int) -> Iterator[Self]:
        w, choices = workload, cls.choices(target)
        bands = choices["band"] if w.layout == "nchw" else [1]  # nothing else is staged
        for knobs in combinations(
            mr=[even_block(w.OW, most) for most in choices["mr"]],
            nv=[min(nv, ceil_div(w.C, target.lanes)) for nv in choices["nv"]],
            band=[even_block(w.OH, min(most, ceil_div(w.OH, threads))) for most in bands],
        ):
            template = cls(w, target, **knobs)
            staged = 4 * template.band * w.stride[0] * w.W * template.nr * (w.layout == "nchw")
            if template.band > 1 and staged > target.l2_bytes:
                continue
            if template.hot_loop.registers <= target.registers + choices["over_limit"]:
                yield template

    @property
    def nr(self) -> int:
        return self.nv * self.target.lanes

    @property
    def hot_loop(self) -> HotLoop:
        window = Axis.across(self.workload).window(self.mr)
        held = self.workload.S + self.workload.zero_a + self.workload.zero_b * self.nv
        return HotLoop(
            self.mr * self.nv, held, window, self.nv, chain=self.workload.S, in_order=True
        )

    @property
    def packed(self) -> Packed:
        return Packed(round_up(self.workload.C, self.nr) * self.workload.reduction)

    def estimate(self, threads: int) -> float:
        w, band, lanes = self.workload, min(self.band, self.workload.OH), self.target.lanes
        window = min(Axis.across(self.workload).window(self.mr), self.mr * w.S, w.W)
        row = max(self.mr * w.S / 2, window + w.S, 4 * w.S / self.nv)
        sets = WAY_BYTES // math.gcd(w.data_dtype.size(w.C), WAY_BYTES)
        if w.layout == "nhwc" and min(w.R, 3) * window + self.mr > WAYS * sets:
            # The tile's pixels push each other out of L1, so each line should be used up at once.
            row += _MISS_CYCLES * window * max(1 / self.nv, w.data_dtype.size(lanes) / LINE_BYTES)
        tile = w.R * row + self.mr + 12 / self.nv
        nbytes = w.tensors[0].nbytes + w.tensors[-1].nbytes
        if w.layout == "nhwc" and nbytes > 2 * self.target.l2_bytes:
            tile += 2 * w.stride[0] * max(0, window - _FOLLOWED)
        cycles = w.OH * ceil_div(w.OW, self.mr) * tile
        staged = ((band - 1) * w.stride[0] + w.span[0]) * w.W * ceil_div(w.OH, band)
        if w.layout == "nchw":
            cycles += 3 * (staged + w.OH * w.OW)
        share = imbalance(w.N * ceil_div(w.OH, band), threads)
        return w.N * ceil_div(w.C, lanes) * cycles * share

    def pack(self, code: Code, arguments: Arguments) -> None:
        """Lays the weights out as [panel][r][s][nr]."""
        w, nr = self.workload, self.nr
        with code.share(ceil_div(w.C, nr), arguments) as panel:
            before = panel * (nr * w.reduction)
            source = Block(arguments.tensors[1] + before, 1, w.reduction)
            for _, width in code.tiles(w.C, nr, code.minimum(nr, w.C - panel * nr)):
                pack_panel(code, Block(arguments.packed + before, nr), source, w.reduction, width)

    def run(self, code: Code, arguments: Arguments) -> None:
        w, band = self.workload, min(self.band, self.workload.OH)
        bands, turn = ceil_div(w.OH, band), w.layout == "nchw"
        reach = (band - 1) * w.stride[0] + w.span[0]
        staging = turn and image.claim_band(code, min(reach, w.H), w.W, self.nr)
        turned = image.claim_turned(code, w, band, self.nr)
        with code.share(w.N * bands, arguments) as task:
            item, number = code.divide(task, bands)
            top = number * band
            rows = code.minimum(band, w.OH - top)
            for j, width in code.tiles(w.C, self.nr if turn else w.C):
                source = image.input_image(w, arguments, item).moved(c=j)
                out = image.output_image(w, arguments, item).moved(top, 0, j)
                if staging:
                    count = min(reach, w.H)
                    first = code.minimum(code.maximum(top * w.stride[0] - w.pad[0], 0), w.H - count)
                    copy(code, staging.pixels, source.moved(first).pixels, count * w.W, width)
                    source = staging.moved(-first)
                weights, bias = arguments.packed + j * w.reduction, image.channel_bias(arguments, j)
                coding = Quantization.at(arguments, j)
                with code.loop(rows) as y:
                    line = (turned or out).moved(y)
                    self._row(code, source, weights, line, bias, coding, top + y, width)
                if turned:
                    for _, count in code.tiles(w.OH, band, rows):
                        copy(code, out.pixels, turned.pixels, count * w.OW, width)

    def _row(
        self,
        code: Code,
        source: Image,
        weights: Pointer,
        out: Image,
        bias: Block | None,
        coding: Quantization,
        y: Index,
        width: int,
    ) -> None:
        w, across = self.workload, Axis.across(self.workload)
        first, filter_rows = image.filter_rows(code, w, y)
        top = Axis.down(w).first(y) + first * w.dilation[0]
        for x, run, repeats in across.runs(code, self.mr):
            code.call(
                f"tile_{run}_by_{width}",
                partial(self._tiles, code, run, width),
                source.moved(top, across.first(x)),
                weights + first * (w.S * self.nr),
                out.moved(x=x).pixels,
                bias,
                coding,
                filter_rows,
                work=repeats * run.outputs * width,
            )

    def _tiles(
        self,
        code: Code,
        run: Run,
        channels: int,
        source: Image,
        weights: Pointer,
        out: Block,
        bias: Block | None,
        coding: Quantization,
        filter_rows: Index,
    ) -> None:
        """All the channels of a run, so that each cache line is met once."""
        w = self.workload
        for j, width in code.tiles(channels, self.nr):
            own = out._replace(start=out.at(0, j)), bias and bias._replace(start=bias.at(0, j))
            operands = source.moved(c=j), weights + j * w.reduction, *own, coding.moved(j)
            self._tile(code, run, width, *operands, filter_rows)

    def _tile(
        self,
        code: Code,
        run: Run,
        width: int,
        source: Image,
        weights: Pointer,
        out: Block,
        bias: Block | None,
        coding: Quantization,
        filter_rows: Index,
    ) -> None:
        w, channels = self.workload, range(0, width, code.lanes)
        sums = [[code.cell(code.constant(0)) for _ in channels] for _ in range(run.outputs)]
        users = Axis.across(w).users(run)
        with code.loop(filter_rows) as r:
            taps = Block(weights + r * (w.S * self.nr), self.nr)
            line = source.moved(r * w.dilation[0])
            for v, c in enumerate(channels):
                zero_a = coding.zero_a and code.broadcast(coding.zero_a)
                zero_b = coding.zero_b and code.load(coding.zero_b + c, width - c)
                held = [code.load(taps.at(s, c)) for s in range(w.S)]
                held = [_centred(code, clipped(code, x) if w.clip_b else x, zero_b) for x in held]
                for column, pairs in users.items():
                    value = code.load(line.moved(0, column, c).start, width - c)
                    value = _centred(code, value, zero_a)
                    for pixel, s in pairs:
                        code.assign(sums[pixel][v], code.fma(value, held[s], sums[pixel][v].value))
        finish = code.as_integer if w.is_quantized else code.as_float
        values = [[finish(cell.value) for cell in row] for row in sums]
        store_tile(code, values, out, width, bias, w.act, None, coding)


def _centred(code: Code, value: Vector, zero: Vector) -> Vector:
    value = code.as_float(value)
    return code.let(value if zero is None else value - code.as_float(zero))
