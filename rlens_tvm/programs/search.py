"""The search over a program's hints. Each change that gains is kept, and the next builds on it."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rlens_tvm.backends.llc_protocol import Compilation
from rlens_tvm.cc.build_log import digest
from rlens_tvm.cc.hints_file import ProgramHints
from rlens_tvm.farm.commands import Files
from rlens_tvm.farm.statistics import is_steady
from rlens_tvm.ir.decisions import STOCK, Schedule
from rlens_tvm.ir.timing import Failure, Fault, Outcome, Tie, Timing, Trial
from rlens_tvm.policy.base import Policy
from rlens_tvm.programs import verdicts
from rlens_tvm.programs.counts import Key
from rlens_tvm.programs.drafts import Drafts, code_of
from rlens_tvm.programs.moves import HOT, Move
from rlens_tvm.programs.runner import CORES, ProgramRunner
from rlens_tvm.support.errors import WorkerError

PROGRAM = Schedule("program", ())
WHOLE: Key = "", "(whole program)", ""
SMALL: Key = "", "(small functions)", ""
# Gives the allocator's policy for a function, from its name, its unit and that unit's bitcode.
PolicyFor = Callable[[str, str, str], Policy]


class Decision(NamedTuple):
    text: str
    gain: float | None


class ProgramSearch:
    """`earlier` trials are replayed, not timed again. A trial's `policy` says what it changed."""

    def __init__(
        self,
        runner: ProgramRunner,
        drafts: Drafts,
        policy_for: PolicyFor,
        earlier: Sequence[Trial] = (),
    ) -> None:
        self._runner, self._drafts, self._policy_for = runner, drafts, policy_for
        self._earlier = defaultdict[str, list[Trial]](list)
        for trial in earlier:
            self._earlier[trial.policy].append(trial)
        self.hints, self.trials, self.replayed_seconds = ProgramHints(), list[Trial](), 0.0
        self._decisions, self._tried = defaultdict[Key, list[Decision]](list), Counter[Key]()
        self._timed: set[str] = set()
        self._linked: tuple[str, Files] | None = None
        self._lap = time.monotonic()

    def steps(self, moves: Sequence[Move], *, counts: bool) -> Iterator[Trial | None]:
        """Yields after each change that it tries: the trial, if it is a new one."""
        counted = self._drafts.profile.hints
        if counts:
            yield self._try(WHOLE, "counts", counted)
        if not self.hints.function:
            # Counts that only draw level are kept: they show later changes where the work is.
            level = counts and is_steady(last := self.trials[-1]) and (last.speedup or 0) > 0.98
            self.hints = counted if level else self._drafts.bare
            if level:
                self._decisions[WHOLE].append(Decision("counts", self.trials[-1].speedup))

        for batch in (moves[first : first + CORES] for first in range(0, len(moves), CORES)):
            new = (m for m in batch if m.change and not self._earlier[_label(_owner(m), m.text)])
            self._drafts.prepare(move.applied(self.hints) for move in new)
            for move in batch:
                if move.change is None:
                    yield self._try_policy(move.keys[0])
                else:
                    yield self._try(_owner(move), move.text, move.applied(self.hints))

    def summary(self) -> list[dict[str, Any]]:
        """What was decided for the whole program and for each hot function."""
        profile, rows = self._drafts.profile, []
        own = {key: source.heat / profile.heat for key, source in profile.sources.items()}
        shares = {key: max(share, self._drafts.shares.get(key, 0.0)) for key, share in own.items()}
        for key in (WHOLE, *sorted(shares, key=lambda key: -shares[key]), SMALL):
            if self._tried[key] or shares.get(key, 0) >= HOT:
                decisions = [each._asdict() for each in self._decisions[key]]
                name = profile.sources[key].demangled if key in own else key[1]
                facts = {"name": name, "file": key[0], "share": shares.get(key)}
                rows.append({**facts, "trials": self._tried[key], "decisions": decisions})
        return rows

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
        if isinstance(trial.outcome, Timing) and verdicts.verdict(trial.outcome):
            self._decisions[key].append(Decision(_worded(key, text, hints), trial.speedup))
            self.hints = hints
        return None if is_replayed else trial

    def _measure(self, hints: ProgramHints) -> tuple[str, Outcome, ProgramHints]:
        try:
            best, compiled = self._drafts.compile(self.hints), self._drafts.compile(hints)
            code, best_code = code_of(compiled), code_of(best)
            if code == best_code or code in self._timed:
                return code, Tie(), hints
            self._timed.add(code)
            if not self._linked or self._linked[0] != best_code:
                self._linked = best_code, self._runner.link(best)
            outcome = verdicts.race(self._runner, self._runner.link(compiled), self._linked[1])
        except WorkerError as error:
            return "", Failure(Fault.BUILD, str(error)), hints
        return code, outcome, without_stale_ranges(hints, compiled)

    def _try_policy(self, key: Key) -> Trial | None:
        unit, symbol = self._drafts.places[key]
        request = self._drafts.requests(self.hints)[unit] | {"ask": ["bitcode"]}
        try:
            compiled = self._runner.compile({unit: request})[unit]
        except WorkerError:
            return None
        hashes = {function.symbol: function.hash for function in compiled.emitted}
        if symbol not in compiled.spilling or symbol not in hashes:
            return None
        policy = self._policy_for(symbol, unit, compiled.bitcode)
        if not (proposed := policy.act()) or not proposed.functions:
            return None
        advice = proposed.functions[0]
        given = advice.to_json()
        function = next(f for f in self.hints.function if f.key == key)._replace(
            switches=given["switches"],
            regalloc=given["regalloc"],
            optimized=hashes[symbol] if advice.regalloc else "",
        )
        words = [f"{name}={value}" for name, value in advice.switches]
        if advice.regalloc:
            words.append(f"{len(advice.regalloc)} range hints ({digest(str(given).encode())[:6]})")
        trial = self._try(key, f"policy: {', '.join(words)}", self.hints.replacing(function))
        if speedup := self.trials[-1].speedup:  # the policy's rewards are the function's own gain
            policy.reward(proposed, math.log(speedup) / max(self._drafts.shares[key], 0.1))
        return trial


def without_stale_ranges(hints: ProgramHints, compiled: dict[str, Compilation]) -> ProgramHints:
    """Range hints are for one function's optimised code, which a later change may alter."""
    stale = {name for each in compiled.values() for name in each.stale}
    functions = [
        f._replace(regalloc=[], optimized="") if f.name in stale else f for f in hints.function
    ]
    return hints._replace(function=functions)


def _owner(move: Move) -> Key:
    return SMALL if len(move.keys) > 1 else move.keys[0] if move.keys else WHOLE


def _label(key: Key, text: str) -> str:
    return " ".join(filter(None, (*key, text)))


def _worded(key: Key, text: str, hints: ProgramHints) -> str:
    if not text.endswith("on counts"):
        return text
    return "counts" if any(f.counts for f in hints.function if f.key == key) else "no counts"
