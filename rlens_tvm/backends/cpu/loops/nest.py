"""One way to run a stage: the axis of its vectors, its register tile, and what that should cost."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from rlens_tvm.backends.blocks import ceil_div, combinations, pieces
from rlens_tvm.backends.cpu.loops.c_text import is_in_range
from rlens_tvm.backends.template import HotLoop
from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import BOOL, INT64
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.ir.stages import Stage, size

IN_REGISTERS = 8  # a tile with more vectors than this is a strip, whose sums lie in memory
_PANEL_BYTES = 64 << 10  # it is on the stack
_CACHED = 50_000  # elements
_LATENCY, _ACROSS = 4, 12  # cycles for a step of a sum, and to join a vector's lanes
_FREE = "const", "axis", "text", "running", "linear", "load", "nonneg", "zero", "and", "not"
_COSTS = {"divide": 6, "sqrt": 8, "rsqrt": 14, "maximum": 3, "minimum": 3}
_COSTS |= dict.fromkeys(
    ("exp", "log", "log1p", "expm1", "sigmoid", "silu", "tanh", "erf", "gelu"), 24
)
_COSTS |= {"sin": 70, "cos": 70, "tan": 100}
_COSTS |= dict.fromkeys(("power", "fmod", "atan", "atan2"), 200)
_SHAPES = {"mr": (1, 2, 3, 4, 5, 6, 8, 12), "nv": (1, 2, 3, 4, 6, 8, 32, 256)}
_TWO_AXES = {"mr": (3, 4, 5, 6), "mc": (2, 3, 4), "nv": (1,)}


def cost(*roots: Expr) -> int:
    """In simple instructions. Equal parts are computed once."""
    return sum(map(_own_cost, set(ex.walk(*roots))))


def _own_cost(e: Expr) -> int:
    return 0 if e.op in _FREE or (e.dtype == INT64 and e.op != "cast") else _COSTS.get(e.op, 1)


class _Facts(NamedTuple):
    """Of the innermost loop's body, which every way to run a stage shares."""

    work: list[tuple[int, set[Expr]]]  # each operator's cost, and the axes that it changes along
    loads: list[tuple[Expr, dict[Expr, int | None]]]  # with their strides


@lru_cache(256)
def _facts(roots: tuple[Expr, ...], axes: tuple[Expr, ...]) -> _Facts:
    def moving(e: Expr) -> set[Expr]:
        return set(axes) if ex.found("running", e) else ex.axes_in(e)

    work = [(_own_cost(e), moving(e)) for e in set(ex.walk(*roots)) if _own_cost(e)]
    loads = ex.found("load", *roots)
    return _Facts(work, [(e, {axis: ex.stride(e.args[0], axis) for axis in axes}) for e in loads])


