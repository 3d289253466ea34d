"""What the two product templates share: a block's tile of the output, and the pipeline to it.

for each slice of bk steps of the sum
  wait at the one barrier
  start to fetch a later slice of both operands from global memory
  multiply this slice, from shared memory, into the register tile
  put what was fetched into the stage of shared memory that the last slice has left
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from rlens_tvm.backends.blocking import ceil_div
from rlens_tvm.backends.cuda.template import VECTOR_BYTES, GpuTemplate
from rlens_tvm.backends.cuda.templates.product import (
    Matrix,
    Product,
    as_product,
    reorders_weights,
    vector_width,
)
from rlens_tvm.backends.template import Packed
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.gpu import generation
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.workload import Workload

if TYPE_CHECKING:
    from rlens_tvm.backends.cuda.grid import Grid
    from rlens_tvm.backends.statements import Index, Pointer

_BAND = 8  # blocks go down bands of this many rows, so that those running together share L2
_L2_BYTES_A_CYCLE = 24  # for each multiprocessor


class Panel(NamedTuple):
    """One operand's slice in one stage of shared memory."""

    rows: int
    depth: int
    dtype: DType
    by_rows: bool

    @property
    def pitch(self) -> int:
        """One vector of padding spreads the lines over the banks."""
        vector = VECTOR_BYTES // self.dtype.nbytes
        return (ceil_div(self.depth if self.by_rows else self.rows, vector) + 1) * vector

    @property
    def size(self) -> int:
        return self.pitch * (self.rows if self.by_rows else self.depth)

    def offset(self, row: Index, k: Index) -> Index:
        return row * self.pitch + k if self.by_rows else k * self.pitch + row


class Feed(NamedTuple):
    """How one operand gets into its panel."""

    matrix: Matrix
    panel: Panel
    width: int  # of the vectors that are fetched
    turns: int  # vectors for each thread
    as_is: bool  # a vector lands unchanged
    background: bool  # and needs no registers on its way


class Place(NamedTuple):
    """A block's item, and the first row and column of its tile."""

    item: Index
    row: Index
    column: Index


