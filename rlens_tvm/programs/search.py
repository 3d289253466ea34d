"""The search over a program's hints. Each change that gains is kept, and the next builds on it."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rlens_tvm.farm.commands import Files
from rlens_tvm.ir.decisions import STOCK, Advice, Schedule
from rlens_tvm.ir.timing import Failure, Fault, Outcome, Tie, Timing, Trial
from rlens_tvm.programs import judging
from rlens_tvm.programs.counting import Key, Profile
from rlens_tvm.programs.hints_file import ProgramHints
from rlens_tvm.programs.moves import HOT, Move, list_moves
from rlens_tvm.programs.recording import digest
from rlens_tvm.programs.runner import CORES, ProgramRunner
from rlens_tvm.programs.unit import Compiled, Refused

PROGRAM = Schedule("program", ())
WHOLE: Key = "", "(whole program)", ""
SMALL: Key = "", "(small functions)", ""
# Gives the policy's next advice for a function, from its unit and that unit's optimised bitcode.
Proposer = Callable[[Key, str, str], Advice | None]


class Decision(NamedTuple):
    text: str
    gain: float | None


class ProgramSearch:
    """`earlier` trials are replayed, not timed again. A trial's `policy` says what it changed."""

    def __init__(
        self,
        runner: ProgramRunner,
        profile: Profile,
        propose: Proposer,
        earlier: Sequence[Trial] = (),
        *,
        allocator_only: bool = False,
    ) -> None:
        self._runner, self._profile, self._propose = runner, profile, propose
        self._allocator_only = allocator_only
        self._earlier = defaultdict[str, list[Trial]](list)
        for trial in earlier:
            self._earlier[trial.policy].append(trial)
        self.hints, self.trials, self.replayed_seconds = ProgramHints(), list[Trial](), 0.0
        self._decisions, self._tried = defaultdict[Key, list[Decision]](list), Counter[Key]()
        self._only: dict[str, list[str]] | None = profile.ran
        self._timed: set[str] = set()
        self._linked: tuple[str, Files] | None = None
        self._lap = time.monotonic()

        counted = self._compile(profile.hints)
        # A draft traps in code that runs before counting begins, such as an ifunc's resolver.
        if isinstance(runner.run([runner.link(counted)]), Failure):
            self._only, counted = None, self._compile(profile.hints)
        self.compile_seconds = time.monotonic() - self._lap
        self._shares, self._units = shares_of(runner, counted)
        self._changed_by = {n: p for each in counted.values() for n, p in each.changed_by.items()}

    def steps(self) -> Iterator[Trial | None]:
        """Yields after each change that it tries: the trial, unless it is a replayed one."""
        runner, counted = self._runner, self._profile.hints
        bare = counted._replace(function=[f._replace(counts="") for f in counted.function])
        if not self._allocator_only:
            yield self._try(WHOLE, "counts", counted)
        if not self.hints.function:
            # Counts that only draw level are kept: they show later changes where the work is.
            level = self.trials and (self.trials[-1].speedup or 0) > 0.98
            self.hints = counted if level else bare
            if level:
                self._decisions[WHOLE].append(Decision("counts", self.trials[-1].speedup))
        x86 = runner.pool.device.arch == "x86_64"
        if x86 and not self._allocator_only:
            yield self._try(WHOLE, "align branches", self.hints._replace(align_branches=True))

        wide = x86 and "avx512f" in runner.pool.device.features
        moves = list_moves(self._profile, self._shares, self._changed_by, x86, wide)
        moves = [move for move in moves if move.is_allocators or not self._allocator_only]
        for number, move in enumerate(moves):
            key = _owner(move)
            if move.change is None:
                if asked := self._from_policy(key):
                    yield self._try(key, *asked)
                continue
            if number % CORES == 0:
                ahead = (
                    m for m in moves[number : number + CORES] if m.change and not self._is_known(m)
                )
                runner.compile_all(
                    runner.requests(m.applied(self.hints), self._only) for m in ahead
                )
            yield self._try(key, move.text, move.applied(self.hints))

    def summary(self) -> list[dict[str, Any]]:
        """What was decided for the whole program and for each hot function."""
        profile, rows = self._profile, []
        own = {key: source.heat / profile.heat for key, source in profile.sources.items()}
        shares = {key: max(share, self._shares.get(key, 0.0)) for key, share in own.items()}
        for key in (WHOLE, *sorted(shares, key=lambda key: -shares[key]), SMALL):
            if self._tried[key] or shares.get(key, 0) >= HOT:
                decisions = [each._asdict() for each in self._decisions[key]]
                name = profile.sources[key].demangled if key in own else key[1]
                facts = {"name": name, "file": key[0], "share": shares.get(key)}
                rows.append({**facts, "trials": self._tried[key], "decisions": decisions})
        return rows

    def _is_known(self, move: Move) -> bool:
        return bool(self._earlier[_label(_owner(move), move.text)])

    def _try(self, key: Key, text: str, hints: ProgramHints) -> Trial | None:
        label = _label(key, text)
        if is_replayed := bool(self._earlier[label]):
            trial = self._earlier[label].pop(0)
            self.replayed_seconds += trial.wall_seconds
        else:
            code, outcome, hints = self._measure(hints)
            seconds, self._lap = time.monotonic() - self._lap, time.monotonic()
            trial = Trial(PROGRAM, STOCK, outcome, None, code, label, seconds)
        self.trials.append(trial)
        self._tried[key] += 1
        if isinstance(trial.outcome, Timing) and judging.verdict(trial.outcome):
            self._decisions[key].append(Decision(_worded(key, text, hints), trial.speedup))
            self.hints = hints
        return None if is_replayed else trial

    def _measure(self, hints: ProgramHints) -> tuple[str, Outcome, ProgramHints]:
        try:
            best, compiled = self._compile(self.hints), self._compile(hints)
            code, best_code = _code(compiled), _code(best)
            if code == best_code or code in self._timed:
                return code, Tie(), hints
            self._timed.add(code)
            if not self._linked or self._linked[0] != best_code:
                self._linked = best_code, self._runner.link(best)
            outcome = judging.race(self._runner, self._runner.link(compiled), self._linked[1])
        except Refused as error:
            return "", Failure(Fault.BUILD, str(error)), hints
        return code, outcome, without_stale_ranges(hints, compiled)

    def _from_policy(self, key: Key) -> tuple[str, ProgramHints] | None:
        unit = self._units[key]
        request = self._runner.requests(self.hints, self._only)[unit] | {"ask": ["bitcode"]}
        try:
            compiled = self._runner.compile({unit: request})[unit]
        except Refused:
            return None
        hashes = {function.name: function.hash for function in compiled.emitted}
        if key[1] not in compiled.spilling or key[1] not in hashes:
            return None
        if not (advice := self._propose(key, unit, compiled.bitcode)):
            return None
        given = advice.to_json()
        function = next(f for f in self.hints.function if f.key == key)._replace(
            switches=given["switches"],
            regalloc=given["regalloc"],
            optimized=hashes[key[1]] if advice.regalloc else "",
        )
        words = [f"{name}={value}" for name, value in advice.switches]
        words += [f"{len(advice.regalloc)} range hints ({digest(str(given).encode())[:6]})"] * bool(
            advice.regalloc
        )
        return f"policy: {', '.join(words)}", self.hints.replacing(function)

    def _compile(self, hints: ProgramHints) -> dict[str, Compiled]:
        return self._runner.compile(self._runner.requests(hints, self._only))


