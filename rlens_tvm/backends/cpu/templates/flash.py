"""Attention in one pass over the keys, with a query in each lane.

So the softmax needs no sum across lanes, and keys and values are read where they lie.

    for each head and panel of nv vectors of queries, shared among threads
      for each block of kc keys that one of them sees
        scores: tiles of mr keys by the panel
        weights: their exponentials
        results: tiles of mr columns of the values by the panel
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from rlens_tvm.backends.blocks import ceil_div, combinations, even_block, imbalance, round_up
from rlens_tvm.backends.cpu.code import Arguments, Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.templates import online_softmax, tile
from rlens_tvm.backends.cpu.templates.microkernel import Microkernel
from rlens_tvm.backends.cpu.templates.moves import Block, clear
from rlens_tvm.backends.cpu.templates.query_panel import Fixed, Varying
from rlens_tvm.backends.cpu.templates.tiled import Tiled
from rlens_tvm.backends.template import knob
from rlens_tvm.ir.dtypes import INT32
from rlens_tvm.ops.attention import Attention
from rlens_tvm.ops.workload import Workload


class _Panel(NamedTuple):
    """Scratch, with a column for each query."""

    queries: Block  # a row for each of D
    results: Block
    scores: Block  # a row for each key of the block; it starts as the first of the masks
    second_mask: Block | None
    peak: Pointer  # the largest score, with this block's
    largest: Pointer  # and without them
    total: Pointer
    fade: Pointer  # what this block scales the earlier results by

    @property
    def masks(self) -> list[Block]:
        return [block for block in (self.scores, self.second_mask) if block]

    def from_key(self, i: Index) -> "_Panel":
        scores, *second = (block._replace(start=block.at(i)) for block in self.masks)
        return self._replace(scores=scores, second_mask=next(iter(second), None))


@dataclass(frozen=True)
class Flash(Tiled[Attention]):
    family, can_vary = "flash", True

    mr: int = knob(6, high=32)
    nv: int = knob(2, high=8)
    kc: int = knob(64, high=4096)
    unroll: int = knob(1, high=8)
    prefetch: int = knob(0, low=0, high=1)

    @classmethod
    def computes(cls, workload: Workload, loop: type[Microkernel]) -> bool:
        return isinstance(workload, Attention)

    def schedules(self, choices: Mapping[str, Any], threads: int) -> Iterator[Self]:
        w = self.workload
        for mr, nv in self.shapes(choices, max(w.S, w.D), w.T):
            for knobs in combinations(
                kc=[even_block(w.S, most, mr) for most in choices["kc"]],
                unroll=choices["unroll"],
                prefetch=[0, 1],
            ):
                yield replace(self, mr=mr, nv=nv, **knobs)

    @property
    def block(self) -> int:
        return round_up(min(self.kc, self.workload.S), self.mr)

    def estimate(self, threads: int) -> float:
        w, lanes, kc = self.workload, self.target.lanes, self.block
        vectors = ceil_div(w.T, lanes)
        scoring, mixing = (self.microkernel.step_cycles(n, w.T) for n in (w.S, w.D))
        cycles = scoring * (w.D + 4) + mixing * (w.S + 5 * ceil_div(w.S, kc))
        cycles *= 1 + 0.01 / self.unroll
        cycles += vectors * w.S * (online_softmax.EXPONENTIAL_CYCLES + 3 * len(w.masks))
        if 4 * (kc * (self.nr + w.D) + w.D * self.nr) > self.target.l1_bytes:
            cycles *= 1.05
        is_far = self.target.l2_bytes / 2 < max(8 * w.S * w.D, w.tensors[0].nbytes / 4)
        cycles *= 1.02 if bool(self.prefetch) != is_far else 1
        if w.causal:
            cycles *= min(1, w.flops / (4 * w.B * w.H * w.T * w.S * w.D) + self.nr / 2 / w.S)
        cycles += 8 * vectors * w.D
        return w.B * w.H * cycles * imbalance(w.B * w.H * ceil_div(w.T, self.nr), threads)

    def run(self, code: Code, arguments: Arguments) -> None:
        w, nr, rows = self.workload, self.nr, round_up(self.block, code.lanes)
        sides = (Varying if arguments.sizes else Fixed)(w, code, arguments, nr, self.block)
        queries, results, scores = (Block(code.scratch(n * nr), nr) for n in (w.D, w.D, rows))
        second = Block(code.scratch(rows * nr), nr) if w.masks[1:] else None
        panel = _Panel(queries, results, scores, second, *(code.scratch(nr) for _ in range(4)))
        panels = code.cover(sides.T, nr)
        with code.share(sides.B * w.H * panels, arguments) as task:
            head, number = code.divide(task, panels)
            if w.causal and ceil_div(w.T, nr) > w.B * w.H:  # long and short by turns, for threads
                half, is_odd = code.divide(number, 2)
                number = half + is_odd * (panels - 1 - 2 * half)
            first = code.let(number * nr)
            for width in sides.widths(code.minimum(nr, sides.T - first)):
                self._use_panel(code, sides, panel, head, first, width)

    def _use_panel(
        self, code: Code, sides: Fixed, panel: _Panel, head: Index, first: Index, width: int
    ) -> None:
        w, kc, whole = self.workload, self.block, round_up(width, code.lanes)
        (q, k, v, *_, out), T, S = sides.arguments.tensors, sides.T, sides.S
        own = (head * T + first) * w.D
        shared = code.divide(head, w.sharing)[0] * ((w.room or S) * w.D)
        sides.read_queries(panel.queries, q + own, width)
        self._scale(
            code, panel.queries, whole, lambda _: code.constant(online_softmax.query_scale(w))
        )
        clear(code, panel.results, w.D, whole)
        for row, value in (
            (panel.peak, online_softmax.LOWEST),
            (panel.largest, online_softmax.LOWEST),
            (panel.total, 0),
        ):
            clear(code, Block(row, 0), 1, whole, code.constant(value))
        end = S
        if w.causal:
            seen = code.maximum(first + width + S - T, 0)
            end = code.minimum(code.cover(seen, self.mr) * self.mr, S)
        with code.loop(code.cover(end, kc)) as block:
            key = block * kc
            keys, count = shared + key * w.D, code.minimum(kc, end - key)
            for name, to in zip(w.masks, panel.masks, strict=False):
                corner = (code.divide(head, w.H)[0] * T + first) * S + key
                mask = sides.arguments.named[name] + corner
                sides.read_mask(to, mask, code.minimum(kc, S - key), width)
            for i, height in code.tiles(S, self.mr, count):
                blind = code.let(key + i - (first + S - T))  # the queries before this key's own
                strip = panel.from_key(i)
                with code.when(code.all(bool(self.prefetch), key + i < self.nr)):
                    for offset in range(0, height * w.D, tile.LINE_BYTES // 4):
                        for rows in (q + self.nr * w.D, out):  # the next panel's queries
                            code.prefetch(rows + (own + (key + i) * w.D + offset), level=2)
                operands = strip, Block(k + keys + i * w.D, w.D), v + keys + i * w.D
                work = height * whole * (w.S // self.mr if height == self.mr else 1)
                for masks in code.cases(code.all(w.causal, blind + height > 1)):
                    code.call(
                        f"tile_{height}x{whole}_{'diagonal' if masks else 'scores'}",
                        partial(self._score, code, height, whole),
                        *operands,
                        blind if masks else None,
                        work=0 if masks else work,
                    )
            code.call_shared(f"weigh_{whole}", _weigh, panel, count, w=w, width=whole)
            blind = code.let(key - (first + S - T))
            for is_unsafe in code.cases(
                w.causal and self._hides_nans(code, v + keys, count, blind)
            ):
                if is_unsafe:
                    body = partial(self._mix_seen, code, whole)
                    code.call(f"mix_seen_{whole}", body, panel, v + keys, count, blind)
                    continue
                for d, height in code.tiles(w.D, self.mr):
                    strip = panel._replace(
                        results=panel.results._replace(start=panel.results.at(d))
                    )
                    body = partial(self._mix, code, height, whole)
                    values = Block(v + keys + d, 1, w.D)
                    code.call(f"tile_{height}x{whole}_results", body, strip, values, count)
        self._scale(
            code,
            panel.results,
            whole,
            lambda j: online_softmax.normaliser(code, w, code.load(panel.total + j)),
        )
        sides.write_results(out + own, panel.results, width)

    def _scale(self, code: Code, block: Block, width: int, factor: Callable[[int], Vector]) -> None:
        factors = {j: factor(j) for j in range(0, width, code.lanes)}
        with code.loop(self.workload.D) as d:
            for j, own in factors.items():
                code.store(block.at(d, j), code.load(block.at(d, j)) * own)

    def _score(
        self,
        code: Code,
        height: int,
        width: int,
        panel: _Panel,
        keys: Block,
        values: Pointer,
        blind: Index,
    ) -> None:
        w, sums = self.workload, self.microkernel.tile(code, height, width)
        for d, count in code.tiles(w.D, self.unroll):
            for offset in range(0, height * count * self.prefetch, tile.LINE_BYTES // 4):
                code.prefetch(values + (d * height + offset))
                code.prefetch(keys.at(self.block, d * height + offset), level=2)
            sums.multiply(keys, panel.queries, iter([(d, count)]))
        for j, column in zip(
            range(0, width, code.lanes), zip(*sums.values, strict=True), strict=True
        ):
            peak = code.load(panel.peak + j)
            for i, score in enumerate(column):
                masks = zip(w.masks, panel.masks, strict=False)
                score = online_softmax.masked(
                    code, score, {n: code.load(b.at(i, j)) for n, b in masks}
                )
                if blind is not None:
                    is_blind = code.lane_numbers(j - blind) < code.constant(i, INT32)
                    score = code.let(code.select(is_blind, code.constant(-math.inf), score))
                code.store(panel.scores.at(i, j), score)
                peak = code.maximum(score, peak)
            code.store(panel.peak + j, peak)

    def _mix(
        self, code: Code, height: int, width: int, panel: _Panel, values: Block, count: Index
    ) -> None:
        sums = self.microkernel.tile(code, height, width)
        sums.multiply(values, panel.scores, code.steps(count, self.unroll))
        sums.add_faded(panel.results, Block(panel.fade, 0))

    def _hides_nans(self, code: Code, values: Pointer, count: Index, blind: Index) -> Any:
        """Whether a key that some query cannot see has a value that a weight of 0 would spread."""
        hidden, zeros = code.maximum(1 - blind, 0), code.cell(code.constant(0))
        with code.loop(count - hidden) as key:
            row, own = values + (hidden + key) * self.workload.D, code.cell(code.constant(0))
            for d, width in code.tiles(self.workload.D, code.lanes):
                code.assign(own, own.value + code.load(row + d, width))
            code.assign(zeros, zeros.value + (own.value - own.value))
        return code.any_fails(zeros.value <= code.constant(0), code.lanes)

    def _mix_seen(
        self, code: Code, width: int, panel: _Panel, values: Pointer, count: Index, blind: Index
    ) -> None:
        with code.loop(self.workload.D) as d, code.loop(width // code.lanes) as vector:
            j = vector * code.lanes
            sums = code.cell(code.load(at := panel.results.at(d, j)) * code.load(panel.fade + j))
            with code.loop(count) as key:
                value = code.broadcast(values + (key * self.workload.D + d))
                more = code.fma(value, code.load(panel.scores.at(key, j)), sums.value)
                is_blind = code.lane_numbers(j - blind - key) < code.constant(0, INT32)
                code.assign(sums, code.select(is_blind, sums.value, more))
            code.store(at, sums.value)


def _weigh(code: Code, panel: _Panel, count: Index, w: Attention, width: int) -> None:
    columns = range(0, width, code.lanes)
    peaks = [code.load(panel.peak + j) for j in columns]
    sums = [code.cell(code.constant(0)) for _ in columns]
    with code.loop(count) as key:
        for j, peak, cell in zip(columns, peaks, sums, strict=True):
            weight = online_softmax.weight(code, w, code.load(at := panel.scores.at(key, j)), peak)
            code.store(at, weight)
            code.assign(cell, cell.value + weight)
    for j, peak, cell in zip(columns, peaks, sums, strict=True):
        fade = online_softmax.fade(code, w, code.load(panel.largest + j), peak)
        code.store(panel.total + j, code.fma(code.load(panel.total + j), fade, cell.value))
        code.store(panel.largest + j, peak)
        code.store(panel.fade + j, fade)