@dataclass(frozen=True)
class Nest:
    """A tile is `mr` steps of the `row` axis by `nv` vectors along the `vector` axis, and by `mc`
    steps of the `column` axis, where rows alone would share too few loads.

    With `pack`, what the rows have in common is computed once, into a panel.
    """

    stage: Stage
    lanes: int
    vector: Expr
    row: Expr | None = None
    mr: int = 1
    nv: int = 1
    unroll: int = 1
    pack: bool = False
    column: Expr | None = None
    mc: int = 1

    @property
    def jammed(self) -> dict[Expr, int]:
        """The tile's steps along its axes other than the vectors'."""
        return {axis: n for axis, n in ((self.row, self.mr), (self.column, self.mc)) if axis}

    @property
    def cells(self) -> int:
        return self.mr * self.mc * min(self.nv, IN_REGISTERS)

    @property
    def is_along_sum(self) -> bool:
        return self.vector in self.stage.reduced

    @property
    def width(self) -> int:
        """The lanes of a vector. A short axis has narrower ones."""
        return min(self.lanes, 1 << ex.extent(self.vector).bit_length() - 1)

    @cached_property
    def packed(self) -> list[Expr]:
        def shared(e: Expr) -> Iterator[Expr]:
            axes = ex.axes_in(e)
            if self.row not in axes and not ex.found("running", e):
                yield from [e] * (self.vector in axes and not axes.isdisjoint(self.stage.reduced))
            elif e.op != "load" and (e.op != "select" or is_in_range(e)):
                yield from (part for arg in e.args for part in shared(arg))

        if not self.pack or len(self.jammed) != 1 or self.is_along_sum or self.nv > IN_REGISTERS:
            return []
        found = list(dict.fromkeys(part for step in self.stage.steps for part in shared(step)))
        each = size(self.stage.reduced) * self.nv * self.width
        return found if each * sum(e.dtype.nbytes for e in found) <= _PANEL_BYTES else []

    @cached_property
    def masking(self) -> tuple[list[Expr], tuple[Expr, ...]]:
        """Indices that keep a term out while they are negative, as in a triangle, and the steps
        for where none does. A tile skips the terms that all of its cells leave out.
        """
        stage, (op, term) = self.stage, self.stage.join or ("", ex.ZERO)
        if self.is_along_sum or term.op != "select" or op == "multiply":
            return [], stage.steps
        if not (ex.is_zero(term.args[2]) if op == "add" else term.args[2] == stage.starts[0]):
            return [], stage.steps
        limits, others = list[Expr](), list[Expr]()
        for test in ex.parts("and", term.args[0]):
            own = dict(ex.terms(test.args[0])[0]) if test.op == "nonneg" else {}
            is_limit = own.get(stage.reduced[-1]) in (1, -1) and all(a.op == "axis" for a in own)
            limits += test.args[:is_limit]
            others += [test] * (not is_limit)
        rest = ex.make("select", term.dtype, ex.make("and", BOOL, *others), *term.args[1:])
        return limits, (ex.replaced(stage.steps[0], {term: rest}),)

    @property
    def hot_loop(self) -> HotLoop:
        cells = self.cells if self.nv <= IN_REGISTERS else self.mr
        constants = len([e for e in ex.found("const", *self._body) if e.dtype.is_float])
        kept = sum(2 for each, _ in self._facts.work if each > 20) * 4 + constants
        held = (self.mc if self.column else min(self.mr, self.nv) * (self.mr > 1)) + kept
        loads = len(self._facts.loads) * max(self.mr, cells // self.mr)
        spare = int(cost(*self._body) > 1 + self._is_product) + bool(self.masking[0])
        sums = cells * len(self.stage.steps)
        return HotLoop(sums, held, loads, self.unroll, self.unroll, spare)

    @cached_property
    def cycles(self) -> float:
        """Modelled, as if nothing spilled."""
        stage, length = self.stage, ex.extent(self.vector)
        across = size(axis for axis in stage.axes if axis not in (*self.jammed, self.vector))
        terms = size(axis for axis in stage.reduced if axis != self.vector)
        total = 0.0
        for parts in itertools.product(*(pieces(ex.extent(a), n) for a, n in self.jammed.items())):
            rows = {axis: n for axis, (n, _) in zip(self.jammed, parts, strict=True)}
            strips = math.prod(count for _, count in parts)
            for vectors, panels in pieces(ceil_div(length, self.width), self.nv):
                step = self._cycles(self._facts, rows, vectors, self.packed) + 0.6 / self.unroll
                step = max(step, _LATENCY * bool(stage.steps)) * (
                    1.2 if vectors > IN_REGISTERS else 1
                )
                ends = _facts((*stage.values * bool(stage.steps), *stage.places), self._axes)
                end = 0 if self.is_along_sum else self._cycles(ends, rows, vectors, [])
                total += strips * panels * (terms * step + end)
            total += strips * self.is_along_sum * math.prod(rows.values()) * (_ACROSS + self.nv)
        packing = 2 * self._cycles(_facts(tuple(self.packed), self._axes), {}, 1, [])
        return across * (total + packing * terms * length / self.width)

    @property
    def charged(self) -> float:
        """A larger tile has to earn its longer code."""
        return self.cycles * (1 + 0.004 * self.cells)

    @property
    def _axes(self) -> tuple[Expr, ...]:
        return *self.stage.axes, *self.stage.reduced

    @property
    def _body(self) -> tuple[Expr, ...]:
        return self.masking[1] or self.stage.values

    @property
    def _facts(self) -> _Facts:
        return _facts(self._body, self._axes)

    @property
    def _is_product(self) -> bool:
        return any(arg.op == "multiply" for e in self._body if e.op == "add" for arg in e.args)

    def _cycles(
        self, facts: _Facts, rows: dict[Expr, int], vectors: int, packed: list[Expr]
    ) -> float:
        """Of one turn. Loads of one place by several rows, as in a stencil, count once."""
        sizes = rows | {self.vector: vectors}
        work = sum(n * math.prod(sizes.get(axis, 1) for axis in on) for n, on in facts.work)
        memory, inner, seen = 0.0, self.stage.reduced[-1:], set[object]()
        for load, strides in facts.loads:
            along, down = strides[self.vector], strides[self.row] if self.row else 0
            (own, offset), count = ex.terms(load.args[0]), len(seen)
            shifts = {offset}
            for axis, n in rows.items():
                apart = 1 << 40 if (known := strides[axis]) is None else known
                shifts = {shift + r * apart for shift in shifts for r in range(n)}
            seen.update((load.data, own, shift) for shift in shifts)
            if along == 0 or (packed and down == 0):
                each = 1.0
            elif along and abs(along) <= 4:
                each = abs(along) * (1 if along == 1 or down == 1 else 2)
                if any(abs(strides[axis] or 0) > 256 for axis in inner if axis != self.vector):
                    each += (
                        4 / vectors**0.5 * (size(ex.axes_in(load)) > _CACHED)
                    )  # each turn starts on another page
            else:  # lane by lane, and from as many cache lines unless a neighbour fetches them
                is_near = any(strides[axis] == 1 for axis in inner)
                each = self.width * (1.5 + (0.3 if is_near else 3 / (self.mr if down == 1 else 1)))
            memory += (len(seen) - count) * each * (vectors if along != 0 else 1)
        return max(work / 2.5, memory / 2) + (work + memory) / 20


def _with_best_axes(nest: Nest) -> Nest:
    def along(row: Expr, column: Expr | None = None) -> Nest:
        mc = min(nest.mc, ex.extent(column)) if column else 1
        return replace(nest, row=row, mr=min(nest.mr, ex.extent(row)), column=column, mc=mc)

    rows = [axis for axis in nest.stage.axes[::-1] if axis != nest.vector][:4]
    if nest.mr == 1 or not rows:
        return replace(nest, mr=1, mc=1)
    count = 1 + (nest.mc > 1 and nest.nv == 1 and len(rows) > 1)
    every = itertools.starmap(along, itertools.permutations(rows, count))
    return min(every, key=lambda own: own.cycles)


@lru_cache(256)
def choices(stage: Stage, lanes: int) -> list[list[Nest]]:
    """For each axis that vectors may run along, the best first, the tiles worth ranking."""
    along_sum = (k for k in stage.reduced[-1:] if stage.join and ex.extent(k) >= lanes)
    loads = ex.found("load", *stage.places, *stage.sources)
    dense = (a for a in stage.axes if any(ex.stride(e.args[0], a) in (1, 2) for e in loads))
    longest = sorted(stage.axes[-3:], key=ex.extent)[-1:]
    vectors = dict.fromkeys([*stage.axes[-1:], *along_sum, *dense, *longest])
    shapes = [*combinations(mr=(1, 2, 3, 4, 8), nv=(1, 2, 4))]
    if stage.steps:
        shapes = [*combinations(**_SHAPES, pack=(0, 1)), *combinations(**_TWO_AXES)]
    found = []
    for vector in vectors:
        own: dict[tuple[int, ...], Nest] = {}
        for nest in (fitted(stage, lanes, vector, **knobs) for knobs in shapes):
            is_sane = nest.mr * nest.mc * nest.nv <= 2 * lanes + 8 or nest.mr == 1
            if is_sane and (stage.steps or nest.cells * cost(*stage.values) <= 400 or not own):
                own.setdefault((nest.mr, nest.mc, nest.nv, nest.pack), nest)
        found.append(list(own.values()))
    return sorted(found, key=lambda nests: min(nest.cycles for nest in nests))


@lru_cache(4096)
def fitted(
    stage: Stage,
    lanes: int,
    vector: Expr,
    mr: int,
    nv: int,
    mc: int = 1,
    pack: int = 0,
    unroll: int = 1,
) -> Nest:
    """Any knobs, cut down to what the stage can take."""
    nest = Nest(stage, lanes, vector, unroll=unroll if stage.steps else 1)
    most = ceil_div(ex.extent(vector), nest.width)
    if nest.is_along_sum or not stage.steps:
        most = min(ex.extent(vector) // nest.width, IN_REGISTERS)
    nest = _with_best_axes(replace(nest, mr=mr, mc=mc, nv=min(nv, most), pack=bool(pack)))
    return replace(nest, pack=bool(nest.packed))


def default(stage: Stage, lanes: int, registers: int) -> Nest:
    def rank(nest: Nest) -> tuple[bool, float]:
        return nest.hot_loop.registers > registers and nest.cells > 1, nest.charged

    return min((nest for own in choices(stage, lanes) for nest in own), key=rank)
