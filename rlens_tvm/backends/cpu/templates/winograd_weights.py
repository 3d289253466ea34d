"""Winograd's packed weights: the transformed ones, and what the guard and its plain path need."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rlens_tvm.backends.blocks import ceil_div, round_up
from rlens_tvm.backends.cpu.code import Arguments, Cell, Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.templates import patch_guard
from rlens_tvm.backends.cpu.templates.epilogue import Quantization, clipped
from rlens_tvm.backends.cpu.templates.microkernel import Microkernel
from rlens_tvm.backends.cpu.templates.moves import Block, clear, copy, pack_panel
from rlens_tvm.backends.cpu.templates.patch_guard import Filters, Patching
from rlens_tvm.backends.cpu.templates.winograd_forms import Transforms, both_ways


class Weights(NamedTuple):
    """The parts, from one panel on."""

    transformed: Pointer  # [panel][position][phase down][phase across][channel][nr]
    plain: Block  # [panel][channel][tap][nr]; only a patch that is computed again reads them
    filters: Filters
    masks: Pointer


class Layout(NamedTuple):
    patching: Patching
    loop: Microkernel

    @property
    def nr(self) -> int:
        return self.loop.pitch

    @property
    def lanes(self) -> int:
        return self.loop.target.lanes

    @property
    def filters(self) -> int:
        """Of one group, filled up to whole panels."""
        return round_up(self.patching.w.K // self.patching.w.groups, self.nr)

    @property
    def elements(self) -> int:
        p = self.patching
        if p.w.is_quantized:  # exact sums need no guard
            return p.w.groups * self.filters * p.terms
        each = p.terms + p.w.reduction + len(Filters._fields)
        return p.w.groups * (self.filters * each + round_up(p.channels, self.lanes))

    def at(self, packed: Pointer, group: Index, first: Index) -> Weights:
        p, every = self.patching, self.patching.w.groups * self.filters
        first, plain = group * self.filters + first, packed + every * p.terms
        numbers = plain + every * p.w.reduction
        return Weights(
            packed + first * p.terms,
            Block(plain + first * p.w.reduction, self.nr),
            Filters.at(numbers, every, first),
            numbers + (every * len(Filters._fields) + group * round_up(p.channels, self.lanes)),
        )

    def from_filter(self, code: Code, weights: Weights, k: Index) -> tuple[Block, Filters]:
        panel, within = code.divide(k, self.nr)
        plain = weights.plain.at(panel * self.patching.w.reduction, within)
        return Block(plain, self.nr), Filters(*(numbers + k for numbers in weights.filters))

    def before(self, y: Index, x: Index, phases_down: int) -> Index:
        """The terms that come before a position's."""
        down, across = self.patching.down, self.patching.across
        products = y * (down.phases * across.products) + x * (phases_down * across.phases)
        return products * self.patching.channels

    def pack(self, code: Code, arguments: Arguments) -> None:
        w, nr = self.patching.w, self.nr
        filters, marked = w.K // w.groups, code.cell(code.indicator(False) - 1)
        with code.share(w.groups * ceil_div(filters, nr), arguments) as task:
            group, panel = code.divide(task, ceil_div(filters, nr))
            first = arguments.tensors[1] + group * (filters * w.reduction)
            own = self.at(arguments.packed, group, panel * nr)
            plain = (
                Block(code.scratch(w.reduction * nr, first.dtype), nr)
                if w.is_quantized
                else own.plain
            )
            source = Block(first + panel * (nr * w.reduction), 1, w.reduction)
            for _, width in code.tiles(filters, nr, code.minimum(nr, filters - panel * nr)):
                pack_panel(code, plain, source, w.reduction, width)
            if w.is_quantized:
                coding = Quantization.at(arguments, group * filters + panel * nr)
                self._pack_integers(code, plain, own.transformed, coding, filters - panel * nr)
            else:
                self._pack_guard(code, first, own, marked, group, panel)
                self._transform_panel(code, plain, own.transformed, lambda at, _: code.load(at))

    def _pack_guard(
        self, code: Code, weights: Pointer, own: Weights, marked: Cell, group: Index, panel: Index
    ) -> None:
        """`marked` is the last group whose channels this thread has marked."""
        p, channels = self.patching, round_up(self.patching.channels, code.lanes)
        masks = code.scratch(channels)
        with code.when(marked.value < group):
            patch_guard.mark_channels(code, p, weights, masks)
            code.assign(marked, code.indicator(False) + group)
        with code.when(panel < 1):
            copy(code, Block(own.masks, 0), Block(masks, 0), 1, channels)
        with code.loop(self.loop.nv) as vector:
            plain, numbers = self.from_filter(code, own, vector * code.lanes)
            patch_guard.measure_filters(code, p, plain, masks, numbers)

    def _pack_integers(
        self, code: Code, plain: Block, to: Pointer, coding: Quantization, left: Index
    ) -> None:
        """`left` filters are in this panel or after it."""
        p, nr, w = self.patching, self.nr, self.patching.w
        zeros = code.stack(nr, plain.start.dtype)
        clear(code, Block(zeros, 0), 1, nr)
        for _, width in code.tiles(w.K // w.groups, nr, code.minimum(nr, left)) if w.zero_b else ():
            assert coding.zero_b
            copy(code, Block(zeros, 0), Block(coding.zero_b, 0), 1, width)

        def read(at: Pointer, k: Index) -> Vector:
            value = code.load(at)
            return code.let((clipped(code, value) if w.clip_b else value) - code.load(zeros + k))

        self._transform_panel(code, plain, rows := code.scratch(p.terms * nr, to.dtype), read)
        self.loop.pack(code, self.loop.panel(to), 0, Block(rows, nr), p.terms, nr)

    def _transform_panel(
        self, code: Code, plain: Block, to: Pointer, read: Callable[[Pointer, Index], Vector]
    ) -> None:
        w = self.patching.w
        with code.loop(self.patching.channels) as c, code.loop(self.loop.nv) as vector:
            k = vector * code.lanes
            source, own = plain.at(c * (w.R * w.S), k), Block(to + (c * self.nr + k), self.nr)
            self._transform(code, Block(source, self.nr), own, lambda at: read(at, k))

    def _transform(
        self, code: Code, source: Block, to: Block, read: Callable[[Pointer], Vector]
    ) -> None:
        """For one channel and one vector of filters."""
        p, forms = self.patching, (self.patching.down, self.patching.across)
        transforms = [Transforms(code, form).weights for form in forms]

        def tap(phase: Block, r: int, s: int) -> Vector:
            return read(phase.at(r, s))

        for runs in itertools.product(*(form.phase_runs for form in forms)):
            taps = [points + 1 - form.m for form, (_, points) in zip(forms, runs, strict=True)]
            with code.loop(len(runs[0][0])) as i, code.loop(len(runs[1][0])) as j:
                down, across = runs[0][0].start + i, runs[1][0].start + j
                first = source.at(down * p.w.S + across)
                phase = Block(first, p.w.stride[0] * p.w.S * self.nr, p.w.stride[1] * self.nr)
                for y, x, value in both_ways(transforms, taps, partial(tap, phase)):
                    rows, columns = p.down.phases_at(y), p.across.phases_at(x)
                    within = (down * columns + across) * p.channels
                    code.store(to.at(self.before(y, x, rows) + within), value)
