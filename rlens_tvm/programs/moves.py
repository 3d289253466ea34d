"""The changes that can be made to a program's hints."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from rlens_tvm.backends.llc_protocol import Loop, Source
from rlens_tvm.cc.hints_file import FunctionHints, ProgramHints
from rlens_tvm.policy.actions import ORDERS
from rlens_tvm.programs.counts import Key, Profile

HOT = 0.015  # the share of the work from which a function or a loop gets trials of its own
CALL_WORK = 30  # about what a call costs in IR instructions, with what inlining lets LLVM see
POLICY = "policy"

_SWITCHES = (
    *("enable-misched=false", "pre-RA-sched=list-burr", "disable-machine-licm=true"),
    *("tail-dup-placement=false", "misched-prera-direction=topdown", "split-spill-mode=size"),
    *("greedy-reverse-local-assignment=true", "sink-insts-to-avoid-spills=true"),
    *("enable-ext-tsp-block-placement=true", "next-use-spills=tight"),
    *(f"misched={order}" for order in ORDERS),
)
_X86_SWITCHES = "x86-cmov-converter=false", "pre-RA-sched=list-ilp"
_TOGETHER = {  # each of these gains too little to be seen alone
    "inline-threshold": "450",
    "inlinehint-threshold": "800",
    "unroll-threshold-aggressive": "600",
    "force-precise-rotation-cost": "true",
    "tail-dup-size": "12",
    "tail-dup-placement-aggressive-threshold": "24",
    "slp-threshold": "12",
}
_OPTIONS = _TOGETHER, {"inline-threshold": "1500"}
_VECTORISERS = {"slp", "vectorize"}
# What a second of trials gains, by the field of the hints that they change and for a like share of
# the work. They are rough figures from the training and validation programs; a switch is 1.
_YIELDS: Mapping[str, float] = {
    **{"vector_bits": 12, "unroll": 8, "counts": 6, "calls": 5, "skip": 3, "files": 3, POLICY: 2},
    **{"switches": 1, "targets": 1, "width": 1, "interleave": 0.5, "align_loops": 0.5},
}


class Move(NamedTuple):
    keys: tuple[Key, ...]  # the functions that it changes; none for the whole program
    kind: str  # the same for like changes in any program
    change: Callable[[Any], Any] | None  # of the functions' or the program's hints; None: POLICY's
    promise: float  # its field's yield, times the share of the work that it reaches
    place: str = ""

    @property
    def text(self) -> str:
        return f"{self.place}: {self.kind}" if self.place else self.kind

    @property
    def is_allocators(self) -> bool:
        return self.kind in (POLICY, *_SWITCHES, *_X86_SWITCHES)

    def applied(self, hints: ProgramHints) -> ProgramHints:
        assert self.change
        if not self.keys:
            return ProgramHints(*self.change(hints))
        return hints._replace(
            function=[self.change(f) if f.key in self.keys else f for f in hints.function]
        )


def list_moves(
    profile: Profile,
    emitted: Mapping[Key, float],
    changed_by: Mapping[str, Sequence[str]],
    x86: bool,
    wide: bool,
) -> list[Move]:
    """`emitted` is the share of the work of each function that is left after inlining."""
    moves = list(for_whole_files(x86))
    remain = {key[1] for key, share in emitted.items() if share > HOT / 10}
    for function in profile.hints.function:
        source, key = profile.sources[function.key], (function.key,)
        own, share = source.heat / profile.heat, emitted.get(function.key, 0.0)
        passes = changed_by.get(function.name, ())
        if (most := max(own, share)) >= HOT:
            # The vectorisers run after inlining, and the others before it too.
            moves += (_skipping(key, p, most) for p in passes if share or p not in _VECTORISERS)
        if share >= HOT:
            vectors = not _VECTORISERS.isdisjoint(passes)
            moves += _for_emitted(key, share, x86, wide and vectors)
            promise = _YIELDS[POLICY] * share
            moves += (Move(key, POLICY, None, promise, f"try {n}") for n in (1, 2, 3))
        if own >= HOT:
            toggle = partial(_toggled, function.counts)
            moves.append(Move(key, "the other choice on counts", toggle, _YIELDS["counts"] * own))
            if function.targets:
                moves.append(_setting(key, "targets", [], own, "keep calls indirect"))
        moves += _for_calls(key, source, profile.heat, remain)
        moves += _for_loops(key, source, profile.heat)
    # No one of these could show a gain above the noise.
    small = tuple(key for key, share in emitted.items() if share < 4 * HOT)
    if len(small) > 1 and (share := sum(emitted[key] for key in small)) >= 8 * HOT:
        moves += _for_emitted(small, share, x86, False)
        moves += (_skipping(small, name, share) for name in ("slp", "unroll", "vectorize"))
    return moves


def most_promising_first(moves: Sequence[Move], seed: int) -> list[Move]:
    """The seed shuffles those of a like promise."""
    draws = random.Random(seed)
    return sorted(moves, key=lambda move: -move.promise * draws.lognormvariate(0, 0.3))


def for_whole_files(x86: bool) -> Iterator[Move]:
    promise = _YIELDS["files"]
    if x86:
        yield Move((), "align branches", partial(_with_field, "align_branches", True), promise)
        yield Move((), "align branches by prefixes", _with_prefixes, promise / 2)
    for options in _OPTIONS:
        kind = " ".join(f"{name}={value}" for name, value in options.items())
        yield Move((), kind, partial(_with_options, options), promise)


def _skipping(keys: tuple[Key, ...], name: str, share: float) -> Move:
    return Move(keys, f"skip {name}", partial(_with_skip, name), _YIELDS["skip"] * share)


def _setting(keys: tuple[Key, ...], field: str, value: Any, share: float, kind: str = "") -> Move:
    change = partial(_with_field, field, value)
    return Move(keys, kind or f"{field} {value}", change, _YIELDS[field] * share)


def _for_emitted(keys: tuple[Key, ...], share: float, x86: bool, wide: bool) -> Iterator[Move]:
    for switch in _SWITCHES + _X86_SWITCHES * x86:
        yield Move(keys, switch, partial(_with_switch, switch), _YIELDS["switches"] * share)
    yield from (_setting(keys, "align_loops", size, share) for size in (32, 64))
    # Copies and clearing take the preferred vectors too, so 128 bits may suit any function.
    yield from (_setting(keys, "vector_bits", bits, share) for bits in [128] * x86 + [512] * wide)


def _for_calls(keys: tuple[Key], source: Source, heat: float, remain: set[str]) -> Iterator[Move]:
    by_callee = defaultdict(list)
    for call in source.calls:
        if call.runs * max(CALL_WORK, call.size) >= HOT * heat / 20:
            by_callee[call.callee].append(call)
    for callee, calls in by_callee.items():
        runs, size, inline = sum(call.runs for call in calls), calls[0].size, callee in remain
        # Inlining saves the call. Keeping a large callee apart gives it all the registers.
        work = min(runs * size, heat)
        share = (3 * runs * CALL_WORK + 0.2 * work if inline else work * (size > 60)) / heat
        if share >= HOT / 2 and size * len(calls) < 20_000:
            hints = [{"callee": callee, "site": call.site, "inline": inline} for call in calls]
            kind, change = "inline" if inline else "do not inline", partial(_with_calls, hints)
            yield Move(keys, kind, change, _YIELDS["calls"] * share, f"calls to {callee}")


def _for_loops(keys: tuple[Key], source: Source, heat: float) -> Iterator[Move]:
    for loop in (loop for loop in source.loops if loop.heat / heat >= HOT):
        for field, value, kind in _loop_hints(loop):
            change = partial(_with_loop, {"loop": loop.loop, field: value})
            promise = _YIELDS[field] * loop.heat / heat
            yield Move(keys, f"{field} {kind}", change, promise, f"loop {loop.loop}")


def _loop_hints(loop: Loop) -> Iterator[tuple[str, int, int | str]]:
    trips = round(loop.trips)
    if not loop.innermost:
        if 2 <= trips <= 17 and loop.size * trips < 3000:
            yield "unroll", trips, "the nest"
        return
    for count in (1, 2, 4, 8):
        if trips >= count and (count < 8 or loop.size < 60):
            yield "unroll", count, count
    if 5 <= trips <= 64 and abs(loop.trips - trips) < 0.05 and loop.size * trips < 4000:
        yield "unroll", trips, "whole"
    yield from (("width", width, width) for width in (1, 4, 8, 16, 32) if width <= max(1, trips))
    yield from (("interleave", count, count) for count in (1, 2, 4) if trips >= 8)


def _with_field(field: str, value: Any, hints: Any) -> Any:
    return hints._replace(**{field: value})


def _with_options(options: dict[str, str], hints: ProgramHints) -> ProgramHints:
    return hints._replace(options={**hints.options, **options})


def _with_prefixes(hints: ProgramHints) -> ProgramHints:
    return _with_options({"x86-pad-max-prefix-size": "5"}, hints._replace(align_branches=True))


def _toggled(counts: str, hints: FunctionHints) -> FunctionHints:
    return hints._replace(counts="" if hints.counts else counts)


def _with_skip(name: str, hints: FunctionHints) -> FunctionHints:
    return hints._replace(skip=sorted({*hints.skip, name}))


def _with_switch(switch: str, hints: FunctionHints) -> FunctionHints:
    name, _, value = switch.partition("=")  # it numbers the live ranges anew
    return hints._replace(switches={**hints.switches, name: value}, regalloc=[], optimized="")


def _with_calls(calls: list[dict[str, Any]], hints: FunctionHints) -> FunctionHints:
    return hints._replace(calls=[*hints.calls, *calls])


def _with_loop(hint: dict[str, int], hints: FunctionHints) -> FunctionHints:
    loops = {loop["loop"]: loop for loop in hints.loops}
    loops[hint["loop"]] = {**loops.get(hint["loop"], {}), **hint}
    return hints._replace(loops=[loops[number] for number in sorted(loops)])
