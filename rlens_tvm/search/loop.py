"""The tuning loop: schedules first, then hints for the leaders, until the limits are reached.

All of its state follows from the list of finished trials, so a stored run simply goes on.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from rlens_tvm.farm.dispatch import dispatch
from rlens_tvm.farm.request import Effort
from rlens_tvm.farm.statistics import steadiest
from rlens_tvm.farm.threads import in_background
from rlens_tvm.ir.decisions import Hints, Schedule
from rlens_tvm.ir.timing import (
    Failure,
    Fault,
    Outcome,
    Tie,
    Timing,
    Trial,
    over_default,
    stock_speeds,
)
from rlens_tvm.policy.base import Policy
from rlens_tvm.search import finals
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.ranking import Ranking
from rlens_tvm.search.runner import Candidate, Runner
from rlens_tvm.support.interrupts import uninterrupted

SEARCH = Effort(rounds=1, seconds=0.04)
SCHEDULE_SHARE = 0.65  # of the limits, before hints get their turn
STRAINED_FROM = 0.6  # the last schedules are tiles at or over the limit, for the hints to try
HINT_TRIALS = 48
HINT_TRIALS_CLEAN = 8  # for a loop with no spills and no copies, unless one of them is PROMISING
PROMISING = 1.015
HURRIED_TRIALS = 16  # a budget with time for no more is better spent on schedules than on those
MOST_TIES = 20  # hints that give known code are no trials, and so many in a row end a policy's turn
CONTENDER = 0.85  # a spilling schedule this close to the best may overtake it with hints
FINALIST = 0.96  # of the best speed; no mere bad luck puts a timing further behind
_MOST_AHEAD = 12  # half of what a runner remembers

_Measure = Callable[[], Timing | Failure]


@dataclass(frozen=True)
class Limits:
    seconds: float = math.inf
    trials: float = math.inf


class Search:
    """With `fixed`, only hints are searched. With no `policy`, only schedules are.

    The `openers` are tried straight after the default.
    """

    def __init__(
        self,
        runner: Runner,
        ranking: Ranking,
        policy: Callable[[FixedKernel[Runner]], Policy] | None,
        limits: Limits,
        trials: list[Trial],
        fixed: Schedule | None = None,
        openers: Sequence[Schedule] = (),
    ) -> None:
        self.trials, self._openers = trials, () if fixed else openers
        self.default = Candidate(ranking.default)
        self._runner, self._ranking, self._policy = runner, ranking, policy
        self._limits, self._fixed = limits, fixed
        self._policies: dict[Schedule, Policy] = {}
        self._exhausted: set[Schedule] = set()  # those for which the policy has no more to try
        self._ties = 0
        self._flying: list[Trial] = []  # on their way to a device
        self._building = deque[tuple[Trial, Future[object] | None]]()  # those are flying too
        self._charged_until = 0.0

    @property
    def progress(self) -> float:
        """From 0 to 1. Time is kept back for the finals."""
        first = self.trials[0].outcome if self.trials else None
        kept = finals.seconds_needed(first.seconds) if isinstance(first, Timing) else 0.0
        seconds = max(self._limits.seconds - kept, self._limits.seconds / 2)
        spent = sum(trial.wall_seconds for trial in self.trials)
        count = len(self.trials) + len(self._flying)
        return min(1.0, max(spent / seconds, count / self._limits.trials))

    def run(self, record: Callable[[Trial], None]) -> None:
        pool, self._charged_until = self._runner.pool, self._clock()
        work = dispatch(pool, lambda: self._prepare(record), alternate=pool.shares_our_cores)
        try:
            for trial, outcome in work:
                twins = [t for t in self._flying if t.code_hash == trial.code_hash]
                self._flying = [t for t in self._flying if t.code_hash != trial.code_hash]
                for twin in twins:
                    self._finish(twin, self._known(twin) or outcome, record)
        finally:
            self._flying = []
            self._building.clear()

    def leaders(self) -> dict[Candidate, float]:
        """The candidates that were timed, by their speed over the default, fastest first."""
        speeds = {
            Candidate.of(t): speed
            for t, speed in zip(self.trials, over_default(self.trials), strict=True)
            if isinstance(t.outcome, Timing) and speed
        }
        return dict(sorted(speeds.items(), key=lambda item: item[1], reverse=True))

    def finalists(self) -> list[Candidate]:
        speeds = self.leaders()
        leaders, best = list(speeds), max((speeds[c] for c in speeds if not c.hints), default=0)
        hinted = [candidate for candidate in leaders[: finals.FINALISTS] if candidate.hints][:2]
        stock = [candidate for candidate in leaders if not candidate.hints]
        fallback = [self.default] if self.default in stock else []
        # One timing may be lucky or unlucky, so the refitted model, which pools them, has a say.
        favoured = map(Candidate, self._ranking.favourites([own.schedule for own in stock]))
        fastest = hinted + stock[: finals.FINALISTS - len(hinted)]
        hopeful = (own for own in (*fastest, *favoured) if speeds[own] >= FINALIST * best)
        return list(dict.fromkeys([*hopeful, *fallback]))

    def _clock(self) -> float:
        """It stands still while there is no device, so an outage does not use up the budget."""
        return time.monotonic() - self._runner.pool.starved_seconds

    def _prepare(self, record: Callable[[Trial], None]) -> tuple[Trial, _Measure] | None:
        """The next trial that needs a device. Those that need none are finished on the way."""
        while trial := self._next():
            candidate = Candidate.of(trial)
            if isinstance(built := self._runner.build(candidate), Failure):
                self._finish(trial, built, record)
                continue
            trial = replace(trial, registers=built.registers, code_hash=built.code_hash)
            if known := self._known(trial):
                if not self._passes_over(trial, known):
                    self._finish(trial, known, record)
                continue
            self._ties = 0
            is_twin = any(other.code_hash == trial.code_hash for other in self._flying)
            self._flying.append(trial)
            if not is_twin:
                baseline = self.default if trial.hints is None else candidate.stock
                take = self._runner.prepare(candidate, baseline, SEARCH)
                return trial, partial(steadiest, take, same=candidate == baseline)
        return None

    def _passes_over(self, trial: Trial, known: Outcome) -> bool:
        """A schedule's first hints count whatever they give, to show that some were tried."""
        is_first = all(t.schedule != trial.schedule or t.hints is None for t in self.trials)
        if trial.hints is None or isinstance(known, Failure) or is_first:
            return False
        self._policies[trial.schedule].reward(trial.hints, math.log(known.speedup))
        self._ties = (self._ties + 1) % MOST_TIES
        if not self._ties:
            self._exhausted.add(trial.schedule)
        return True

    def _next(self) -> Trial | None:
        """Several devices get several compiles at once, which are taken in the order proposed."""
        pool = self._runner.pool
        ahead = (
            1 if pool.shares_our_cores else min(self._runner.tools.jobs, pool.width, _MOST_AHEAD)
        )
        while len(self._building) < ahead and self.progress < 1 and (trial := self._propose()):
            self._flying.append(trial)
            build = partial(self._runner.build_ahead, Candidate.of(trial))
            self._building.append((trial, in_background(build) if ahead > 1 else None))
        if not self._building:
            return None
        trial, built = self._building.popleft()
        self._flying.remove(trial)
        if built:
            with pool.turns.resting():
                built.result()
        return trial

    def _finish(self, trial: Trial, outcome: Outcome, record: Callable[[Trial], None]) -> None:
        if trial.hints is not None and not isinstance(outcome, Failure):
            self._policies[trial.schedule].reward(trial.hints, math.log(outcome.speedup))
        with uninterrupted():
            # Trials overlap, so each is charged the time since the last one ended.
            before, self._charged_until = self._charged_until, self._clock()
            seconds = max(0.0, self._charged_until - before)
            self.trials.append(replace(trial, outcome=outcome, wall_seconds=seconds))
            record(self.trials[-1])

    def _propose(self) -> Trial | None:
        stock = [trial for trial in (*self.trials, *self._flying) if trial.hints is None]
        first = self._fixed or self.default.schedule
        if all(trial.schedule != first for trial in stock):
            return _untried(first)
        if first not in stock_speeds(self.trials):
            return None  # there is nothing to compare with, or not yet
        for opener in self._openers:
            if all(trial.schedule != opener for trial in stock):
                return _untried(opener)
        to_hint, progress = self._schedule_to_hint(), self.progress
        if not self._fixed and (to_hint is None or progress < SCHEDULE_SHARE):
            for_hints = self._policy is not None and STRAINED_FROM < progress < SCHEDULE_SHARE
            schedule = self._ranking.propose(stock, strained=True) if for_hints else None
            if schedule := schedule or self._ranking.propose(stock):
                return _untried(schedule)
        return self._propose_hints(to_hint) if to_hint else None

    def _schedule_to_hint(self) -> Schedule | None:
        """The best schedule or the best spilling one, whichever has had fewer hint trials."""
        if self._policy is None:
            return None
        if self._fixed:
            return None if self._exhausted else self._fixed
        speeds = stock_speeds(self.trials)
        stock = (t for t in self.trials if t.hints is None)
        strained = {t.schedule for t in stock if t.registers and t.registers.strained}
        ranked = sorted(speeds, key=speeds.__getitem__, reverse=True)
        contenders = [
            s for s in ranked if s in strained and speeds[s] > CONTENDER * speeds[ranked[0]]
        ]
        had = Counter(t.schedule for t in (*self.trials, *self._flying) if t.hints is not None)
        hinted = (t for t in self.trials if t.hints is not None)
        worthy = strained | {t.schedule for t in hinted if (t.speedup or 0) > PROMISING}
        is_hurried = self._limits.trials == math.inf and len(self.trials) < HURRIED_TRIALS
        clean = 0 if is_hurried else HINT_TRIALS_CLEAN
        due = [
            schedule
            for schedule in (ranked[0], *contenders[:1])
            if had[schedule] < (HINT_TRIALS if schedule in worthy else clean)
            and schedule not in self._exhausted
        ]
        return min(due, key=had.__getitem__, default=None)

    def _propose_hints(self, schedule: Schedule) -> Trial | None:
        assert self._policy is not None
        if schedule not in self._policies:
            self._policies[schedule] = self._policy(FixedKernel(self._runner, schedule))
        policy = self._policies[schedule]
        name, hints = policy.name, policy.act()
        if hints is None:
            self._exhausted.add(schedule)
            return self._propose()
        return replace(_untried(schedule, hints), policy=name)

    def _known(self, new: Trial) -> Outcome | None:
        """The outcome of machine code that has been tried before."""
        for trial in self.trials:
            if trial.code_hash == new.code_hash:
                if isinstance(trial.outcome, Failure):
                    return trial.outcome
                is_own_stock = new.hints is not None and trial.hints is None
                return Tie() if is_own_stock else Tie(trial.outcome.speedup)
        return None


def _untried(schedule: Schedule, hints: Hints | None = None) -> Trial:
    """Until it is finished, a trial counts as tried and has no speed, like one that failed."""
    return Trial(schedule, hints, Failure(Fault.BUILD, "not measured yet"))