@dataclass(frozen=True)
class Blocked(GpuTemplate[Matmul | Conv2d]):
    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return isinstance(workload, Matmul | Conv2d)

    @property
    def product(self) -> Product:
        return as_product(self.workload)

    @property
    @abstractmethod
    def panels(self) -> tuple[Panel, Panel]: ...

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    def packed(self) -> Packed:
        w = self.workload
        return Packed(w.tensors[1].size, w.dtype) if reorders_weights(w) else Packed()

    @cached_property
    def feeds(self) -> list[Feed]:
        feeds, dtype = [], self.workload.dtype
        for matrix, panel in zip((self.product.a, self.product.b), self.panels, strict=True):
            extent = panel.depth if matrix.by_rows else panel.rows
            width = vector_width(matrix, extent, VECTOR_BYTES // dtype.nbytes)
            turns = ceil_div(panel.rows * panel.depth // width, self.threads)
            as_is = (panel.dtype, panel.by_rows) == (dtype, matrix.by_rows)
            able = generation(self.target.mcpu) >= 80 and width * dtype.nbytes >= 4
            feeds.append(Feed(matrix, panel, width, turns, as_is, as_is and able))
        return feeds

    @property
    def blocks(self) -> int:
        return self.product.items * math.prod(self._blocks_each_way)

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
        slices, warps = ceil_div(self.product.k, a.depth), self.launch.warps
        moves = sum(
            f.turns
            * (3 + 10 * f.matrix.gathered + (not f.background) + 2 * f.width * (not f.as_is))
            for f in self.feeds
        )
        fetching = (a.rows + b.rows) * a.depth * self.workload.dtype.nbytes / _L2_BYTES_A_CYCLE
        each = max(multiply_cycles + (moves + 12) * warps / 4, fetching) + 0.2 * fetching
        ahead = stages - 1 if all(feed.background for feed in self.feeds) else 1
        return slices * each + a.rows * b.rows / 8, 2 + slices / ahead

    def pack(self, grid: Grid) -> None:
        w, (source, to) = self.workload, grid.tensors
        assert isinstance(w, Conv2d)
        channels, at = w.C // w.groups, grid.let(grid.block * grid.launch.threads + grid.thread)
        with grid.when(at < self.packed.elements):
            filter_, within = grid.divide(at, w.reduction)
            tap, channel = grid.divide(within, channels)
            grid.move(to + at, source + ((filter_ * channels + channel) * (w.R * w.S) + tap), 1)

    def place(self, grid: Grid) -> Place:
        down, across = self._blocks_each_way
        many, band = self.product.items > 1, math.gcd(down, _BAND)
        item, number = grid.divide(grid.block, down * across) if many else (0, grid.block)
        rest, row = grid.divide(number, band)
        bands, column = grid.divide(rest, across)
        a, b = self.panels
        return Place(item, grid.let((bands * band + row) * a.rows), grid.let(column * b.rows))

    def pipeline(
        self, grid: Grid, place: Place, stages: int, multiply: Callable[[Pointer, Pointer], None]
    ) -> None:
        """`multiply` gets the two panels of a slice."""
        a, b = self.panels
        shared, slices = grid.shared(a.dtype), ceil_div(self.product.k, a.depth)
        feeders = [
            _Feeder(grid, self.product.k, feed, place.item, first)
            for feed, first in zip(self.feeds, place[1:], strict=True)
        ]
        background = any(feed.background for feed in self.feeds)

        def panels(number: Index) -> tuple[Pointer, Pointer]:
            start = shared + grid.let(grid.divide(number, stages)[1] * (a.size + b.size))
            return start, start + a.size

        def load(number: Index, meanwhile: Callable[[], None]) -> None:
            to = panels(number)
            with grid.when(number < slices):
                for feeder, panel in zip(feeders, to, strict=True):
                    feeder.fetch(number * a.depth, panel)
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
        width = vector_width(p.out, count, VECTOR_BYTES // w.out.nbytes)
        m = grid.let(place.row + row)
        with grid.loop(count // width, unroll=True) as piece:
            n = grid.let(place.column + column + piece * width)
            with grid.when(grid.all(_within(m, p.a.rows, a.rows), _within(n, p.b.rows, b.rows))):
                at, vector = p.out.locate(grid, place.item, m, n)[0], grid.registers(width, w.out)
                if w.residual:
                    grid.move(vector, grid.tensors[-2] + at, width)
                with grid.loop(width, unroll=True) as i:
                    value = grid.read(sums + (piece * width + i))
                    if w.bias:
                        value += grid.read(grid.tensors[2] + p.bias(place.item, m, n + i))
                    if w.residual:
                        value += grid.read(vector + i)
                    grid.write(vector + i, value if w.act == "none" else grid.apply(w.act, value))
                grid.move(grid.tensors[-1] + at, vector, width)

    @property
    def _blocks_each_way(self) -> tuple[int, int]:
        p, (a, b) = self.product, self.panels
        return ceil_div(p.a.rows, a.rows), ceil_div(p.b.rows, b.rows)


def _within(index: Index, total: int, step: int) -> Any:
    """No test is written where whole steps cover the total."""
    return total % step == 0 or index < total


class _Feeder:
    """One thread's share of moving an operand into shared memory."""

    def __init__(self, grid: Grid, k: int, feed: Feed, item: Index, first_row: Index) -> None:
        self._grid, self._k, self._feed, self._item, self._first = grid, k, feed, item, first_row
        self._tensor = grid.tensors[feed.matrix.tensor]
        if not feed.background:
            self._held = grid.registers(feed.turns * feed.width, self._tensor.dtype)

    def fetch(self, first_k: Index, to: Pointer) -> None:
        grid, (matrix, panel, width, *_, background) = self._grid, self._feed
        for turn, row, k in self._vectors():
            at_row, at_k = grid.let(self._first + row), grid.let(first_k + k)
            offset, inside = matrix.locate(grid, self._item, at_row, at_k)
            bounds = _within(at_row, matrix.rows, panel.rows), _within(at_k, self._k, panel.depth)
            source, valid = self._tensor + offset, grid.all(inside, *bounds)
            if background:
                grid.start_copy(to + panel.offset(row, k), source, width, valid)
            else:
                grid.move(self._held + turn * width, source, width, valid)

    def deposit(self, to: Pointer) -> None:
        grid, (matrix, panel, width, _, as_is, background) = self._grid, self._feed
        for turn, row, k in () if background else self._vectors():
            if as_is:
                grid.move(to + panel.offset(row, k), self._held + turn * width, width)
                continue
            with grid.loop(width, unroll=True) as i:
                at = panel.offset(row, k + i) if matrix.by_rows else panel.offset(row + i, k)
                grid.write(to + at, grid.read(self._held + (turn * width + i)))

    def _vectors(self) -> Iterator[tuple[Index, Index, Index]]:
        """Neighbouring threads take neighbouring vectors, so that their loads merge."""
        grid, (matrix, panel, width, turns, *_) = self._grid, self._feed
        threads, in_line = (
            grid.launch.threads,
            (panel.depth if matrix.by_rows else panel.rows) // width,
        )
        line, along = grid.divide(grid.thread, in_line)
        with grid.loop(turns, unroll=True) as turn:
            number = grid.let(turn * threads + grid.thread)
            if threads % in_line:
                line, along = grid.divide(number, in_line)
            else:  # the compiler does not see by itself that `along` is the same in every turn
                line = grid.let(line + turn * (threads // in_line))
            with grid.when(_within(number, panel.rows * panel.depth // width, threads)):
                yield (turn, line, along * width) if matrix.by_rows else (turn, along * width, line)
