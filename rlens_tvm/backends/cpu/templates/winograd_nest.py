"""The loops of a convolution by Winograd's algorithm.

for each part of the output channels, image, group and band of patch rows, shared among threads
  stage the band's input, and transform each patch
  for each block of panels, each of nv vectors of output channels
    for each position and panel: patches x terms times terms x panel
    transform each patch back
    compute again, by plain sums, any patch that patch_guard.py cannot vouch for

Where the form across is the plain sum, whole rows are transformed, and a tile slides along them.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from rlens_tvm.backends.blocks import ceil_div, even_pieces, round_up
from rlens_tvm.backends.cpu.code import Arguments, Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.templates import image, tile
from rlens_tvm.backends.cpu.templates.epilogue import Quantization, store_tile
from rlens_tvm.backends.cpu.templates.image import Image
from rlens_tvm.backends.cpu.templates.moves import Block, clear, copy
from rlens_tvm.backends.cpu.templates.patch_guard import Guard
from rlens_tvm.backends.cpu.templates.tile import Ahead, Tile
from rlens_tvm.backends.cpu.templates.winograd_forms import Points, Transforms, both_ways, divided
from rlens_tvm.backends.cpu.templates.winograd_weights import Layout, Weights
from rlens_tvm.ir.dtypes import FLOAT32, DType

_PLAIN_SUMS = 12  # that the plain path keeps in registers
_SHORT_SUMS = range(8, 257)  # terms; a longer sum hides its ends


class Knobs(NamedTuple):
    panels: int
    unroll: int
    prefetch: int
    split: int


@contextmanager
def _each_vector(code: Code, channels: int) -> Iterator[Index]:
    """The last vector overlaps its neighbour; computing those channels twice does no harm."""
    with code.loop(ceil_div(channels, code.lanes)) as vector:
        yield code.minimum(vector * code.lanes, max(0, channels - code.lanes))


class _Outputs(NamedTuple):
    """Where results go, and what is added to them."""

    out: Image
    bias: Block | None
    residual: Image | None
    coding: Quantization

    def moved(self, y: Index, x: Index, k: Index = 0) -> "_Outputs":
        bias = self.bias and self.bias._replace(start=self.bias.at(0, k))
        residual = self.residual and self.residual.moved(y, x, k)
        return _Outputs(self.out.moved(y, x, k), bias, residual, self.coding.moved(k))

    def store(self, code: Code, value: Vector, count: int, act: str) -> None:
        added = self.residual and self.residual.pixels
        store_tile(code, [[value]], self.out.pixels, count, self.bias, act, added, self.coding)


class Nest:
    def __init__(self, code: Code, arguments: Arguments, layout: Layout, knobs: Knobs) -> None:
        self.code, self.arguments, self.layout, self.loop = code, arguments, layout, layout.loop
        self.knobs, self.p, self.w = knobs, layout.patching, layout.patching.w
        p, w, columns = self.p, self.w, self.p.grid[1]
        self.transforms = [Transforms(code, form) for form in (p.down, p.across)]
        self.slides = p.across.m == 1
        staged, data = w.data_dtype if w.is_quantized else FLOAT32, self.loop.data
        pitch = p.channels if self.slides else image.pixel_pitch(p.channels, staged)
        self.staging = image.claim_band(code, p.down.reach(p.band), p.width, pitch, staged)
        # A plane of inputs has rows of patches. There is one for each position and phase down.
        pitch = image.pixel_pitch(round_up(p.across.phases * p.channels, code.lanes), data)
        row = round_up(self.staging.row, code.lanes) if self.slides else columns * pitch
        pitch = w.stride[1] * p.channels if self.slides else pitch
        self.inputs, self.input_plane = self._claim(p.positions * p.down.phases, row, pitch, data)
        self.block = min(knobs.panels * layout.nr, layout.filters)
        pitch = image.pixel_pitch(self.block)
        self.products, self.product_plane = self._claim(
            p.positions, columns * pitch, pitch, data.wide
        )
        self.turned = image.claim_turned(code, w, p.band * p.down.m, pitch)
        self.guard = None if w.is_quantized else Guard(code, p)
        self.zero = Quantization.at(arguments, 0).zero_a

    def _claim(self, planes: int, row: int, pitch: int, dtype: DType) -> tuple[Image, int]:
        """Odd strides spread the planes over cache sets."""
        line = dtype.held_by(tile.LINE_BYTES)
        plane = round_up(self.p.band * row, line) | line
        return Image(self.code.scratch(planes * plane, dtype), row, pitch), plane

    def write(self) -> None:
        code, arguments, p, w, nr = self.code, self.arguments, self.p, self.w, self.block
        bands, filters = ceil_div(p.grid[0], p.band), w.K // w.groups
        tasks, part = w.N * w.groups * bands, image.part_width(filters, self.knobs.split, nr)
        is_later = code.cell(code.indicator(False))  # than this thread's first band
        with image.share_parts(code, arguments, tasks, filters, part) as (task, first, extent):
            outer, number = code.divide(task, bands)
            item, group = code.divide(outer, w.groups)
            self.above, self.top = number * p.band, number * (p.band * p.down.m)
            self.rows = code.minimum(p.band, p.grid[0] - self.above)
            self.height = code.minimum(p.band * p.down.m, w.OH - self.top)
            self._stage(
                image.input_image(w, arguments, item).moved(c=group * p.channels),
                self.layout.at(arguments.packed, group, 0).masks,
                code.all(number > 0, is_later.value > 0),
            )
            code.assign(is_later, code.indicator(True))
            with code.loop(self.rows) as y:
                if self.guard:
                    self.guard.measure_patches(y, self.height - y * p.down.m)
                self._transform_inputs(y)
            for within, width in code.tiles(filters, nr, extent):
                weights = self.layout.at(arguments.packed, group, first + within)
                channel = group * filters + first + within
                self._multiply(weights.transformed, width)
                self._finish(weights, item, channel, width)

    def _stage(self, source: Image, masks: Pointer, follows: Index) -> None:
        """A band starts with the last rows of the one above, which are here if it `follows`."""
        code, p, staging, stride = self.code, self.p, self.staging, self.w.stride[0]
        step, shared, kept = p.band * p.down.m * stride, self.w.R - stride, 0
        zero = self.zero and code.broadcast(self.zero)
        if 0 < shared <= step:
            kept = code.indicator(follows) * shared
            with code.when(kept > 0):
                above = Block(staging.moved(step).start, staging.row)
                copy(code, above._replace(start=staging.start), above, shared, staging.row)
                if self.guard:
                    self.guard.carry_over(step, shared)
        with code.loop(self.rows * (p.down.m * stride) + shared - kept) as y:
            row = self.top * stride + kept + y  # each is measured while it is in L1
            image.stage(
                code, self.w, staging.moved(kept + y), source, row, 1, p.channels, zero=zero
            )
            if self.guard:
                self.guard.measure_pixels(staging, kept + y, masks)

    def _patch(self, y: Index, x: Index) -> Image:
        p, stride = self.p, self.w.stride
        return self.staging.moved(y * (p.down.m * stride[0]), x * (p.across.m * stride[1]))

    def _transform_inputs(self, y: Index) -> None:
        code, p = self.code, self.p
        across = [(range(1), 1)] if self.slides else p.across.phase_runs
        with code.loop(1 if self.slides else p.grid[1]) as x:
            for (rows, height), (columns, width) in itertools.product(p.down.phase_runs, across):
                with code.loop(len(rows)) as i, code.loop(len(columns)) as j:
                    down, phase = rows.start + i, columns.start + j
                    code.call(
                        f"transform_input_{height}x{width}",
                        partial(self._transform_input, (height, width)),
                        self._patch(y, x).moved(down, phase),
                        self.inputs.moved(y, x, phase * p.channels + down * self.input_plane).start,
                        self.zero,
                        self._lag(y, self.inputs),
                    )

    def _transform_input(
        self, size: tuple[int, int], source: Image, to: Pointer, zero: Pointer | None, lag: Index
    ) -> None:
        code, p, (down, across) = self.code, self.p, self.w.stride
        length, position = source.row if self.slides else p.channels, self._position_stride

        def read(y: int, x: int) -> Vector:
            value = code.load(source.moved(y * down, x * across, c).start, length)
            return code.let(value - code.broadcast(zero)) if zero else value

        with _each_vector(code, length) as c:
            for y, x, value in both_ways([own.input for own in self.transforms], size, read):
                place = (y * p.across.points + x) * position - lag * (x == p.across.points - 1)
                code.store(to + (place + c), value, length)

    def _lag(self, y: Index, plane: Image) -> Index:
        """How much earlier a row of patches lies at infinity across, where each may lack its last.

        The next row overwrites what that patch stores, and no output depends on what it loads.
        """
        return y * plane.pixel if self.w.OW % self.p.across.m else 0

    @property
    def _position_stride(self) -> int:
        return self.p.down.phases * self.input_plane

    def _multiply(self, weights: Pointer, width: int) -> None:
        code, p, nr = self.code, self.p, self.layout.nr
        for down in p.point_runs[0]:
            left = code.minimum(p.band, down.patches - self.above)
            for _, rows in code.tiles(down.patches, p.band, left):
                with code.loop(len(down.numbers)) as i:
                    for across in p.point_runs[1]:
                        with code.loop(len(across.numbers)) as j:
                            y, x = down.numbers.start + i, across.numbers.start + j
                            b = weights + self.layout.before(y, x, down.phases) * nr
                            position = y * p.across.points + x
                            self._use_position(
                                position, b, down._replace(patches=rows), across, width
                            )

    def _use_position(
        self, position: Index, weights: Pointer, down: Points, across: Points, block: int
    ) -> None:
        code, p, nr, b = self.code, self.p, self.layout.nr, self.loop.panel(weights)
        (runs, run), terms = p.runs(down.patches, across.patches), across.phases * p.channels
        strips, chain = ceil_div(run, self.loop.mr), down.phases * terms
        positions = len(down.numbers) * len(across.numbers)
        for j, width in code.tiles(block, nr):
            panel = b._replace(start=b.start + j * p.terms)
            following = chain * nr  # the first panel's next position, after the last
            following += code.indicator(j + nr < block) * ((j + nr) * p.terms - following)
            with code.loop(runs) as y:
                for strip, x, height, count in self._strips(run):
                    ahead, pace = None, runs * strips * self.knobs.prefetch
                    if pace:
                        wanted, turn = Block(b.start + following, nr), y * strips + strip
                        ahead = tile.share_run(code, wanted, chain, self.loop.depth, pace, turn)
                    code.call(
                        f"tile_{height}x{width}_{down.phases}x{terms}_of_{pace}",
                        partial(self._tile, height, width, down.phases, terms),
                        self.inputs.moved(y, x, position * self._position_stride).pixels,
                        panel,
                        self.products.moved(y, x, position * self.product_plane + j).pixels,
                        ahead,
                        work=positions * runs * count * height * width,
                    )

    def _strips(self, run: int) -> Iterator[tuple[Index, Index, int, int]]:
        """Yields each one's number, first patch and height, and how many have that height."""
        number = first = 0
        for height, count in even_pieces(run, self.loop.mr):
            with self.code.loop(count) as strip:
                yield number + strip, first + strip * height, height, count
            number, first = number + count, first + count * height

    def _tile(
        self,
        height: int,
        width: int,
        phases: int,
        terms: int,
        a: Block,
        b: Block,
        out: Block,
        ahead: Ahead | None,
    ) -> None:
        code, sums = self.code, self.loop.tile(self.code, height, width)
        step = self.knobs.unroll * self.loop.depth
        is_short = not self.w.is_quantized and phases <= 2 and phases * terms in _SHORT_SUMS
        for first, count in code.tiles(phases, phases if is_short else 1):
            for n in range(count):
                phase, ends = first + n, (n == 0, n == count - 1)
                sums.multiply(
                    a._replace(start=a.start + phase * self.input_plane),
                    b._replace(start=b.at(phase * terms)),
                    sums.short_sum(terms, step, *ends) if is_short else code.tiles(terms, step),
                    ahead=ahead and ahead.moved(phase * terms),
                )
        sums.finish(b, Quantization())
        store_tile(code, sums.values, out, round_up(width, code.lanes))

    def _finish(self, weights: Weights, item: Index, channel: Index, width: int) -> None:
        code, arguments, w, p = self.code, self.arguments, self.w, self.p
        m = p.down.m
        out = image.output_image(w, arguments, item).moved(self.top, 0, channel)
        added = image.channel_bias(arguments, channel), image.residual_image(arguments, out)
        corner = _Outputs(self.turned or out, *added, Quantization.at(arguments, channel))
        with code.loop(self.rows) as y:
            code.call(
                f"transform_output_{width}",
                partial(self._transform_output, width),
                self.products.moved(y),
                corner.moved(y * m, 0),
                self.height - y * m,
                self._lag(y, self.products),
            )
        if self.guard:
            self._mend(self.guard, weights, corner, width)
        if self.turned:
            for _, count in code.tiles(w.OH, p.band * m, self.height):
                copy(code, out.pixels, self.turned.pixels, count * w.OW, width)

    def _mend(self, guard: Guard, weights: Weights, corner: _Outputs, width: int) -> None:
        code, w, m, n = self.code, self.w, self.p.down.m, self.p.across.m
        for k, count in code.tiles(width, code.lanes):
            (plain, filters), own = self.layout.from_filter(code, weights, k), corner.moved(0, 0, k)
            with guard.where_unsafe(self.rows, filters, own.bias, count) as (y, x):
                code.call(
                    f"plain_patch_{count}",
                    partial(self._plain_patch, count),
                    self._patch(y, x),
                    plain,
                    own.moved(y * m, x * n),
                    code.minimum(m, self.height - y * m),
                    code.minimum(n, w.OW - x * n),
                )

    def _transform_output(
        self, width: int, row: Image, to: _Outputs, rows_left: Index, lag: Index
    ) -> None:
        code, w, down, across = self.code, self.w, self.p.down, self.p.across
        with code.loop(self.p.grid[1]) as patch, _each_vector(code, width) as k:
            plane, left = self.product_plane, patch * across.m
            products = Block(row.moved(0, patch, k).start, across.points * plane, plane)
            for y, x, value in both_ways(
                [own.output for own in self.transforms],
                (down.points, across.points),
                lambda y, x: code.load(products.at(y, x) + -lag * (x == across.points - 1)),
            ):
                inside = (
                    y < (w.OH % down.m or down.m) or rows_left > y,
                    x < (w.OW % across.m or across.m) or left + x < w.OW,
                )
                with code.when(code.all(*inside)):
                    sums = divided(code, value, self.p.multiple) if w.is_quantized else value
                    to.moved(y, left + x, k).store(code, sums, min(width, code.lanes), w.act)

    def _plain_patch(
        self, count: int, source: Image, weights: Block, to: _Outputs, rows: Index, columns: Index
    ) -> None:
        """For one vector of filters. Several rows at a time give the sums enough chains."""
        code, w, m, n = self.code, self.w, self.p.down.m, self.p.across.m
        held = Image(code.stack(m * n * code.lanes), n * code.lanes, code.lanes)
        clear(code, held.pixels, m * n, code.lanes)
        for top, height in code.tiles(m, ceil_div(m, ceil_div(m * n, _PLAIN_SUMS))):
            for start, channels in code.tiles(self.p.channels, tile.LONGEST_SUM // (w.R * w.S)):
                tiles = [Tile(code, n, count) for _ in range(height)]
                with code.loop(channels) as c, code.loop(w.R) as r, code.loop(w.S) as s:
                    tap = weights._replace(start=weights.at(((start + c) * w.R + r) * w.S + s))
                    for y, sums in enumerate(tiles):
                        first = source.moved((top + y) * w.stride[0] + r, s, start + c).start
                        sums.multiply(Block(first, source.pixel * w.stride[1]), tap, iter([(0, 1)]))
                for y, sums in enumerate(tiles):
                    sums.add(row := held.moved(top + y).pixels)
                    store_tile(code, sums.values, row, code.lanes)
        with code.loop(rows) as y, code.loop(columns) as x:
            to.moved(y, x).store(code, code.load(held.moved(y, x).start), count, w.act)
