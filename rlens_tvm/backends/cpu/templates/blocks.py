"""Products with weights of 4 or 8 bits in blocks, which stay packed.

for each block of mc rows
  round its rows to int8                       (if the workload allows, and the CPU gains by it)
  for each panel of nv vectors, shared among threads
    for each strip of mr rows: one register tile, which widens the weights as it reads them

Many rows of floats share one widened copy of the panel instead. A panel is a record for each block
of terms: its words, with a column in each lane, and then its scales and any zero points.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple, Self

from rlens_tvm.backends.blocks import ceil_div, combinations, even_block, imbalance, pieces
from rlens_tvm.backends.cpu.code import Arguments, Cell, Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.dots import PAIRS, PMADDWD, Dots, dots_of_nibbles
from rlens_tvm.backends.cpu.templates.epilogue import ROUNDER, store_tile
from rlens_tvm.backends.cpu.templates.moves import Block, across, clear, copy
from rlens_tvm.backends.cpu.templates.tile import LINE_BYTES, LONGEST_SUM, Tile
from rlens_tvm.backends.cpu.templates.tiled import with_weights
from rlens_tvm.backends.template import CpuTemplate, HotLoop, Packed, knob
from rlens_tvm.ir.dtypes import INT8, INT32, UINT8
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.blocked import STEPS, Blocked
from rlens_tvm.ops.workload import Workload

_FEW_ROWS = 3  # with more, widening a panel once costs less
_AHEAD_BYTES = 2048
_LONGEST_PAIRS = 32  # terms whose products' pairs fit in 16 bits


class _Record(NamedTuple):
    words: Block
    scales: Pointer
    zeros: Pointer


class _Rounded(NamedTuple):
    """Rows of A in int8. Each eight have their even terms first, as a word's low nibbles do."""

    values: Block
    notes: Block  # for each block of terms, its step and the sum of its values

    def row(self, i: Index) -> "_Rounded":
        return _Rounded(*(block._replace(start=block.at(i)) for block in self))


