"""Direct convolution with vectors across output channels. It computes any conv2d.

for each image, band of output rows and group, shared among threads
  stage the band's input                       (padded, widened, channels last)
  for each panel of nv vectors of output channels
    for each run of mr pixels in a row: one register tile over the whole filter
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

from rlens_tvm.backends.blocking import ceil_div, combinations, even_block, imbalance
from rlens_tvm.backends.cpu.templates import image, tile
from rlens_tvm.backends.cpu.templates.epilogue import residual_for, store_tile
from rlens_tvm.backends.cpu.templates.image import Image
from rlens_tvm.backends.cpu.templates.moves import Block, copy, pack_panel
from rlens_tvm.backends.cpu.templates.tile import Ahead, Tile
from rlens_tvm.backends.template import CpuTemplate, HotLoop, Packed, knob
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.workload import Workload

if TYPE_CHECKING:
    from rlens_tvm.backends.cpu.code import Arguments, Code, Index, Pointer


@dataclass(frozen=True)
class Direct(CpuTemplate[Conv2d]):
    family = "direct"

    mr: int = knob(6, high=32)
    nv: int = knob(2, high=16)
    band: int = knob(8)
    unroll: int = knob(1, high=8)
    stage: int = knob(1, low=0, high=1)
    prefetch: int = knob(0, low=0, high=1)

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return isinstance(workload, Conv2d)

    @classmethod
    def space(cls, workload: Conv2d, target: Target, threads: int) -> Iterator[Self]:
        w, choices = workload, cls.choices(target)
        row_bytes = 4 * w.stride[0] * w.W * w.C // w.groups
        bands = [int(target.l2_bytes * part) // row_bytes for part in choices["band_in_l2"]]
        bands += [min(bands[-1], ceil_div(w.OH, threads))]
        for mr, nv in tile.shapes(choices, target, w.OW, w.K // w.groups):
            for knobs in combinations(
                band=[even_block(w.OH, most) for most in bands],
                unroll=choices["unroll"],
                stage=[1] if cls(w, target, stage=0).staged else [0, 1],
                prefetch=[0, 1],
            ):
                yield cls(w, target, mr=mr, nv=nv, **knobs)

    @property
    def nr(self) -> int:
        return self.nv * self.target.lanes

    @property
    def staged(self) -> bool:
        w = self.workload
        return bool(self.stage) or w.padded != (w.H, w.W) or w.dtype.is_narrow

    @property
    def panels(self) -> int:
        """The panels of one group."""
        return ceil_div(self.workload.K // self.workload.groups, self.nr)

    @property
    def hot_loop(self) -> HotLoop:
        return tile.hot_loop(self.mr, self.nv, self.unroll)

    @property
    def packed(self) -> Packed:
        return Packed(self.workload.groups * self.panels * self.workload.reduction * self.nr)

    @property
    def adds_in_place(self) -> bool:
        return True

    def estimate(self, threads: int) -> float:
        w, target, band = self.workload, self.target, min(self.band, self.workload.OH)
        bands, channels = ceil_div(w.OH, band), w.C // w.groups
        step = w.OH * tile.step_cycles(w.OW, w.K // w.groups, self.mr, self.nv, target.lanes)
        cycles = step * (w.reduction * (1 + 0.01 / self.unroll + 0.005 * self.prefetch) + 6)
        panel_bytes = 4 * w.reduction * self.nr
        staged_bytes = 4 * ((band - 1) * w.stride[0] + w.span[0]) * w.W * channels
        if panel_bytes > target.l1_bytes * 0.7:
            cycles *= 1 + 0.2 / self.mr
        if staged_bytes + panel_bytes > target.l2_bytes * 0.7:
            cycles *= 1.1
        if w.cold or panel_bytes * self.panels * w.groups > target.l2_bytes / 2:
            cycles += bands * panel_bytes * self.panels * (0.015 if self.prefetch else 0.04)
        if self.staged:
            cycles += bands * staged_bytes / (2 * min(channels, target.lanes))
        elif w.layout == "nchw" and w.C > 4:
            cycles *= 1.3
        if w.layout == "nchw":
            cycles += 3 * w.OH * w.OW * ceil_div(w.K // w.groups, target.lanes)
        return w.N * w.groups * cycles * imbalance(w.N * bands * w.groups, threads)

    def pack(self, code: Code, arguments: Arguments) -> None:
        """Lays the weights out as [group][panel][r][s][channel][nr]."""
        w, nr = self.workload, self.nr
        filters, channels, taps = w.K // w.groups, w.C // w.groups, w.R * w.S
        turned = code.scratch(w.reduction * nr)
        with code.share(w.groups * self.panels, arguments) as task:
            group, panel = code.divide(task, self.panels)
            first = arguments.tensors[1] + (group * filters + panel * nr) * w.reduction
            for _, width in code.tiles(filters, nr, code.minimum(nr, filters - panel * nr)):
                pack_panel(
                    code, Block(turned, nr), Block(first, 1, w.reduction), w.reduction, width
                )
            with code.loop(taps) as tap:
                to = Block(arguments.packed + (task * taps + tap) * (channels * nr), nr)
                copy(code, to, Block(turned + tap * nr, taps * nr), channels, nr)

    def run(self, code: Code, arguments: Arguments) -> None:
        w, band = self.workload, min(self.band, self.workload.OH)
        bands, filters, channels = ceil_div(w.OH, band), w.K // w.groups, w.C // w.groups
        staging = self.staged and image.claim_band(
            code,
            (band - 1) * w.stride[0] + w.span[0],
            w.padded[1],
            image.pixel_pitch(channels),
        )
        turned = w.layout == "nchw" and image.claim_band(code, band, w.OW, self.nr)
        with code.share(w.N * bands * w.groups, arguments) as task:
            outer, group = code.divide(task, w.groups)
            item, number = code.divide(outer, bands)
            top = number * band
            rows = code.minimum(band, w.OH - top)
            source = image.input_image(w, arguments, item).moved(c=group * channels)
            if staging:
                needed = (rows - 1) * w.stride[0] + w.span[0]
                image.stage(code, w, staging, source, top * w.stride[0], needed, channels)
            source = staging or source.moved(top * w.stride[0])
            for j, width in code.tiles(filters, self.nr):
                channel = group * filters + j
                out = image.output_image(w, arguments, item).moved(top, 0, channel)
                weights = arguments.packed + (group * self.panels * self.nr + j) * w.reduction
                bias = image.channel_bias(arguments, channel)
                self._use_panel(code, arguments, source, weights, turned or out, bias, rows, width)
                if turned:
                    for _, count in code.tiles(w.OH, band, rows):
                        copy(code, out.pixels, turned.pixels, count * w.OW, width)

    def _use_panel(
        self,
        code: Code,
        arguments: Arguments,
        source: Image,
        weights: Pointer,
        out: Image,
        bias: Block | None,
        rows: Index,
        width: int,
    ) -> None:
        w, per_row = self.workload, ceil_div(self.workload.OW, self.mr)
        following = Block(weights + self.nr * w.reduction, self.nr)
        with code.loop(rows) as y:
            for x, pixels in code.tiles(w.OW, self.mr):
                ahead = None
                if self.prefetch:
                    number = y * per_row + code.divide(x, self.mr)[0]
                    tiles = min(self.band, w.OH) * per_row
                    ahead = tile.share_ahead(code, following, self.nr, tiles, number)
                runs = w.OW // self.mr if pixels == self.mr else 1
                panels = w.K // w.groups // self.nr if width == self.nr else 1
                code.call(
                    f"tile_{pixels}x{width}",
                    partial(self._tile, code, pixels, width),
                    source.moved(y * w.stride[0], x * w.stride[1]),
                    weights,
                    out.moved(y, x).pixels,
                    bias,
                    residual_for(arguments, out.moved(y, x).pixels),
                    ahead,
                    work=pixels * runs * width * panels,
                )

    def _tile(
        self,
        code: Code,
        pixels: int,
        width: int,
        source: Image,
        weights: Pointer,
        out: Block,
        bias: Block | None,
        residual: Block | None,
        ahead: Ahead | None,
    ) -> None:
        w, sums = self.workload, Tile(code, pixels, width)
        if residual:
            sums.prefetch(residual)
        channels, tap = w.C // w.groups, source.pixel * w.dilation[1]
        # Where one tap's channels run straight into the next tap's, a filter row is one run.
        step = tap if channels == 1 else source.channel
        runs, length = (1, w.S * channels) if tap == channels * step else (w.S, channels)
        with code.loop(w.R) as r, code.loop(runs) as s:
            first = source.moved(r * w.dilation[0], s * w.dilation[1]).start
            done = (r * runs + s) * (length * self.nr)
            sums.multiply(
                Block(first, source.pixel * w.stride[1], step),
                Block(weights + done, self.nr),
                code.tiles(length, self.unroll),
                ahead=ahead and ahead._replace(start=ahead.start + done),
            )
        store_tile(code, sums.values, out, width, bias, w.act, residual)