def shares_of(
    runner: ProgramRunner, counted: dict[str, Compiled]
) -> tuple[dict[Key, float], dict[Key, str]]:
    """Of each function that is left after inlining: its share of the work, and its unit."""
    heat, units = dict[Key, float](), dict[Key, str]()
    for unit, compiled in counted.items():
        own = runner.project.units[unit]
        keys = {source.name: (own.file, source.name, source.hash) for source in own.sources}
        for function in compiled.emitted:
            heat[keys[function.name]], units[keys[function.name]] = function.heat, unit
    return {key: each / (sum(heat.values()) or 1) for key, each in heat.items()}, units


def without_stale_ranges(hints: ProgramHints, compiled: dict[str, Compiled]) -> ProgramHints:
    """Range hints are for one function's optimised code, which a later change may alter."""
    stale = {name for each in compiled.values() for name in each.stale}
    functions = [
        f._replace(regalloc=[], optimized="") if f.name in stale else f for f in hints.function
    ]
    return hints._replace(function=functions)


def _owner(move: Move) -> Key:
    return move.keys[0] if len(move.keys) == 1 else SMALL


def _label(key: Key, text: str) -> str:
    return " ".join(filter(None, (*key, text)))


def _worded(key: Key, text: str, hints: ProgramHints) -> str:
    if not text.endswith("on counts"):
        return text
    return "counts" if any(f.counts for f in hints.function if f.key == key) else "no counts"


def _code(compiled: dict[str, Compiled]) -> str:
    return digest(b"".join(each.code for each in compiled.values()))
