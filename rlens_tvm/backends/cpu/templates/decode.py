"""Attention for a few queries, as when a model writes one token, with a key in each lane.

for each head of keys and strip of mr of the queries that share it, shared among threads
  for each block of kc keys
    scores: dot products along D of the strip and a few keys, while the values are fetched
    weights: their exponentials
    results: tiles of the strip by nv vectors of the values, while the next keys are fetched
"""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from rlens_tvm.backends.blocks import ceil_div, combinations, even_block, imbalance, round_up
from rlens_tvm.backends.cpu.code import Arguments, Code, Index, Pointer
from rlens_tvm.backends.cpu.templates import online_softmax, tile
from rlens_tvm.backends.cpu.templates.microkernel import Microkernel
from rlens_tvm.backends.cpu.templates.moves import Block, across, clear, totals
from rlens_tvm.backends.cpu.templates.tile import Ahead
from rlens_tvm.backends.cpu.templates.tiled import Tiled
from rlens_tvm.backends.template import knob
from rlens_tvm.ir.dtypes import INT32
from rlens_tvm.ops.attention import Attention
from rlens_tvm.ops.workload import Workload


class _Strip(NamedTuple):
    """Scratch, with a row for each query."""

    results: Block
    scores: Block
    weights: Block  # LLVM would mask scores in place by a masked store, which is slow on Zen
    largest: Block  # in every lane
    total: Block  # spread over the lanes
    fade: Block  # what this block scales the earlier results by

    def row(self, i: Index) -> "_Strip":
        return _Strip(*(block._replace(start=block.at(i)) for block in self))


