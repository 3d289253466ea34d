"""Matrix-vector products, and others with a few rows or columns.

Each value of the large operand is used only a few times, so it goes straight from global memory to
registers. Threads share a sum, and add up their parts in shared memory at the end.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

from rlens_tvm.backends.blocks import ceil_div
from rlens_tvm.backends.cuda.grid import Grid
from rlens_tvm.backends.cuda.template import ADDRESSING, L2_BYTES_A_CYCLE
from rlens_tvm.backends.cuda.templates.product import Matrix, as_product, vector_width, within
from rlens_tvm.backends.cuda.templates.sums import Summing
from rlens_tvm.backends.statements import Index, Pointer
from rlens_tvm.backends.template import HotLoop, knob
from rlens_tvm.ir.gpu import WARP, Launch
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.workload import Workload

_FEW = 8


def _operands(workload: Matmul | Conv2d) -> list[Matrix]:
    """The small one, and the large."""
    product = as_product(workload)
    return sorted((product.a, product.b), key=lambda matrix: matrix.rows)


@dataclass(frozen=True)
class Skinny(Summing):
    family = "skinny"

    tm: int = knob(1, high=8)  # a thread's rows of the small operand
    tn: int = knob(4, high=16)  # and of the large one
    tk: int = knob(4, high=16)  # its neighbouring terms of the sum
    tx: int = knob(4, high=256)  # threads across the large operand's rows
    ty: int = knob(32, high=256)  # and along the sum
    split: int = knob(1, high=64)  # blocks that share a sum

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return isinstance(workload, Matmul)

    @classmethod
    def space(cls, workload: Matmul | Conv2d, target: Target, threads: int) -> Iterator[Self]:
        (small, large), choices = _operands(workload), cls.choices(target)
        width = vector_width(large, large.run, workload.dtype)

        def knobs(lines: int, along: int, block: int) -> dict[str, int]:
            pairs = [(width, along), (lines, block // along)]
            (tk, ty), (tn, tx) = pairs if large.by_rows else pairs[::-1]
            return {"tm": small.rows, "tn": tn, "tk": tk, "tx": tx, "ty": ty}

        every = (
            cls(workload, target, **knobs(lines, along, block))
            for lines in choices["lines"]
            for along in choices["along"]
            for block in choices["block"]
            if small.rows <= _FEW and along <= block
        )
        return cls.with_splits(cls.launchable(every))

    @property
    def turns(self) -> int:
        return ceil_div(self.workload.reduction, self.tk * self.ty * self.split)

    @property
    def parts(self) -> int:
        return ceil_div(self.workload.reduction, self.tk * self.ty * self.turns)

    @property
    def _tiles(self) -> tuple[int, int]:
        small, large = _operands(self.workload)
        return ceil_div(small.rows, self.tm), ceil_div(large.rows, self.tn * self.tx)

    @property
    def _pitch(self) -> int:
        return self.tm * self.tn * self.tx | 1

    @cached_property
    def launch(self) -> Launch:
        blocks = self.parts * as_product(self.workload).items * self._tiles[0] * self._tiles[1]
        return Launch(blocks, self.tx * self.ty, 4 * self.ty * self._pitch)

    @property
    def hot_loop(self) -> HotLoop:
        loaded = ceil_div(self.tn * self.tk * self.workload.dtype.nbytes, 4)
        held = self.tm * self.tk + loaded + 2 * self.tn + ADDRESSING
        return HotLoop(self.tm * self.tn, held, loaded, 1, self.tk)

    @property
    def block_work(self) -> tuple[float, float]:
        item, values = self.workload.dtype.nbytes, self.tn * self.tk
        by_rows = _operands(self.workload)[1].by_rows
        in_line = item * (self.tk * self.ty if by_rows else self.tn * self.tx)
        fetching = self.launch.threads * values * item / L2_BYTES_A_CYCLE * max(1, 128 / in_line)
        issue = (values * self.tm + (values + self.tm * self.tk) * (0.5 + (item < 4)) + 10) / 4
        adding = self.tm * self.tn * self.launch.warps + self.ty * ceil_div(self._pitch, WARP)
        return self.turns * max(issue * self.launch.warps, fetching) + adding, 1 + self.turns

    def run(self, grid: Grid) -> None:
        p, (small, large) = as_product(self.workload), _operands(self.workload)
        rest, across = grid.divide(grid.block, self._tiles[1])
        rest, down = grid.divide(rest, self._tiles[0])
        part, item = grid.divide(rest, p.items)
        top, left = grid.let(down * self.tm), grid.let(across * (self.tn * self.tx))
        # Neighbouring threads go the way that the large operand lies in memory.
        slow, fast = grid.divide(grid.thread, self.ty if large.by_rows else self.tx)
        x, y = (slow, fast) if large.by_rows else (fast, slow)
        step = self.tk * self.ty

        def tile(
            matrix: Matrix, first: Index, rows: int, cover: int, k: Index
        ) -> list[list[Pointer]]:
            tensor = grid.tensors[matrix.tensor]
            lines, length = (rows, self.tk) if matrix.by_rows else (self.tk, rows)
            width = vector_width(matrix, length, tensor.dtype)
            held = grid.registers(lines * length, tensor.dtype)
            for start in range(0, lines * length, width):
                i, j = divmod(start, length)[:: 1 if matrix.by_rows else -1]
                bounds = (
                    within(first + i, matrix.rows, cover),
                    within(k + j, p.k, step * self.turns),
                )
                source = tensor + matrix.locate(grid, item, first + i, k + j)[0]
                grid.move(held + start, source, width, grid.all(*bounds))
            strides = (length, 1) if matrix.by_rows else (1, length)
            return [
                [held + (i * strides[0] + j * strides[1]) for j in range(self.tk)]
                for i in range(rows)
            ]

        sums = grid.registers(self.tm * self.tn, self.sum_type, fill=0)
        with grid.loop(self.turns) as turn:
            k = grid.let((part * self.turns + turn) * step + y * self.tk)
            many = tile(large, left + x * self.tn, self.tn, self.tn * self.tx, k)
            for i, row in enumerate(tile(small, top, self.tm, self.tm, k)):
                for j, column in enumerate(many):
                    for a, b in zip(row, column, strict=True):
                        grid.multiply_add(sums + (i * self.tn + j), a, b)
        shared, columns = grid.shared(self.sum_type), self.tn * self.tx
        with grid.loop(self.tm, unroll=True) as i, grid.loop(self.tn, unroll=True) as j:
            at = y * self._pitch + i * columns + x * self.tn + j
            grid.write(shared + at, grid.read(sums + (i * self.tn + j)))
        grid.barrier()
        for first in range(0, self.tm * columns, grid.launch.threads):
            i, j = grid.divide(own := grid.let(first + grid.thread), columns)
            with grid.when(grid.all(i < self.tm, top + i < small.rows, left + j < large.rows)):
                total = grid.registers(1, self.sum_type, fill=0)
                with grid.loop(self.ty, unroll=True) as other:
                    grid.increase(total, grid.read(shared + (other * self._pitch + own)))
                m, n = (top + i, left + j)[:: 1 if small is p.a else -1]
                to = p.out.locate(grid, item, m, n)[0]
                self.output(grid, part, to, total, 1, partial(operator.add, n))
