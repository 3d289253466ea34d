"""Winograd's minimal filtering, F(m x m, 3 x 3), for dense 3x3 convolutions of stride 1.

An m x m patch of output takes (m + 2)**2 products for each pair of channels in place of 9 m**2.

    for each part of the output channels, image and band of patch rows, shared among threads
      stage the band's input, and transform each patch
      for each panel of nv vectors of output channels
        for each of the (m + 2)**2 positions: patches x channels times channels x panel
        transform each patch back
        compute again, by plain sums, any patch that patch_guard.py cannot vouch for
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from rlens_tvm.backends.blocks import ceil_div, combinations, even_block, imbalance, round_up
from rlens_tvm.backends.cpu.code import Arguments, Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.templates import image, patch_guard, tile
from rlens_tvm.backends.cpu.templates.epilogue import store_tile
from rlens_tvm.backends.cpu.templates.image import Image
from rlens_tvm.backends.cpu.templates.microkernel import Microkernel
from rlens_tvm.backends.cpu.templates.moves import Block, clear, copy, pack_panel
from rlens_tvm.backends.cpu.templates.patch_guard import Filters, Guard
from rlens_tvm.backends.cpu.templates.tile import Ahead, Tile
from rlens_tvm.backends.cpu.templates.tiled import Tiled
from rlens_tvm.backends.template import Packed, knob
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.workload import Workload

# The polynomials are evaluated at 0, at plus and minus these, and at infinity. For m = 4 they round
# less than the textbook's 1 and 2.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}


class _Transforms:
    """The three one-dimensional transforms. Each pair of points shares its even and odd parts."""

    def __init__(self, code: Code, m: int) -> None:
        self._code, self._m, self._points = code, m, _POINTS[m]

    def input(self, d: Sequence[Vector]) -> list[Vector]:
        whole = self._vanishing()
        out = [self._sum(whole, d[0::2])]
        for p in self._points:
            rest = self._vanishing(but=p)
            even, odd = self._sum(rest, d[2::2]), self._sum(rest, d[1:-1:2])
            out += [self._sum((sign * p, 1), (odd, even)) for sign in (1, -1)]
        return [*out, self._sum(whole, d[1::2])]

    def weights(self, g: Sequence[Vector]) -> list[Vector]:
        out = [self._sum([1 / self._vanishing()[0]], g[:1])]
        for p in self._points:
            scale = 2 * p * p * math.prod(p * p - q * q for q in self._points if q != p)
            out += [self._sum([x**power / scale for power in range(3)], g) for x in (p, -p)]
        return [*out, g[2]]

    def output(self, products: Sequence[Vector]) -> list[Vector]:
        pairs = list(zip(products[1:-1:2], products[2::2], strict=True))
        parts = [[self._sum((1, sign), pair) for pair in pairs] for sign in (1, -1)]
        ends = {0: [products[0]], self._m - 1: [products[-1]]}
        return [
            self._sum([*(p**i for p in self._points), 1], parts[i % 2] + ends.get(i, []))
            for i in range(self._m)
        ]

    def _vanishing(self, but: float = 0.0) -> list[float]:
        """The coefficients, lowest first, of the polynomial in x**2 that is 0 at the points."""
        roots = [p * p for p in self._points if p != but]
        return [float(c) for c in np.atleast_1d(np.poly(roots))[::-1]]

    def _sum(self, factors: Sequence[float], values: Sequence[Vector]) -> Vector:
        code = self._code
        (factor, total), *rest = sorted(zip(factors, values, strict=False), key=lambda t: t[0] != 1)
        total = total if factor == 1 else total * code.constant(factor)
        for factor, value in rest:
            if abs(factor) == 1:
                total = total + value if factor > 0 else total - value
            else:
                total = code.fma(value, code.constant(factor), total)
        return code.let(total)


def _both_ways(
    transform: Callable[[Sequence[Vector]], list[Vector]],
    size: int,
    read: Callable[[int, int], Vector],
) -> Iterator[tuple[int, int, Vector]]:
    """Transforms a square's columns and then its rows, loading and yielding as late as it can."""
    columns = [transform([read(y, x) for y in range(size)]) for x in range(size)]
    for y, row in enumerate(zip(*columns, strict=True)):
        for x, value in enumerate(transform(row)):
            yield y, x, value


@contextmanager
def _each_vector(code: Code, channels: int) -> Iterator[Index]:
    """The last vector overlaps its neighbour; computing those channels twice does no harm."""
    with code.loop(ceil_div(channels, code.lanes)) as vector:
        yield code.minimum(vector * code.lanes, max(0, channels - code.lanes))