@dataclass(frozen=True)
class Decode(Tiled[Attention]):
    family, can_vary = "decode", True

    mr: int = knob(4, high=16)
    nv: int = knob(2, high=16)
    kc: int = knob(64, high=4096)
    prefetch: int = knob(0, low=0, high=1)

    @classmethod
    def computes(cls, workload: Workload, loop: type[Microkernel]) -> bool:
        return isinstance(workload, Attention)

    def schedules(self, choices: Mapping[str, Any], threads: int) -> Iterator[Self]:
        w, target = self.workload, self.target
        if 2 * target.lanes <= w.T:
            return
        for mr, nv in self.shapes(choices, w.sharing * w.T, w.D):
            blocks = [even_block(w.S, most, target.lanes) for most in choices["kc"]]
            for knobs in combinations(kc=blocks, prefetch=[0, 1]):
                yield replace(self, mr=mr, nv=nv, **knobs)

    @property
    def block(self) -> int:
        return round_up(min(self.kc, self.workload.S), self.target.lanes)

    def estimate(self, threads: int) -> float:
        w, lanes, rows = self.workload, self.target.lanes, self.workload.sharing * self.workload.T
        strips, blocks = ceil_div(rows, self.mr), ceil_div(w.S, self.block)
        each = 0.55 + 0.25 / self._keys_at_once(self.mr)
        scoring = w.S * (
            each * ceil_div(w.D, lanes) + 1.5 + online_softmax.EXPONENTIAL_CYCLES / lanes
        )
        cycles = rows * (scoring + 30 * blocks + 40)
        cycles += self.microkernel.step_cycles(rows, w.D) * (w.S + 3 * blocks)
        # What is fetched for a long block has left L1 again before its use.
        cycles *= 1 + 0.08 * max(0, math.log2(16 * self.block * w.D / self.target.l1_bytes))
        cycles += strips * 8 * w.S * w.D * (0.015 if self.prefetch else 0.03)
        return w.B * w.G * cycles * imbalance(w.B * w.G * strips, threads)

    def run(self, code: Code, arguments: Arguments) -> None:
        w, lanes, (batch, queries, _) = self.workload, code.lanes, self._sizes(arguments)
        rows = w.sharing * queries
        pitches = round_up(w.D, lanes), self.block, self.block, lanes, lanes, lanes
        strip = _Strip(*(Block(code.scratch(self.mr * pitch), pitch) for pitch in pitches))
        strips = code.cover(rows, self.mr)
        with code.share(batch * w.G * strips, arguments) as task:
            group, number = code.divide(task, strips)
            for _, height in code.tiles(
                rows, self.mr, code.minimum(self.mr, rows - number * self.mr)
            ):
                self._use_strip(
                    code, arguments, strip, group, group * rows + number * self.mr, height
                )

    def _sizes(self, arguments: Arguments) -> Sequence[Index]:
        return arguments.sizes or (self.workload.B, self.workload.T, self.workload.S)

    def _use_strip(
        self,
        code: Code,
        arguments: Arguments,
        strip: _Strip,
        group: Index,
        first: Index,
        height: int,
    ) -> None:
        w, (q, k, v, *_, out) = self.workload, arguments.tensors
        _, T, S = self._sizes(arguments)
        for block, value in (
            (strip.results, 0),
            (strip.largest, online_softmax.LOWEST),
            (strip.total, 0),
        ):
            clear(code, block, height, block.row, code.constant(value))
        with code.loop(code.cover(S, self.block)) as number:
            key = number * self.block
            keys, count = (group * (w.room or S) + key) * w.D, code.minimum(self.block, S - key)
            shift = S - T + 1 - key  # how many of this block's keys the first query sees
            for j, length in code.tiles(count, self._keys_at_once(height)):
                code.call(
                    f"scores_{height}x{length}",
                    partial(self._score, code, height, length),
                    Block(q + first * w.D, w.D),
                    Block(k + keys + j * w.D, w.D),
                    v + keys + j * w.D,
                    strip.scores._replace(start=strip.scores.at(0, j)),
                )
            with code.loop(height) as i:
                query = code.divide(first + i, T)[1]
                corner = (code.divide(group, w.G)[0] * T + query) * S + key
                masks = (arguments.named[name] + corner for name in w.masks)
                seen = code.minimum(query + shift, count) if w.causal else count
                code.call("weigh", partial(self._weigh, code), count, strip.row(i), seen, *masks)
            room = w.room or S
            following = code.select(key + count < S, keys + count * w.D, (group + 1) * room * w.D)
            for d, width in code.tiles(w.D, self.nv * code.lanes):
                lines = range(0, width * self.prefetch, tile.LINE_BYTES // 4)
                code.call(
                    f"tile_{height}x{width}",
                    partial(self._mix, code, height, width),
                    count,
                    strip._replace(results=strip.results._replace(start=strip.results.at(0, d))),
                    Block(v + keys + d, w.D),
                    Ahead(k + following + d, w.D, lines),
                    *(first, T, shift) * (w.causal and (w.T > 1 or bool(arguments.sizes))),
                    work=height * width,
                )
        with code.loop(height) as i:
            scale = online_softmax.normaliser(
                code, w, across(code, operator.add, code.load(strip.total.at(i)))
            )
            for d, width in code.tiles(w.D, code.lanes):
                code.store(
                    out + (first + i) * w.D + d, code.load(strip.results.at(i, d)) * scale, width
                )

    def _keys_at_once(self, height: int) -> int:
        """A power of two, so that a query's scores share a vector."""
        keys = self.target.lanes
        while keys > 1 and height * keys + min(height, keys) >= self.target.registers:
            keys //= 2
        return keys

    def _score(
        self,
        code: Code,
        height: int,
        count: int,
        queries: Block,
        keys: Block,
        values: Pointer,
        to: Block,
    ) -> None:
        w, each = self.workload, self._keys_at_once(height)
        sums = [[code.cell(code.constant(0)) for _ in range(each)] for _ in range(height)]
        for d, width in code.tiles(w.D, code.lanes):
            for offset in range(0, count * width * self.prefetch, tile.LINE_BYTES // 4):
                code.prefetch(values + (count * d + offset))
            held = [code.load(queries.at(i, d), width) for i in range(height)]
            for j in range(count):
                key = code.load(keys.at(j, d), width)
                for query, row in zip(held, sums, strict=True):
                    code.assign(row[j], code.fma(key, query, row[j].value))
        scale = code.constant(online_softmax.query_scale(w))
        scores = [code.let(x * scale) for x in totals(code, [c.value for row in sums for c in row])]
        for i in range(height):
            vector, lane = divmod(i * each, code.lanes)
            code.store_lanes(to.at(i), scores[vector], range(lane, lane + each))

    def _weigh(self, code: Code, count: Index, row: _Strip, seen: Index, *masks: Pointer) -> None:
        w, before = self.workload, code.load(row.largest.start)
        peaks, sums = code.cell(before), code.cell(code.constant(0))
        for j, length in code.tiles(count, code.lanes):
            own = {n: code.load(mask + j, length) for n, mask in zip(w.masks, masks, strict=True)}
            score = online_softmax.masked(code, code.load(row.scores.at(0, j)), own)
            is_seen = code.lane_numbers(j - seen) < code.constant(0, INT32)
            score = code.let(code.select(is_seen, score, code.constant(-math.inf)))
            code.store(row.weights.at(0, j), score)
            code.assign(peaks, code.maximum(score, peaks.value))
        peak = across(code, code.maximum, peaks.value)
        with code.loop(code.cover(count, code.lanes)) as vector:
            at = row.weights.at(0, vector * code.lanes)
            code.store(at, weight := online_softmax.weight(code, w, code.load(at), peak))
            code.assign(sums, sums.value + weight)
        fade = online_softmax.fade(code, w, before, peak)
        code.store(row.total.start, code.fma(code.load(row.total.start), fade, sums.value))
        code.store(row.largest.start, peak)
        code.store(row.fade.start, fade)

    def _mix(
        self,
        code: Code,
        height: int,
        width: int,
        count: Index,
        strip: _Strip,
        values: Block,
        ahead: Ahead,
        first: Index = None,
        queries: Index = None,
        shift: Index = None,
    ) -> None:
        """Given the strip's `first` row, a row skips the keys hidden from it.

        Even a weight of 0 would spread a NaN among their values.
        """
        sums = self.microkernel.tile(code, height, width)

        def seen(query: Index) -> Index:
            return code.maximum(code.minimum(query + shift, count), 0)

        shared = count if first is None else seen(0)
        sums.multiply(strip.weights, values, code.steps(shared, 1), padded=False, ahead=ahead)
        for i in range(0 if first is None else height):
            own = code.steps(seen(code.divide(first + i, queries)[1]) - shared, 1)
            steps = ((shared + start, size) for start, size in own)
            sums.multiply(strip.weights, values, steps, padded=False, rows=range(i, i + 1))
        sums.add_faded(strip.results, strip.fade._replace(column=0))
