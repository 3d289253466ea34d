"""Products of int8 or bfloat16 by dot-product instructions, a word of several terms in each lane.

Integer sums are exact. With z for the value that stands for 0 in the data and y in the weights,

    sum (a - z) (b - y)  =  sum a b - z sum b  -  y (sum a 1 - z sum 1)

so a panel's head holds each column's sum of b, and for y it gains a vector of ones beside its own.
An instruction that takes data of the other signedness gets it shifted by 128, and z with it.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Self

from rlens_tvm.backends.blocks import ceil_div
from rlens_tvm.backends.cpu.code import Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.dots import PLAIN, PMADDUBSW, Dots, dots_for, dots_of_halves
from rlens_tvm.backends.cpu.templates.epilogue import Quantization, clipped
from rlens_tvm.backends.cpu.templates.microkernel import Microkernel, Packs, Ports
from rlens_tvm.backends.cpu.templates.moves import Block, clear, copy
from rlens_tvm.backends.cpu.templates.tile import Ahead, Tile
from rlens_tvm.backends.template import HotLoop
from rlens_tvm.ir.dtypes import BFLOAT16, INT8, INT32, UINT8, DType
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import InputError

_TURNED = 64  # terms that are transposed at a time


@dataclass(frozen=True)
class Words(Microkernel):
    prefix, packs = "narrow_", Packs.WEIGHTS

    dots: Dots = PLAIN
    has_head: bool = False
    ones: bool = False
    clips: bool = False

    @classmethod
    def takes(cls, w: Workload) -> bool:
        is_sum = isinstance(w, WeightedSum)
        return is_sum and (w.is_quantized or all(t.dtype == BFLOAT16 for t in w.tensors[:2]))

    @classmethod
    def suits(cls, w: WeightedSum, target: Target) -> bool:
        return dots_for(w, target) is not None

    @classmethod
    @cache
    def make(cls, w: WeightedSum, target: Target, mr: int, nv: int, keeps_type: bool) -> Self:
        if not (dots := dots_for(w, target, mr)):
            raise InputError(f"{target.mcpu} has no dot product of {w.dtype}; use gemm or direct")
        shift = {(INT8, UINT8): 128, (UINT8, INT8): -128}.get((w.data_dtype, dots.data), 0)
        fills_bytes = dots.depth * w.weights_dtype.bits >= 8
        weights = w.weights_dtype if keeps_type and fills_bytes else dots.weights
        own = dots, bool(shift or w.zero_a), w.zero_b, w.clip_b
        return cls(target, mr, nv, weights, dots.data, dots.depth, shift, *own)

    @classmethod
    def of_halves(cls, target: Target, mr: int, nv: int) -> Self:
        """For operands of 16 bits."""
        dots = dots_of_halves(target)
        return cls(target, mr, nv, dots.weights, dots.data, dots.depth, dots=dots)

    def tile(self, code: Code, rows: int, width: int) -> Tile:
        return _WordTile(code, rows, width, self)

    def hot_loop(self, unroll: int) -> HotLoop:
        vectors, pair = self.nv + self.ones, self.dots.rows
        spare = (not self.dots.accumulates) + 2 * (pair - 1)  # a pair of rows is joined from two
        spare += self.dots == PMADDUBSW  # its vector of ones
        return HotLoop(self.mr * vectors, vectors * pair, self.mr // pair, unroll, unroll, spare)

    def ports(self, rows: int, vectors: int) -> Ports:
        widening = 0.7 * (self.weights != self.dots.weights) * INT8.bits / self.weights.bits
        multiplies, vectors = 1 + (self.dots == PMADDUBSW), vectors + self.ones
        adds = rows * vectors * (not self.dots.accumulates)
        return Ports((rows + widening) * vectors * multiplies, load=rows + vectors, add=adds)

    @property
    def pitch(self) -> int:
        return (self.nv + self.ones) * self.target.lanes

    @property
    def head(self) -> int:
        return self.weights.held_by(INT32.size(self.pitch)) * self.has_head

    def reads_in_place(self, dtype: DType, is_row_major: bool, terms: int) -> bool:
        return dtype == self.data and is_row_major and terms % self.depth == 0

    def open_panel(self, code: Code, panel: Block) -> None:
        if self.head:
            head = (panel.start + -self.head).raw
            clear(code, Block(head, 0), 1, head.dtype.held_by(INT32.size(self.pitch)))

    def pack(
        self, code: Code, panel: Block, first: Index, source: Block, terms: int, width: int
    ) -> None:
        if source.column != 1:
            turned = Block(code.scratch(_TURNED * width, source.start.dtype), width)
            for k, count in code.tiles(terms, _TURNED):
                copy(code, turned, source._replace(start=source.at(k)), count, width)
                self.pack(code, panel, first + k, turned, count, width)
            return
        code.call(
            f"pack_{terms}x{width}_{source.row}",
            partial(self._pack, code, terms, width),
            panel._replace(start=panel.at(first)),
            source._replace(start=source.start.raw) if self.data.is_float else source,
            panel.start + -self.head if self.head else None,
        )

    def zero(self, code: Code, quantization: Quantization) -> Vector:
        shift = code.constant(self.shift, self.data.wide)
        return code.broadcast(quantization.zero_a) + shift if quantization.zero_a else shift

    def columns(self, code: Code, width: int) -> list[int]:
        """Where the vectors of a panel of that width start."""
        return [*range(0, width, code.lanes), *[self.pitch - code.lanes] * self.ones]

    def in_head(self, head: Pointer, column: int) -> Pointer:
        return (head + self.weights.held_by(INT32.size(column))).raw

    def _pack(
        self, code: Code, terms: int, width: int, to: Block, source: Block, head: Pointer | None
    ) -> None:
        columns = self.columns(code, width)
        places = {column: self.in_head(head, column) for column in columns} if head else {}
        sums = {column: code.cell(code.load_words(at, code.lanes)) for column, at in places.items()}
        for k, count in code.tiles(terms, self.depth):
            for column in columns:
                values = [
                    code.load(source.at(k + term, column), width - column)
                    if column < width
                    else code.constant(1, INT32)
                    for term in range(count)
                ]
                values = [clipped(code, value) for value in values] if self.clips else values
                self._store_words(code, to.at(k, column), values)
                if head:
                    code.assign(sums[column], sum(values, sums[column].value))
        for column, at in places.items():
            code.store_bits(at, sums[column].value)

    def _store_words(self, code: Code, to: Pointer, terms: list[Vector]) -> None:
        bits, number = self.weights.bits, partial(code.constant, dtype=INT32)
        fields = [(v & number(2**bits - 1)) << number(n * bits % 32) for n, v in enumerate(terms)]
        if self.depth * bits <= 32:
            code.store_bits(to, reduce(operator.or_, fields), self.depth * bits)
            return
        halves = [code.let(reduce(operator.or_, fields[n : n + 4], number(0))) for n in (0, 4)]
        for n, lanes in enumerate(((0, 4, 1, 5), (2, 6, 3, 7))):
            code.store_bits(to + 16 * n, code.shuffle(halves, lanes))


class _WordTile(Tile):
    """An instruction for two rows keeps a square of two rows by two columns in each register."""

    def __init__(self, code: Code, rows: int, width: int, words: Words) -> None:
        super().__init__(code, rows, width, words.data.wide)
        self._words, pair, zero = words, words.dots.rows, code.constant(0, words.data.wide)
        self._starts = [
            column + half * code.lanes // pair
            for column in words.columns(code, width)
            for half in range(pair)
        ]
        self._running = [
            [code.cell(zero) for _ in self._starts] for _ in range(ceil_div(rows, pair))
        ]

    def multiply(
        self,
        a: Block,
        b: Block,
        steps: Iterator[tuple[Index, int]],
        *,
        padded: bool = True,
        keep: Block | None = None,
        ahead: Ahead | None = None,
        rows: range | None = None,
    ) -> None:
        assert padded
        assert keep is None
        code, dots, rows = self._code, self._words.dots, rows or range(len(self._sums))
        for start, count in steps:
            for k in (start + turn for turn in range(0, count, dots.depth)):
                vectors = [self._weights(b.at(k, column)) for column in self._starts]
                self._fetch(ahead, k)
                for i in range(rows.start // dots.rows * dots.rows, rows.stop, dots.rows):
                    data = self._data([a.at(n, k) if n in rows else None for n in (i, i + 1)])
                    for cell, vector in zip(self._running[i // dots.rows], vectors, strict=True):
                        code.assign(cell, self.add_product(cell.value, data, vector))

    def finish(self, panel: Block, quantization: Quantization) -> None:
        code, words = self._code, self._words
        head, zero = panel.start + -words.head, words.zero(code, quantization)
        excess = [
            code.let(code.load_words(words.in_head(head, column), code.lanes) * zero)
            for column in (words.columns(code, self._width) if words.head else ())
        ]
        for i, cells in enumerate(self._sums):
            sums = self._row(i)
            if excess:
                sums = [code.let(own - over) for own, over in zip(sums, excess, strict=True)]
            for column, cell, value in zip(self._columns, cells, sums, strict=False):
                if quantization.zero_b:
                    value -= sums[-1] * code.load(
                        quantization.zero_b + column, self._width - column
                    )
                code.assign(cell, value)

    def _row(self, i: int) -> list[Vector]:
        registers = [cell.value for cell in self._running[i // self._words.dots.rows]]
        if self._words.dots.rows == 1:
            return registers
        lanes = [lane + i % 2 * 2 for lane in (0, 1, 4, 5)]
        return [
            self._code.shuffle(registers[n : n + 2], lanes) for n in range(0, len(registers), 2)
        ]

    def _weights(self, at: Pointer) -> Vector:
        code, dots = self._code, self._words.dots
        return code.load(at) if dots == PLAIN else code.load_words(at, code.lanes, dots.weights)

    def _data(self, rows: list[Pointer | None]) -> Vector:
        code, dots = self._code, self._words.dots
        if dots.rows == 1:
            assert rows[0]
            return (
                code.broadcast(rows[0])
                if dots == PLAIN
                else code.spread(code.load_words(rows[0], 1))
            )
        absent = code.shuffle([code.constant(0, INT32)], range(2))
        return code.shuffle([code.load_words(at, 2) if at else absent for at in rows], range(4))

    def add_product(self, sums: Vector, data: Vector, weights: Vector) -> Vector:
        if self._words.dots == PLAIN:
            return sums + data * weights
        return self._code.instruction(self._words.dots.symbol, sums, data, weights)
