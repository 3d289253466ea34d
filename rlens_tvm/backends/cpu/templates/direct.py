"""Direct convolution with vectors across output channels. It computes any conv2d.

for each part of the output channels, image, band of output rows and group, shared among threads
  stage the band's input                       (padded, widened, channels last)
  for each panel of nv vectors of output channels
    for each run of mr pixels in a row: one register tile over the whole filter
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from rlens_tvm.backends.blocks import ceil_div, combinations, even_block, imbalance, round_up
from rlens_tvm.backends.cpu.code import Arguments, Code, Index
from rlens_tvm.backends.cpu.templates import image, tile
from rlens_tvm.backends.cpu.templates.epilogue import Quantization, residual_for, store_tile
from rlens_tvm.backends.cpu.templates.image import Image
from rlens_tvm.backends.cpu.templates.microkernel import Microkernel, Packs
from rlens_tvm.backends.cpu.templates.moves import Block, clear, copy, pack_panel
from rlens_tvm.backends.cpu.templates.tile import Ahead
from rlens_tvm.backends.cpu.templates.tiled import Tiled
from rlens_tvm.backends.cpu.templates.window import Axis, Run
from rlens_tvm.backends.template import Packed, knob
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.workload import Workload

_WIDEST_SKIP = 8  # each way that a tile can meet the padding is a function of its own


class _Site(NamedTuple):
    """Where one register tile reads and writes."""

    source: Image
    weights: Block
    out: Block
    bias: Block | None
    residual: Block | None
    ahead: Ahead | None
    quantization: Quantization
    held: Block | None  # the earlier parts of a long sum


@dataclass(frozen=True)
class Direct(Tiled[Conv2d]):
    family, packs = "direct", Packs.WEIGHTS

    mr: int = knob(6, high=32)
    nv: int = knob(2, high=16)
    band: int = knob(8)
    unroll: int = knob(1, high=8)
    stage: int = knob(1, low=0, high=1)
    prefetch: int = knob(0, low=0, high=1)
    skip: int = knob(0, low=0, high=1)  # 1: taps that meet the padding are left out
    split: int = knob(1)  # parts of the output channels

    @classmethod
    def computes(cls, workload: Workload, loop: type[Microkernel]) -> bool:
        return isinstance(workload, Conv2d)

    def schedules(self, choices: Mapping[str, Any], threads: int) -> Iterator[Self]:
        w, target, probe = self.workload, self.target, replace(self, skip=1)
        row_bytes = probe.microkernel.data.nbytes * w.stride[0] * w.W * w.C // w.groups
        bands = [int(target.l2_bytes * part) // row_bytes for part in choices["band_in_l2"]]
        bands += [min(bands[-1], ceil_div(w.OH, threads))]
        may_skip = probe.skips and 0 < max(*w.pad, *w.trail) <= _WIDEST_SKIP
        for mr, nv in self.shapes(choices, w.OW, w.K // w.groups):
            for knobs in combinations(
                band=[even_block(w.OH, most) for most in bands],
                unroll=choices["unroll"],
                stage=[0, 1],
                prefetch=[0, 1],
                skip=[0, int(may_skip)],
                split=[1, min(threads, ceil_div(w.K // w.groups, nv * target.lanes))],
            ):
                template = replace(self, mr=mr, nv=nv, **knobs)
                if template.staged == template.stage:
                    yield template

    @property
    def channels(self) -> int:
        """Those of one group, filled up to whole steps of the sum."""
        return round_up(self.workload.C // self.workload.groups, self.microkernel.depth)

    @property
    def skips(self) -> bool:
        return bool(self.skip) and not self.microkernel.head  # which counts every tap

    @property
    def staged(self) -> bool:
        w, own = self.workload, self.microkernel
        whole_steps = own.depth == 1 or (w.layout == "nhwc" and self.channels * w.groups == w.C)
        usable = w.data_dtype == own.data and whole_steps
        return bool(self.stage) or not usable or (w.padded != (w.H, w.W) and not self.skips)

    @property
    def panels(self) -> int:
        """The panels of one group."""
        return ceil_div(self.workload.K // self.workload.groups, self.nr)

    @property
    def panel_elements(self) -> int:
        return self.microkernel.panel_elements(self.workload.R * self.workload.S * self.channels)

    @property
    def packed(self) -> Packed:
        elements = self.workload.groups * self.panels * self.panel_elements
        return Packed(elements, self.microkernel.weights)

    @property
    def adds_in_place(self) -> bool:
        return True

    def estimate(self, threads: int) -> float:
        w, target, band = self.workload, self.target, min(self.band, self.workload.OH)
        bands, own, filters = ceil_div(w.OH, band), self.microkernel, w.K // w.groups
        parts = ceil_div(filters, image.part_width(filters, self.split, self.nr))
        step = w.OH * own.step_cycles(w.OW, filters)
        steps = w.R * w.S * self.channels / own.depth
        if self.skips:
            steps *= 1.01 * Axis.down(w).share_inside() * Axis.across(w).share_inside()
        cycles = step * (steps * (1 + 0.01 / self.unroll + 0.005 * self.prefetch) + 6)
        panel_bytes = own.weights.nbytes * self.panel_elements
        staged = ((band - 1) * w.stride[0] + w.span[0]) * w.W * self.channels
        if panel_bytes > target.l1_bytes * 0.7:
            cycles *= 1 + 0.2 / self.mr
        if staged * own.data.nbytes + panel_bytes > target.l2_bytes * 0.7:
            cycles *= 1.1
        if w.cold or panel_bytes * self.panels * w.groups > target.l2_bytes / 2:
            cycles += bands * panel_bytes * self.panels * (0.015 if self.prefetch else 0.04)
        if self.staged:
            cycles += parts * bands * 2 * staged / min(self.channels, target.lanes)
        elif w.layout == "nchw" and w.C > 4:
            cycles *= 1.3
        if w.layout == "nchw":
            cycles += 3 * w.OH * w.OW * ceil_div(filters, target.lanes)
        return w.N * w.groups * cycles * imbalance(parts * w.N * bands * w.groups, threads)

    def pack(self, code: Code, arguments: Arguments) -> None:
        """Lays the weights out as [group][panel][r][s][channel][nr]."""
        w, nr, own = self.workload, self.nr, self.microkernel
        filters, channels, taps = w.K // w.groups, w.C // w.groups, w.R * w.S
        turned = code.scratch(w.reduction * nr, own.weights)
        with code.share(w.groups * self.panels, arguments) as task:
            group, panel = code.divide(task, self.panels)
            first = arguments.tensors[1] + (group * filters + panel * nr) * w.reduction
            for _, width in code.tiles(filters, nr, code.minimum(nr, filters - panel * nr)):
                pack_panel(
                    code, Block(turned, nr), Block(first, 1, w.reduction), w.reduction, width
                )
            own.open_panel(code, to := own.panel(arguments.packed + task * self.panel_elements))
            with code.loop(taps) as tap:
                source = Block(turned + tap * nr, taps * nr)
                own.pack(code, to, tap * self.channels, source, channels, nr)

    def run(self, code: Code, arguments: Arguments) -> None:
        w, band, own = self.workload, min(self.band, self.workload.OH), self.microkernel
        bands, filters, channels = ceil_div(w.OH, band), w.K // w.groups, w.C // w.groups
        reach, pitch = (
            (band - 1) * w.stride[0] + w.span[0],
            image.pixel_pitch(self.channels, own.data),
        )
        staging = self.staged and image.claim_band(code, reach, w.padded[1], pitch, own.data)
        if staging and self.channels > channels:
            clear(code, Block(staging.start, staging.row), reach, staging.row)
        turned = image.claim_turned(code, w, band, self.nr)
        is_long = w.reduction > tile.LONGEST_SUM and own.data.is_float
        held = Block(code.scratch(self.mr * self.nr), self.nr) if is_long else None
        tasks, part = w.N * bands * w.groups, image.part_width(filters, self.split, self.nr)
        with image.share_parts(code, arguments, tasks, filters, part) as (task, first, extent):
            outer, group = code.divide(task, w.groups)
            item, number = code.divide(outer, bands)
            top = number * band
            rows = code.minimum(band, w.OH - top)
            source = image.input_image(w, arguments, item).moved(c=group * channels)
            if staging:
                needed = (rows - 1) * w.stride[0] + w.span[0]
                form = own.shift, own.zero(code, Quantization.at(arguments, 0))
                image.stage(code, w, staging, source, top * w.stride[0], needed, channels, *form)
            source = staging or source.moved(top * w.stride[0] - w.pad[0], -w.pad[1])
            for j, width in code.tiles(filters, self.nr, extent):
                channel, panel = group * filters + first + j, code.divide(first + j, self.nr)[0]
                out = image.output_image(w, arguments, item).moved(top, 0, channel)
                weights = arguments.packed + (group * self.panels + panel) * self.panel_elements
                bias, coding = (
                    image.channel_bias(arguments, channel),
                    Quantization.at(arguments, channel),
                )
                site = _Site(source, own.panel(weights), out.pixels, bias, None, None, coding, held)
                with code.loop(rows) as y:
                    self._row(code, arguments, site, (turned or out).moved(y), top, y, width)
                if turned:
                    for _, count in code.tiles(w.OH, band, rows):
                        copy(code, out.pixels, turned.pixels, count * w.OW, width)

    def _row(
        self,
        code: Code,
        arguments: Arguments,
        band: _Site,
        out: Image,
        top: Index,
        y: Index,
        width: int,
    ) -> None:
        w, own, across = self.workload, self.microkernel, Axis.across(self.workload)
        following = band.weights._replace(start=band.weights.start + self.panel_elements)
        first, filter_rows = image.filter_rows(code, w, top + y) if self.skips else (0, w.R)
        skipped = first * (w.S * self.channels)
        if not self.skips:
            across = across._replace(size=w.padded[1], pad=0)
        for x, run, repeats in across.runs(code, self.mr):
            to, ahead = out.moved(x=x).pixels, None
            if self.prefetch:
                per_row = ceil_div(w.OW, self.mr)
                number, tiles = (
                    y * per_row + code.divide(x, self.mr)[0],
                    min(self.band, w.OH) * per_row,
                )
                terms = w.R * w.S * self.channels
                ahead = tile.share_run(code, following, terms, own.depth, tiles, number)
            site = band._replace(
                source=band.source.moved(y * w.stride[0] + first * w.dilation[0], x * w.stride[1]),
                weights=band.weights._replace(start=band.weights.at(skipped)),
                out=to,
                residual=residual_for(arguments, to),
                ahead=ahead,
            )
            panels = w.K // w.groups // self.nr if width == self.nr else 1
            is_whole = len(run.inside) == across.window(run.outputs)
            code.call(
                f"tile_{run.outputs if is_whole else run}x{width}",
                partial(self._tile, code, run, width),
                site,
                filter_rows if self.skips else None,
                work=run.outputs * repeats * width * panels,
            )

    def _tile(self, code: Code, run: Run, width: int, site: _Site, filter_rows: Index) -> None:
        w, source, own = self.workload, site.source, self.microkernel
        sums = own.tile(code, run.outputs, width)
        if site.residual:
            sums.prefetch(site.residual)
        if site.held:
            clear(code, site.held, run.outputs, self.nr)
        tap = source.pixel * w.dilation[1]
        step = tap if self.channels == 1 else source.channel
        with code.loop(w.R if filter_rows is None else filter_rows) as r:
            for pixels, group in itertools.groupby(
                range(w.S), partial(Axis.across(w).readers, run)
            ):
                taps = list(group)
                # Where one tap's channels run straight into the next tap's, they are one run.
                joined = len(taps) if tap == self.channels * step else 1
                with code.when(bool(pixels)), code.loop(len(taps) // joined) as n:
                    s = taps[0] + n
                    first = source.moved(r * w.dilation[0], s * w.dilation[1]).start
                    done = (r * w.S + s) * self.channels
                    sums.multiply(
                        Block(first, source.pixel * w.stride[1], step),
                        site.weights._replace(start=site.weights.at(done)),
                        sums.in_runs(joined * self.channels, self.unroll * own.depth, site.held),
                        ahead=site.ahead and site.ahead.moved(done),
                        rows=pixels,
                    )
        sums.finish(site.weights, site.quantization)
        if site.held:
            sums.add(site.held)
        last_steps = site.bias, w.act, site.residual, site.quantization
        store_tile(code, sums.values, site.out, width, *last_steps)
