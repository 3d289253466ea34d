"""What the two product templates share: a block's tile of the output, and the pipeline to it.

for each slice of bk steps of the sum
  wait at the one barrier
  start to fetch a later slice of both operands from global memory
  multiply this slice, from shared memory, into the register tile
  put what was fetched into the stage of shared memory that the last slice has left
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from rlens_tvm.backends.blocks import ceil_div
from rlens_tvm.backends.cuda.grid import Grid
from rlens_tvm.backends.cuda.template import L2_BYTES_A_CYCLE
from rlens_tvm.backends.cuda.templates.panels import Feed, Feeder, Panel
from rlens_tvm.backends.cuda.templates.product import (
    Product,
    as_product,
    reorders_weights,
    vector_width,
    within,
)
from rlens_tvm.backends.cuda.templates.sums import Summing
from rlens_tvm.backends.statements import Index, Pointer
from rlens_tvm.backends.template import Packed
from rlens_tvm.ir.gpu import generation
from rlens_tvm.ops.conv2d import Conv2d

_BAND = 8  # blocks go down bands of this many rows, so that those running together share L2


class Place(NamedTuple):
    """A block's part of the sum, its item, and the first row and column of its tile."""

    part: Index
    item: Index
    row: Index
    column: Index


@dataclass(frozen=True)
class Blocked(Summing):
    @property
    def transposes_weights(self) -> bool:
        return False

    @property
    def product(self) -> Product:
        return as_product(self.workload, self.transposes_weights)

    @property
    def slices(self) -> int:
        """In each part of the sum."""
        return ceil_div(self.workload.reduction, self.panels[0].depth * self.split)

    @property
    def parts(self) -> int:
        return ceil_div(self.workload.reduction, self.panels[0].depth * self.slices)

    @property
    def may_be_default(self) -> bool:
        return not any(feed.has_conflicts for feed in self.feeds)

    @property
    @abstractmethod
    def panels(self) -> tuple[Panel, Panel]: ...

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    def packed(self) -> Packed:
        w, packs = self.workload, self.transposes_weights or reorders_weights(self.workload)
        return Packed(w.tensors[1].size, w.dtype) if packs else Packed()

    @cached_property
    def feeds(self) -> list[Feed]:
        feeds, tensors = [], self.workload.tensors
        for matrix, panel in zip((self.product.a, self.product.b), self.panels, strict=True):
            dtype = tensors[matrix.tensor].dtype
            extent = panel.depth if matrix.by_rows else panel.rows
            widest = panel.dtype if panel.by_rows == matrix.by_rows else dtype
            width = vector_width(matrix, extent, widest)
            turns = ceil_div(panel.rows * panel.depth // width, self.threads)
            as_is = (panel.dtype, panel.by_rows) == (dtype, matrix.by_rows)
            able = generation(self.target.mcpu) >= 80 and width * dtype.nbytes >= 4
            feeds.append(Feed(matrix, panel, width, turns, as_is, as_is and able))
        return feeds

    @property
    def blocks(self) -> int:
        return self.parts * self.product.items * math.prod(self._blocks_each_way)

    @property
    def stage_bytes(self) -> int:
        return sum(panel.size * panel.dtype.nbytes for panel in self.panels)

    @property
    def staging_registers(self) -> int:
        """What is on its way to shared memory, and the addresses that it comes from."""
        item = self.workload.dtype.nbytes
        return sum(
            f.turns * ((0 if f.background else ceil_div(f.width * item, 4)) + 1 + f.matrix.gathered)
            for f in self.feeds
        )

    def pipeline_work(self, multiply_cycles: float, stages: int) -> tuple[float, float]:
        """`block_work`, given the cycles that multiplying one slice takes."""
        a, b = self.panels
        slices, warps = self.slices, self.launch.warps
        moves = sum(
            f.turns
            * (3 + 10 * f.matrix.gathered + (not f.background) + 2 * f.width * (not f.as_is))
            * (1 + f.has_conflicts)
            for f in self.feeds
        )
        fetching = (a.rows + b.rows) * a.depth * self.workload.dtype.nbytes / L2_BYTES_A_CYCLE
        each = max(multiply_cycles + (moves + 12) * warps / 4, fetching) + 0.2 * fetching
        ahead = stages - 1 if all(feed.background for feed in self.feeds) else 1
        return slices * each + a.rows * b.rows / 8, 2 + slices / ahead

    def pack(self, grid: Grid) -> None:
        if isinstance(w := self.workload, Conv2d):
            self.transpose_weights(grid, w.C // w.groups, w.R * w.S)
        else:
            self.transpose_weights(grid, w.K, w.N)

    def place(self, grid: Grid) -> Place:
        (down, across), items = self._blocks_each_way, self.product.items
        band, tiles = math.gcd(down, _BAND), down * across
        part, number = grid.divide(grid.block, items * tiles) if self.parts > 1 else (0, grid.block)
        item, number = grid.divide(number, tiles) if items > 1 else (0, number)
        rest, row = grid.divide(number, band)
        bands, column = grid.divide(rest, across)
        a, b = self.panels
        top, left = grid.let((bands * band + row) * a.rows), grid.let(column * b.rows)
        return Place(part, item, top, left)

    def pipeline(
        self, grid: Grid, place: Place, stages: int, multiply: Callable[[Pointer, Pointer], None]
    ) -> None:
        """`multiply` gets the two panels of a slice."""
        a, b = self.panels
        shared, slices = grid.shared(a.dtype), self.slices
        feeders = [
            Feeder(grid, feed, self.product.k, a.depth * slices, place.item, first)
            for feed, first in zip(self.feeds, place[2:], strict=True)
        ]
        background = any(feed.background for feed in self.feeds)

        def panels(number: Index) -> tuple[Pointer, Pointer]:
            start = shared + grid.let(grid.divide(number, stages)[1] * (a.size + b.size))
            return start, grid.pin(start + a.size, b.dtype)

        def load(number: Index, meanwhile: Callable[[], None]) -> None:
            to = panels(number)
            with grid.when(number < slices):
                for feeder, panel in zip(feeders, to, strict=True):
                    feeder.fetch((place.part * slices + number) * a.depth, panel)
            if background:
                grid.call("close_copies")  # an empty group too, because waiting counts groups
            meanwhile()
            with grid.when(number < slices):
                for feeder, panel in zip(feeders, to, strict=True):
                    feeder.deposit(panel)

        for early in range(stages - 1):
            load(early, lambda: None)
        with grid.loop(slices) as number:
            if background:
                grid.call(f"await_copies<{stages - 2}>")
            grid.barrier()
            load(number + (stages - 1), lambda: multiply(*panels(number)))

    def store(
        self, grid: Grid, place: Place, row: Index, column: Index, sums: Pointer, count: int
    ) -> None:
        """Finishes `count` neighbouring outputs. `column` in the tile is a multiple of that."""
        w, p, (a, b) = self.workload, self.product, self.panels
        width = vector_width(p.out, count, w.out)
        m = grid.let(place.row + row)

        def channel_at(n: Index, i: Index) -> Index:
            return p.channel(place.item, m, n + i)

        for first in range(0, count, width):
            n = grid.let(place.column + column + first)
            with grid.when(grid.all(within(m, p.a.rows, a.rows), within(n, p.b.rows, b.rows))):
                at, channel = p.out.locate(grid, place.item, m, n)[0], partial(channel_at, n)
                self.output(grid, place.part, at, sums + first, width, channel)

    @property
    def _blocks_each_way(self) -> tuple[int, int]:
        p, (a, b) = self.product, self.panels
        return ceil_div(p.a.rows, a.rows), ceil_div(p.b.rows, b.rows)
