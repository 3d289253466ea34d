"""Winograd's minimal filtering, for convolutions without dilation.

A patch of output is m pixels down and n across. Each axis has a form, from winograd_forms.py, and a
position is one point of each. winograd_nest.py writes the loops.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from rlens_tvm.backends.blocks import (
    ceil_div,
    combinations,
    even_block,
    even_pieces,
    imbalance,
    pieces,
    round_up,
)
from rlens_tvm.backends.cpu.code import Arguments, Code
from rlens_tvm.backends.cpu.templates import image, winograd_nest
from rlens_tvm.backends.cpu.templates.microkernel import Microkernel, Packs
from rlens_tvm.backends.cpu.templates.patch_guard import Patching
from rlens_tvm.backends.cpu.templates.tiled import Tiled, with_weights
from rlens_tvm.backends.cpu.templates.winograd_forms import MOST_OUTPUTS, Form, Points
from rlens_tvm.backends.cpu.templates.winograd_weights import Layout
from rlens_tvm.backends.cpu.templates.words import Words
from rlens_tvm.backends.template import Packed, knob
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.workload import Workload

_MOST_TAPS = 256
_FEWEST_ROWS_FROM_L2 = 2.5  # a tile with fewer uses up its weights faster than they come
_LARGEST_BYTE = 255  # less its zero point; a transformed one must fit in int16


@dataclass(frozen=True)
class Winograd(Tiled[Conv2d]):
    family, rounds_more, packs = "winograd", True, Packs.WEIGHTS

    m: int = knob(4, high=MOST_OUTPUTS)
    n: int = knob(0, low=0, high=MOST_OUTPUTS)  # 0: as m
    mr: int = knob(7, high=32)
    nv: int = knob(2, high=16)
    band: int = knob(1)
    panels: int = knob(1, high=64)  # that take their turns at each position
    unroll: int = knob(1, high=8)
    prefetch: int = knob(0, low=0, high=1)
    split: int = knob(1)  # parts of the output channels; each transforms the input for itself

    @classmethod
    def computes(cls, w: Workload, loop: type[Microkernel]) -> bool:
        if not isinstance(w, Conv2d) or (loop is Words) != w.is_quantized:
            return False
        if w.is_quantized and w.C // w.groups % 2:  # a word holds two channels
            return False
        overlaps = w.stride[0] < w.R or w.stride[1] < w.S
        return overlaps and w.dilation == (1, 1) and w.R * w.S <= _MOST_TAPS

    def schedules(self, choices: Mapping[str, Any], threads: int) -> Iterator[Self]:
        w, target = self.workload, self.target
        if w.groups > 1 and w.K // w.groups < target.lanes:
            return
        for probe in self._likely_patches(choices, threads):
            for banded in probe._bands(choices, threads):
                _, run = banded.patching.runs(banded.band, banded.patching.grid[1])
                for mr, nv in self.shapes(choices, run, w.K // w.groups):
                    panels = ceil_div(w.K // w.groups, nv * target.lanes)
                    for knobs in combinations(
                        panels=choices["panels"],
                        unroll=choices["unroll"],
                        prefetch=[0, 1],
                        split=[1, min(threads, panels)],
                    ):
                        each = even_block(ceil_div(panels, knobs["split"]), knobs["panels"])
                        if knobs.pop("panels") == 1 or each > 1:
                            yield replace(banded, mr=mr, nv=nv, panels=each, **knobs)

    def _likely_patches(self, choices: Mapping[str, Any], threads: int) -> list[Self]:
        def cycles(probe: Self) -> float:
            return min(own.estimate(1) for own in probe._bands(choices, threads))

        sizes = itertools.product(range(1, MOST_OUTPUTS + 1), repeat=2)
        probes = [
            probe
            for probe in (replace(self, m=m, n=n, mr=6, prefetch=1) for m, n in sizes)
            if (probe.patching.down.m, probe.patching.across.m) == (probe.m, probe.n) != (1, 1)
            and (self.workload.is_quantized or probe.patching.caution <= choices["caution"])
        ]
        return sorted(probes, key=cycles)[: choices["forms"]]

    def _bands(self, choices: Mapping[str, Any], threads: int) -> list[Self]:
        rows, columns = self.patching.grid
        bands = [max(1, round(patches / columns)) for patches in choices["patches"]]
        bands += [min(bands[-1], ceil_div(rows, threads))]
        even = dict.fromkeys(even_block(rows, most) for most in bands)
        most = choices["scratch_in_a_model" if self.workload.cold else "scratch"]
        every = (replace(self, band=band) for band in even)
        return [own for own in every if own.patching.held <= most] or [replace(self, band=1)]

    @cached_property
    def patching(self) -> Patching:
        """A patch is smaller than the knobs say where points are lacking, or integers overflow."""
        w = self.workload
        m, n = self.m, self.n or self.m
        while True:
            down, across = map(Form.near, (m, n), (w.R, w.S), w.stride, [w.is_quantized] * 2)
            p = Patching(w, down, across, min(self.band, ceil_div(w.OH, down.m)))
            if not w.is_quantized or (
                w.largest_sum * (p.multiple & -p.multiple) < 2**31
                and _LARGEST_BYTE * down.weight_growth * across.weight_growth < 2**15
            ):
                return p
            m, n = (down.m - 1, across.m) if down.m > across.m else (down.m, across.m - 1)

    def _loop_for(self, mr: int, nv: int, keeps_type: bool = False) -> Microkernel:
        if self.workload.is_quantized:
            return Words.of_halves(self.target, mr, nv)
        return super()._loop_for(mr, nv)

    @property
    def layout(self) -> Layout:
        return Layout(self.patching, self.microkernel)

    @property
    def packed(self) -> Packed:
        return Packed(self.layout.elements, self.microkernel.weights)

    @property
    def slack(self) -> float:
        return 1 if self.workload.is_quantized else max(6, 3.3 * self.patching.amplification)

    def estimate(self, threads: int) -> float:
        p, target, lanes = self.patching, self.target, self.target.lanes
        w, down, across, (rows, columns) = p.w, p.down, p.across, p.grid
        bands, filters, positions = ceil_div(rows, p.band), w.K // w.groups, p.positions
        item_bytes = self.microkernel.data.nbytes
        cycles = sum(itertools.starmap(self._product_cycles, itertools.product(*p.point_runs)))
        part = min(filters, image.part_width(filters, self.split, self.panels * self.nr))
        parts = ceil_div(filters, part)
        each = 0.3 + sum(form.points * 0.2 for form in (down, across) if form.m > 1)
        each *= 1.5 if w.is_quantized else 1  # integers have no multiply-add
        vectors: float = across.products * ceil_div(p.channels, lanes)
        vectors = vectors if across.m > 1 else across.stride * p.channels / lanes
        pixels = w.H * w.W * (2 + ceil_div(p.channels, lanes) * (3.5 if w.layout == "nchw" else 2))
        inputs = down.products * vectors * lanes
        cycles += parts * (rows * columns * inputs / lanes * each + pixels)
        outputs = rows * columns * (positions * each + 20) + w.OH * w.OW * 3 * (w.layout == "nchw")
        cycles += outputs * ceil_div(filters, lanes)
        weight_bytes, block = (
            item_bytes * round_up(filters, self.nr) * p.terms,
            self.panels * self.nr,
        )
        if w.layout == "nhwc":  # each block goes back to every pixel of the output
            cycles += 5 * w.OH * w.OW * ceil_div(filters, block)
        input_bytes, output_bytes = (
            p.band * columns * n for n in (item_bytes * inputs, 4 * positions * block)
        )
        if input_bytes + output_bytes > target.l2_bytes * 0.7:
            cycles += bands * ceil_div(filters, block) * (input_bytes + 2 * output_bytes) * 0.012
        if weight_bytes * w.groups / parts + input_bytes + output_bytes > target.l2_bytes * 0.9:
            cycles += bands * weight_bytes * (0.015 if self.prefetch else 0.04)
        cycles = with_weights(w, cycles, weight_bytes, bool(self.prefetch))
        if not w.const:
            cycles += self.packed.elements * 0.32 / w.N / w.groups
        largest = parts * part / filters * bands * p.band / rows if threads > 1 else 1  # of a task
        tasks = parts * w.N * w.groups * bands
        return w.N * w.groups * cycles * min(1, largest * imbalance(tasks, threads))

    def _product_cycles(self, down: Points, across: Points) -> float:
        p, loop, filters = self.patching, self.microkernel, self.workload.K // self.workload.groups
        terms, step = down.phases * across.phases * p.channels, 0.0
        for rows, bands in pieces(down.patches, p.band):
            runs, run = p.runs(rows, across.patches)
            for height, strips in even_pieces(run, self.mr):
                step += bands * runs * strips * loop.step_cycles(height, filters)
        if loop.data.size(terms * self.nr) > self.target.l1_bytes / 2:  # each strip reads L2
            step *= max(1, _FEWEST_ROWS_FROM_L2 / self.mr)
        steps = terms / loop.depth * (1 + 0.01 / self.unroll + 0.005 * self.prefetch) + 8
        return len(down.numbers) * len(across.numbers) * step * steps

    def pack(self, code: Code, arguments: Arguments) -> None:
        self.layout.pack(code, arguments)

    def run(self, code: Code, arguments: Arguments) -> None:
        knobs = winograd_nest.Knobs(self.panels, self.unroll, self.prefetch, self.split)
        winograd_nest.Nest(code, arguments, self.layout, knobs).write()
