"""The changes to a program's hints that are worth a trial, the most promising first."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from rlens_tvm.programs.counting import Key, Profile
from rlens_tvm.programs.hints_file import FunctionHints, ProgramHints
from rlens_tvm.programs.unit import Loop, Source

Change = Callable[[FunctionHints], FunctionHints]
HOT = 0.015  # the share of the work from which a function or a loop gets trials of its own
CALL_WORK = 30  # about what a call costs in IR instructions, with what inlining lets LLVM see

# The odds of a gain. They are estimates, adjusted by what won on the training programs.
_SKIPS = {"slp": 1.0, "unroll": 1.0, "vectorize": 0.7, "hoist": 0.35, "unswitch": 0.35}
_SKIPS |= {"gvn": 0.2, "reassociate": 0.25, "thread": 0.15}
_SWITCHES = {"enable-misched=false": 0.25, "pre-RA-sched=list-burr": 0.25}
_SWITCHES |= {"disable-machine-licm=true": 0.15, "tail-dup-placement=false": 0.2}
_SWITCHES |= {"misched-prera-direction=topdown": 0.1, "split-spill-mode=size": 0.1}
_SWITCHES |= {"greedy-reverse-local-assignment=true": 0.12, "sink-insts-to-avoid-spills=true": 0.08}
_SWITCHES |= {"enable-ext-tsp-block-placement=true": 0.4}
_VECTORISERS = {"slp", "vectorize"}
_X86_SWITCHES = {"x86-cmov-converter=false": 0.6, "pre-RA-sched=list-ilp": 0.15}
_FOR_ALL = 0.6  # the odds of a change to many small functions at once, against one


class Move(NamedTuple):
    keys: tuple[Key, ...]  # the functions that it changes
    text: str
    change: Change | None  # None asks the policy
    worth: float
    is_allocators: bool = False

    def applied(self, hints: ProgramHints) -> ProgramHints:
        assert self.change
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
    moves: list[Move] = []
    remain = {key[1] for key, share in emitted.items() if share > HOT / 10}
    for function in profile.hints.function:
        source, key = profile.sources[function.key], (function.key,)
        own, share = source.heat / profile.heat, emitted.get(function.key, 0.0)
        passes = changed_by.get(function.name, ())
        if max(own, share) >= HOT:
            for name in passes:  # the vectorisers run after inlining, and the others before it too
                worth = _SKIPS[name] * (share if name in _VECTORISERS else max(own, share))
                moves.append(Move(key, f"skip {name}", partial(_with_skip, name), worth))
        if share >= HOT:
            vectors = x86 and not _VECTORISERS.isdisjoint(passes)
            moves += _for_emitted(key, share, x86, [128, 512][: vectors + (vectors and wide)])
            moves += (Move(key, f"policy {n}", None, share * 0.25 / n, True) for n in (1, 2, 3))
        if own >= HOT:
            text, toggle = "the other choice on counts", partial(_toggled, function.counts)
            moves.append(Move(key, text, toggle, 0.5 * own))
        moves += _for_calls(key, source, profile.heat, remain)
        for loop in source.loops:
            if (share := loop.heat / profile.heat) >= HOT:
                for field, value, odds in _for_loop(loop):
                    change = partial(_with_loop, {"loop": loop.loop, field: value})
                    moves.append(
                        Move(key, f"loop {loop.loop}: {field} {value}", change, odds * share)
                    )
    # No one of these could show a gain above the noise.
    small = tuple(key for key, share in emitted.items() if share < 4 * HOT)
    if len(small) > 1 and (share := sum(emitted[key] for key in small)) >= 8 * HOT:
        share *= _FOR_ALL
        moves += _for_emitted(small, share, x86, [])
        for name in ("slp", "unroll", "vectorize"):
            moves.append(
                Move(small, f"skip {name}", partial(_with_skip, name), _SKIPS[name] * share)
            )
    return sorted((move for move in moves if move.worth), key=lambda move: -move.worth)


def _for_emitted(keys: tuple[Key, ...], share: float, x86: bool, bits: list[int]) -> Iterator[Move]:
    for switch, odds in (_SWITCHES | (_X86_SWITCHES if x86 else {})).items():
        yield Move(keys, switch, partial(_with_switch, switch), odds * share, is_allocators=True)
    fields = [("align_loops", 32, 0.4), ("align_loops", 64, 0.25)]
    for field, value, odds in fields + [("vector_bits", each, 0.6) for each in bits]:
        yield Move(keys, f"{field} {value}", partial(_with_field, field, value), odds * share)


def _for_calls(keys: tuple[Key], source: Source, heat: float, remain: set[str]) -> Iterator[Move]:
    by_callee = defaultdict(list)
    for call in source.calls:
        if call.runs * max(CALL_WORK, call.size) >= HOT * heat / 20:
            by_callee[call.callee].append(call)
    for callee, calls in by_callee.items():
        runs, size, inline = sum(call.runs for call in calls), calls[0].size, callee in remain
        # Inlining saves the call. Keeping a large callee apart gives it all the registers.
        work = min(runs * size, heat)
        worth = (3 * runs * CALL_WORK + 0.2 * work if inline else 0.4 * work * (size > 60)) / heat
        if worth >= HOT / 3 and size * len(calls) < 20_000:
            hints = [{"callee": callee, "site": call.site, "inline": inline} for call in calls]
            text = f"inline {callee}" if inline else f"do not inline {callee}"
            yield Move(keys, text, partial(_with_calls, hints), min(worth, 0.8))


def _for_loop(loop: Loop) -> Iterator[tuple[str, int, float]]:
    trips = round(loop.trips)
    if not loop.innermost:
        if 2 <= trips <= 17 and loop.size * trips < 3000:
            yield "unroll", trips, 0.2
        return
    small = loop.size < 60
    yield "unroll", 1, 0.25
    for count, odds in ((2, 0.45), (4, 0.65 if small else 0.25), (8, 0.4 * small)):
        if trips >= count and odds:
            yield "unroll", count, odds
    if 5 <= trips <= 64 and abs(loop.trips - trips) < 0.05 and loop.size * trips < 4000:
        yield "unroll", trips, 0.6
    yield "width", 1, 0.25
    for width in (4, 8, 16, 32):
        if width <= trips:
            yield "width", width, 0.3 if width <= 8 else 0.15
    for count in (1, 2, 4) if trips >= 8 else ():
        yield "interleave", count, 0.4 if count == 1 and trips < 200 else 0.15


def _with_field(field: str, value: Any, hints: FunctionHints) -> FunctionHints:
    return hints._replace(**{field: value})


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