@dataclass(frozen=True)
class Blocks(CpuTemplate[Blocked]):
    family, can_vary = "blocks", True

    mr: int = knob(4, high=16)
    nv: int = knob(2, high=8)
    mc: int = knob(64, high=1024)
    prefetch: int = knob(1, low=0, high=1)

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return isinstance(workload, Blocked)

    @classmethod
    def space(cls, workload: Blocked, target: Target, threads: int) -> Iterator[Self]:
        w, choices = workload, cls.choices(target)
        for tile in combinations(
            mr=[min(mr, w.M) for mr in choices["mr"]],
            nv=[min(nv, ceil_div(w.N, target.lanes)) for nv in choices["nv"]],
        ):
            rows = [even_block(w.M, most, tile["mr"]) for most in choices["mc"]]
            for knobs in combinations(mc=rows, prefetch=[0, 1]):
                template = cls(w, target, **tile, **knobs)
                if template.hot_loop.registers <= target.registers + choices["over_limit"]:
                    yield template

    @property
    def nr(self) -> int:
        return self.nv * self.target.lanes

    @property
    def dots(self) -> Dots | None:
        w = self.workload
        return dots_of_nibbles(self.target) if w.round_a and w.bits == 4 else None

    @property
    def words(self) -> int:
        """In a column of one block."""
        return self.workload.block * self.workload.bits // 32

    @property
    def record_bytes(self) -> int:
        w = self.workload
        return self.nr * (4 * self.words + w.tensors[2].dtype.nbytes + w.zeros)

    @property
    def packed(self) -> Packed:
        w = self.workload
        return Packed(ceil_div(w.N, self.nr) * (w.K // w.block) * self.record_bytes, UINT8)

    @property
    def hot_loop(self) -> HotLoop:
        held, spare = (2 * self.nv, 2) if self.dots else (self.nv, 0)
        if not self.dots and self.workload.M <= _FEW_ROWS:
            held, spare = 3 * self.nv + self.mr * self.nv, 2
        return HotLoop(self.mr * self.nv, held, self.mr, 1, 2, spare, in_order=bool(self.dots))

    def estimate(self, threads: int) -> float:
        w, vectors = self.workload, ceil_div(self.workload.N, self.target.lanes)
        cycles, row_blocks = 0.0, ceil_div(w.M, self.mc)
        for rows, strips in pieces(w.M, self.mr):
            for nv, panels in pieces(vectors, self.nv):
                term = max(rows * nv / 2, 4) + (rows + nv) / 25
                if self.dots:
                    term = (rows * nv * (4 + 56 / w.block) + 3 * nv + rows) / 32 + 0.05
                elif w.M <= _FEW_ROWS:
                    term = max(nv * (rows + 3) / 3.5, 2)
                cycles += strips * panels * w.K * term
        cycles += row_blocks * vectors * w.K * (0.02 if self.dots or w.M <= _FEW_ROWS else 1.5)
        if self.mc * w.K * (1 if self.dots else 4) > self.target.l2_bytes * 0.6:
            cycles *= 1.05
        cycles = with_weights(w, cycles, self.packed.nbytes, bool(self.prefetch))
        return cycles * imbalance(ceil_div(w.N, self.nr), threads)

    def _record(self, code: Code, panel: Pointer, block: Index) -> _Record:
        start, scales = panel + block * self.record_bytes, self.workload.tensors[2].dtype
        return _Record(
            Block(code.retyped(start, INT32), self.nr),
            code.retyped(start + 4 * self.words * self.nr, scales),
            start + (self.record_bytes - self.nr),
        )

    def _panels(self, code: Code, arguments: Arguments) -> Iterator[tuple[Pointer, Index, int]]:
        """This thread's, each with its first column and its width."""
        w, nr = self.workload, self.nr
        with code.share(ceil_div(w.N, nr), arguments) as number:
            panel = arguments.packed + number * (w.K // w.block * self.record_bytes)
            for _, width in code.tiles(w.N, nr, code.minimum(nr, w.N - number * nr)):
                yield panel, number * nr, width

    def pack(self, code: Code, arguments: Arguments) -> None:
        blocks = self.workload.K // self.workload.block
        for panel, first, width in self._panels(code, arguments):
            clear(code, Block(panel, 0), 1, blocks * self.record_bytes)
            with code.loop(blocks) as block:
                to, at = self._record(code, panel, block), first * blocks + block
                words = code.retyped(arguments.tensors[1], INT32) + at * self.words
                copy(code, to.words, Block(words, 1, blocks * self.words), self.words, width)
                for own, source in zip(
                    (to.scales, to.zeros), arguments.tensors[2:-1], strict=False
                ):
                    copy(code, Block(own, 1), Block(source + at, blocks), width, 1)

    def run(self, code: Code, arguments: Arguments) -> None:
        w, mc = self.workload, ceil_div(min(self.mc, self.workload.M), self.mr) * self.mr
        m, blocks = (*arguments.sizes, w.M)[0], w.K // w.block
        sizes = (w.K, INT8), (2 * blocks, w.tensors[0].dtype)
        rounded = _Rounded(*(Block(code.scratch(mc * n * bool(self.dots), t), n) for n, t in sizes))
        wide = Block(code.scratch(w.K * self.nr * (not self.dots)), self.nr)
        held = Block(code.scratch(self.mr * self.nr), self.nr)
        with code.loop(code.cover(m, mc)) as row_block:
            top, rows = row_block * mc, code.minimum(mc, m - row_block * mc)
            a = Block(arguments.tensors[0] + top * w.K, w.K)
            if self.dots:
                with code.loop(rows) as i:
                    code.call("round_row", partial(self._round, code), a.at(i), rounded.row(i))
            for panel, first, width in self._panels(code, arguments):
                for is_many in code.cases(not self.dots and m > _FEW_ROWS):
                    if is_many:
                        code.call(f"widen_{width}", partial(self._widen, code, width), panel, wide)
                    for i, height in code.tiles(m, self.mr, rows):
                        data = rounded.row(i) if self.dots else a._replace(start=a.at(i))
                        tile = self._of_integers if self.dots else self._of_floats
                        if self.dots or is_many or height <= _FEW_ROWS:
                            code.call(
                                f"tile_{height}x{width}{'_wide' * is_many}",
                                partial(self._plain if is_many else tile, code, height, width),
                                data,
                                wide if is_many else panel,
                                held,
                                Block(arguments.tensors[-1] + ((top + i) * w.N + first), w.N),
                                work=height * width * (1 + is_many),
                            )

    def _records(self, code: Code, panel: Pointer) -> Iterator[tuple[Index, _Record]]:
        with code.loop(self.workload.K // self.workload.block) as block:
            for offset in range(0, self.record_bytes * self.prefetch, LINE_BYTES):
                code.prefetch(panel + (block * self.record_bytes + _AHEAD_BYTES + offset), level=2)
            yield block, self._record(code, panel, block)

    def _minus_zero(self, code: Code, record: _Record, j: int) -> Vector:
        if not self.workload.zeros:
            return code.constant(-(2 ** (self.workload.bits - 1)))
        return code.let(-code.as_float(code.load(record.zeros + j)))

    def _terms(
        self, code: Code, record: _Record, width: int
    ) -> Iterator[tuple[Index, int, int, Vector]]:
        """Each term's first in its word, its place there, a column, and its q - zero.

        A field is converted where it lies, and a power of two then brings it down exactly.
        """
        bits, columns = self.workload.bits, range(0, width, code.lanes)
        number = partial(code.constant, dtype=INT32)
        zeros = {j: self._minus_zero(code, record, j) for j in columns}
        with code.loop(self.words) as word:
            words = {j: code.load(record.words.at(word, j)) for j in columns}
            for place in range(32 // bits):
                if (shift := place * bits % 16) == 0 and place:
                    words = {j: code.let(own >> number(16)) for j, own in words.items()}
                for j, own in words.items():
                    field = code.as_float(own & number(2**bits - 1 << shift))
                    value = code.fma(field, code.constant(2.0**-shift), zeros[j])
                    yield word * (32 // bits), place, j, code.let(value)

    def _widen(self, code: Code, width: int, panel: Pointer, to: Block) -> None:
        for block, record in self._records(code, panel):
            scales = {j: code.load(record.scales + j) for j in range(0, width, code.lanes)}
            for k, place, j, value in self._terms(code, record, width):
                code.store(to.at(block * self.workload.block + k + place, j), value * scales[j])

    def _plain(
        self, code: Code, height: int, width: int, a: Block, b: Block, held: Block, out: Block
    ) -> None:
        sums, is_long = Tile(code, height, width), self.workload.K > LONGEST_SUM
        if is_long:
            clear(code, held, height, self.nr)
        sums.multiply(a, b, sums.in_runs(self.workload.K, 1, held if is_long else None))
        if is_long:
            sums.add(held)
        store_tile(code, sums.values, out, width)

    def _of_floats(
        self, code: Code, height: int, width: int, a: Block, panel: Pointer, held: Block, out: Block
    ) -> None:
        """A single row has two chains of sums, or it would wait for each addition."""
        columns, chains = range(0, width, code.lanes), range(1 + (height == 1))
        clear(code, held, height, self.nr)
        for block, record in self._records(code, panel):
            zero, rows = code.constant(0), range(height)
            sums = {(i, j): [code.cell(zero) for _ in chains] for i in rows for j in columns}
            for k, place, j, value in self._terms(code, record, width):
                for i in rows:
                    cell = sums[i, j][place % len(chains)]
                    data = code.broadcast(a.at(i, block * self.workload.block + k + place))
                    code.assign(cell, code.fma(data, value, cell.value))
            for (i, j), cells in sums.items():
                total = reduce(operator.add, (cell.value for cell in cells))
                _add_scaled(code, held.at(i, j), total, code.load(record.scales + j))
        copy(code, out, held, height, width)

    def _round(self, code: Code, row: Pointer, to: _Rounded) -> None:
        w, lanes = self.workload, code.lanes
        order = [n // 8 * 8 + n % 4 * 2 + n % 8 // 4 for n in range(max(8, lanes))]
        with code.loop(w.K // w.block) as block:
            values = [code.load(row + (block * w.block + k)) for k in range(0, w.block, lanes)]
            # As integers, sizes keep their order, and a NaN is the largest.
            sizes = [code.reinterpret(INT32, code.absolute(value)) for value in values]
            top = across(code, code.maximum, reduce(code.maximum, sizes))
            step = code.let(code.reinterpret("float32", top) * code.constant(1 / STEPS))
            gain = code.let(code.constant(1) / code.maximum(step, code.constant(2.0**-126)))
            rounder = code.constant(ROUNDER)
            whole = [code.let(code.fma(value, gain, rounder)) for value in values]
            for k in range(0, w.block, lanes):
                group = whole[k // len(order) * len(order) // lanes :][: len(order) // lanes]
                own = code.shuffle(group, order[k % len(order) :][:lanes])
                code.store(to.values.at(0, block * w.block + k), code.reinterpret(INT32, own))
            total = across(code, operator.add, reduce(operator.add, (x - rounder for x in whole)))
            for n, note in enumerate((step, total)):
                code.store(to.notes.at(0, 2 * block + n), note, 1)

    def _of_integers(
        self,
        code: Code,
        height: int,
        width: int,
        a: _Rounded,
        panel: Pointer,
        held: Block,
        out: Block,
    ) -> None:
        w, number = self.workload, partial(code.constant, dtype=INT32)
        terms = min(w.block, _LONGEST_PAIRS) if self.dots == PAIRS else w.block
        clear(code, held, height, self.nr)
        for block, record in self._records(code, panel):
            with code.loop(w.block // terms) as part:
                words = record.words._replace(start=record.words.at(part * (terms // 8)))
                data = a.values._replace(start=a.values.at(0, block * w.block + part * terms))
                for (i, j), cell in self._dot(code, height, width, data, words, terms).items():
                    total, note = cell.value, a.notes.at(i, 2 * block)
                    if self.dots == PAIRS:
                        total = code.instruction(PMADDWD.symbol, number(0), total, number(0x10001))
                    # Each part of a block takes an even share of the zero point's products.
                    zero = self._minus_zero(code, record, j) * code.constant(terms / w.block)
                    total = code.fma(zero, code.broadcast(note + 1), code.as_float(total))
                    scale = code.load(record.scales + j) * code.broadcast(note)
                    _add_scaled(code, held.at(i, j), total, scale)
        copy(code, out, held, height, width)

    def _dot(
        self, code: Code, height: int, width: int, a: Block, words: Block, terms: int
    ) -> dict[tuple[int, int], Cell]:
        dots, number = self.dots, partial(code.constant, dtype=INT32)
        assert dots
        columns = range(0, width, code.lanes)
        sums = {(i, j): code.cell(number(0)) for i in range(height) for j in columns}
        for first, count in code.tiles(terms // 8, 4):
            for word in (first + n for n in range(count)):
                loaded = {j: code.load(words.at(word, j)) for j in columns}
                for half in (0, 1):
                    own = {
                        j: code.let(x >> number(4 * half) & number(0x0F0F0F0F))
                        for j, x in loaded.items()
                    }
                    for i in range(height):
                        data = code.spread(code.load_words(a.at(i, 8 * word + 4 * half), 1))
                        for j in columns:
                            more = code.instruction(dots.symbol, sums[i, j].value, own[j], data)
                            code.assign(sums[i, j], more)
        return sums


def _add_scaled(code: Code, to: Pointer, value: Vector, scale: Vector) -> None:
    code.store(to, code.fma(value, scale, code.load(to)))