class _Weights(NamedTuple):
    """The parts of the packed weights, from one panel on."""

    transformed: Pointer  # [panel][position][channel][nr]
    plain: Block  # [panel][channel][tap][nr]; only a patch that is computed again reads them
    filters: Filters
    masks: Pointer


def _from_filter(weights: _Weights, k: Index) -> tuple[Block, Filters]:
    plain = weights.plain._replace(start=weights.plain.at(0, k))
    return plain, Filters(*(numbers + k for numbers in weights.filters))


class _Outputs(NamedTuple):
    """Where results go, and what is added to them."""

    out: Image
    bias: Block | None
    residual: Image | None

    def moved(self, y: Index, x: Index, k: Index = 0) -> "_Outputs":
        bias = self.bias and self.bias._replace(start=self.bias.at(0, k))
        return _Outputs(
            self.out.moved(y, x, k), bias, self.residual and self.residual.moved(y, x, k)
        )

    def store(self, code: Code, value: Vector, count: int, act: str) -> None:
        added = self.residual and self.residual.pixels
        store_tile(code, [[value]], self.out.pixels, count, self.bias, act, added)


@dataclass(frozen=True)
class Winograd(Tiled[Conv2d]):
    family, rounds_more = "winograd", True

    m: int = knob(4, low=2, high=4)  # 3 counts as 2
    mr: int = knob(7, high=32)
    nv: int = knob(2, high=16)
    band: int = knob(1)
    unroll: int = knob(1, high=8)
    prefetch: int = knob(0, low=0, high=1)
    split: int = knob(1)  # parts of the output channels; each transforms the input for itself

    @classmethod
    def computes(cls, w: Workload, loop: type[Microkernel]) -> bool:
        if not isinstance(w, Conv2d):
            return False
        return (w.R, w.S) == (3, 3) and {w.groups, *w.stride, *w.dilation} == {1}

    def schedules(self, choices: Mapping[str, Any], threads: int) -> Iterator[Self]:
        w, target = self.workload, self.target
        for m in _POINTS:
            down, across = ceil_div(w.OH, m), ceil_div(w.OW, m)
            bands = [max(1, round(patches / across)) for patches in choices["patches"]]
            bands += [min(bands[-1], ceil_div(down, threads))]
            for band in dict.fromkeys(even_block(down, most) for most in bands):
                for mr, nv in self.shapes(choices, band * across, w.K):
                    splits = [1, min(threads, ceil_div(w.K, nv * target.lanes))]
                    for knobs in combinations(
                        unroll=choices["unroll"], prefetch=[0, 1], split=splits
                    ):
                        yield replace(self, m=m, mr=mr, nv=nv, band=band, **knobs)

    @property
    def patch(self) -> int:
        return self.m // 2 * 2

    @property
    def positions(self) -> int:
        return (self.patch + 2) ** 2

    @property
    def grid(self) -> tuple[int, int, int]:
        """Patches down and across the output, and patch rows in a band."""
        down = ceil_div(self.workload.OH, self.patch)
        return down, ceil_div(self.workload.OW, self.patch), min(self.band, down)

    @property
    def packed(self) -> Packed:
        w, filters = self.workload, round_up(self.workload.K, self.nr)
        each = self.positions * w.C + w.reduction + len(Filters._fields)
        return Packed(filters * each + round_up(w.C, self.target.lanes))

    @property
    def slack(self) -> float:
        return 6.0

    def estimate(self, threads: int) -> float:
        w, lanes, (down, across, band) = self.workload, self.target.lanes, self.grid
        bands, patches = ceil_div(down, band), band * across
        step = self.microkernel.step_cycles(patches, w.K) * down / band
        cycles = (
            self.positions * step * (w.C * (1 + 0.01 / self.unroll + 0.005 * self.prefetch) + 6)
        )
        parts = ceil_div(w.K, image.part_width(w.K, self.split, self.nr))
        vectors = down * across * (parts * ceil_div(w.C, lanes) + ceil_div(w.K, lanes))
        cycles += vectors * self.positions * (4.5 if w.layout == "nchw" else 3)
        weight_bytes = 4 * round_up(w.K, self.nr) * self.positions * w.C
        working_bytes = 4 * self.positions * patches * (w.C + self.nr)
        if working_bytes > self.target.l2_bytes * 0.7:
            cycles *= 1.15
        if weight_bytes / parts + working_bytes > self.target.l2_bytes * 0.9:
            cycles += bands * weight_bytes * (0.015 if self.prefetch else 0.03)
        cycles += weight_bytes * 0.1 * w.cold
        if not w.const:
            cycles += self.packed.elements * 0.32 / w.N
        return w.N * cycles * imbalance(parts * w.N * bands, threads)

    def _weights(self, packed: Pointer, first: Index) -> _Weights:
        w, filters = self.workload, round_up(self.workload.K, self.nr)
        plain = packed + filters * self.positions * w.C
        numbers = plain + filters * w.reduction
        return _Weights(
            packed + first * (self.positions * w.C),
            Block(plain + first * w.reduction, self.nr),
            Filters.at(numbers, filters, first),
            numbers + filters * len(Filters._fields),
        )

    def pack(self, code: Code, arguments: Arguments) -> None:
        w, nr, transforms = self.workload, self.nr, _Transforms(code, self.patch)
        masks = code.scratch(round_up(w.C, code.lanes))
        patch_guard.mark_channels(code, w, arguments.tensors[1], masks)
        with code.share(ceil_div(w.K, nr), arguments) as panel:
            source = Block(arguments.tensors[1] + panel * (nr * w.reduction), 1, w.reduction)
            own = self._weights(arguments.packed, panel * nr)
            with code.when(panel < 1):
                copy(code, Block(own.masks, 0), Block(masks, 0), 1, round_up(w.C, code.lanes))
            for _, width in code.tiles(w.K, nr, code.minimum(nr, w.K - panel * nr)):
                pack_panel(code, own.plain, source, w.reduction, width)
            with code.loop(self.nv) as vector:
                plain, filters = _from_filter(own, vector * code.lanes)
                patch_guard.measure_filters(code, w, self.patch, plain, masks, filters)
            to = Block(own.transformed, nr)
            with code.loop(w.C) as c, _each_vector(code, nr) as k:
                for y, x, value in _both_ways(
                    transforms.weights,
                    3,
                    lambda r, s: code.load(own.plain.at(c * 9 + r * 3 + s, k)),
                ):
                    code.store(to.at((y * (self.patch + 2) + x) * w.C + c, k), value)

    def run(self, code: Code, arguments: Arguments) -> None:
        w, m, (down, across, band) = self.workload, self.patch, self.grid
        bands, patches = ceil_div(down, band), band * across
        staging = image.claim_band(code, band * m + 2, across * m + 2, image.pixel_pitch(w.C))
        inputs = self._claim_planes(code, patches, image.pixel_pitch(round_up(w.C, code.lanes)))
        products = self._claim_planes(code, patches, self.nr)
        turned = image.claim_turned(code, w, band * m, self.nr)
        guard, part = Guard(code, w, m, across, band), image.part_width(w.K, self.split, self.nr)
        is_later = code.cell(code.indicator(False))  # than this thread's first band
        with image.share_parts(code, arguments, w.N * bands, w.K, part) as (task, first, extent):
            item, number = code.divide(task, bands)
            top, rows = number * (band * m), code.minimum(band, down - number * band)
            height = code.minimum(band * m, w.OH - top)
            source = image.input_image(w, arguments, item)
            # A band starts with the last two rows of the one above, which this thread may have.
            kept = code.indicator(code.all(number > 0, is_later.value > 0)) * 2
            code.assign(is_later, code.indicator(True))
            with code.when(kept > 0):
                above = Block(staging.moved(band * m).start, staging.row)
                copy(code, above._replace(start=staging.start), above, 2, staging.row)
                guard.carry_over()
            with code.loop(rows * m + 2 - kept) as y:  # each is measured while it is in L1
                image.stage(code, w, staging.moved(kept + y), source, top + kept + y, 1, w.C)
                guard.measure_pixels(staging, kept + y, self._weights(arguments.packed, 0).masks)
            with code.loop(rows) as y:
                guard.measure_patches(y, height - y * m)
                with code.loop(across) as x:
                    sides = staging.moved(y * m, x * m), inputs.moved(x=y * across + x)
                    code.call("transform_input", partial(self._transform_input, code), *sides)
            for within, width in code.tiles(w.K, self.nr, extent):
                j = first + within
                weights = self._weights(arguments.packed, j)
                for _, count in code.tiles(down, band, rows):
                    self._multiply(
                        code, inputs, weights.transformed, products, count * across, width
                    )
                out = image.output_image(w, arguments, item).moved(top, 0, j)
                bias, residual = (
                    image.channel_bias(arguments, j),
                    image.residual_image(arguments, out),
                )
                corner = _Outputs(turned or out, bias, residual)
                with code.loop(rows) as y, code.loop(across) as x:
                    code.call(
                        f"transform_output_{width}",
                        partial(self._transform_output, code, width),
                        products.moved(x=y * across + x),
                        corner.moved(y * m, x * m),
                        height - y * m,
                        w.OW - x * m,
                    )
                for k, count in code.tiles(width, code.lanes):
                    (plain, filters), own = _from_filter(weights, k), corner.moved(0, 0, k)
                    with guard.where_unsafe(rows, filters, own.bias, count) as (y, x):
                        code.call(
                            f"plain_patch_{count}",
                            partial(self._plain_patch, code, count),
                            staging.moved(y * m, x * m),
                            plain,
                            own.moved(y * m, x * m),
                            code.minimum(m, height - y * m),
                            code.minimum(m, w.OW - x * m),
                        )
                if turned:
                    for _, count in code.tiles(w.OH, band * m, height):
                        copy(code, out.pixels, turned.pixels, count * w.OW, width)

    def _claim_planes(self, code: Code, patches: int, pitch: int) -> Image:
        """Scratch by position, patch and channel. Odd strides spread positions over cache sets."""
        plane = round_up(patches * pitch, 16) | 16
        return Image(code.scratch(self.positions * plane), plane, pitch)

    def _transform_input(self, code: Code, source: Image, to: Image) -> None:
        size, channels = self.patch + 2, self.workload.C
        with _each_vector(code, channels) as c:
            for y, x, value in _both_ways(
                _Transforms(code, self.patch).input,
                size,
                lambda y, x: code.load(source.moved(y, x, c).start, channels),
            ):
                code.store(to.moved(y * size + x, 0, c).start, value)

    def _multiply(
        self, code: Code, inputs: Image, weights: Pointer, products: Image, patches: int, width: int
    ) -> None:
        channels, nr = self.workload.C, self.nr

        def body(height: int, a: Block, b: Block, out: Block, ahead: Ahead | None) -> None:
            sums = self.microkernel.tile(code, height, width)
            sums.multiply(a, b, code.tiles(channels, self.unroll), ahead=ahead)
            store_tile(code, sums.values, out, round_up(width, code.lanes))

        with code.loop(self.positions) as position:
            b = Block(weights + position * (channels * nr), nr)
            for i, height in code.tiles(patches, self.mr):
                ahead = None
                if self.prefetch:
                    strips = ceil_div(self.grid[1] * self.grid[2], self.mr)
                    following, strip = Block(b.at(channels), nr), code.divide(i, self.mr)[0]
                    ahead = tile.share_ahead(code, following, nr, strips, strip)
                a, out = (side.moved(position, i).pixels for side in (inputs, products))
                work = height * (patches // self.mr if height == self.mr else 1) * width
                code.call(
                    f"tile_{height}x{width}", partial(body, height), a, b, out, ahead, work=work
                )

    def _transform_output(
        self,
        code: Code,
        width: int,
        products: Image,
        to: _Outputs,
        rows_left: Index,
        columns_left: Index,
    ) -> None:
        w, m = self.workload, self.patch
        with _each_vector(code, width) as k:
            for y, x, value in _both_ways(
                _Transforms(code, m).output,
                m + 2,
                lambda y, x: code.load(products.moved(y * (m + 2) + x, 0, k).start),
            ):
                inside = (
                    y < (w.OH % m or m) or rows_left > y,
                    x < (w.OW % m or m) or columns_left > x,
                )
                with code.when(code.all(*inside)):
                    to.moved(y, x, k).store(code, value, min(width, code.lanes), w.act)

    def _plain_patch(
        self,
        code: Code,
        count: int,
        source: Image,
        weights: Block,
        to: _Outputs,
        rows: Index,
        columns: Index,
    ) -> None:
        """For one vector of filters. Two rows at a time give the sums enough chains."""
        w, m = self.workload, self.patch
        held = Image(code.stack(m * m * code.lanes), m * code.lanes, code.lanes)
        clear(code, held.pixels, m * m, code.lanes)
        with code.loop(code.cover(rows, 2)) as pair:
            for start, channels in code.tiles(w.C, tile.LONGEST_SUM // 9):
                tiles = [Tile(code, m, count) for _ in range(2)]
                with code.loop(channels) as c, code.loop(3) as r:
                    taps = weights._replace(start=weights.at((start + c) * 9 + r * 3))
                    for y, sums in enumerate(tiles):
                        first = source.moved(pair * 2 + y + r, 0, start + c).start
                        pixels = Block(first, source.pixel, source.pixel)
                        sums.multiply(pixels, taps, code.tiles(3, 3))
                for y, sums in enumerate(tiles):
                    sums.add(row := held.moved(pair * 2 + y).pixels)
                    store_tile(code, sums.values, row, code.lanes)
        with code.loop(rows) as y, code.loop(columns) as x:
            to.moved(y, x).store(code, code.load(held.moved(y, x).start), count, w.act)
