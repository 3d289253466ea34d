"""Tunes one workload on one kind of device, from the store's trials to the artifact."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlens_tvm.backends import catalog
from rlens_tvm.backends.builder import Builder
from rlens_tvm.config.options import Options
from rlens_tvm.farm.harness import Harness
from rlens_tvm.farm.pool import Pool
from rlens_tvm.ir.decisions import Hints, Schedule
from rlens_tvm.ir.noise import TOO_NOISY
from rlens_tvm.ir.result import Result
from rlens_tvm.ir.target import Device, Target
from rlens_tvm.ir.timing import Failure, Timing, Trial
from rlens_tvm.ops.workload import Workload
from rlens_tvm.policy.policies import Policies
from rlens_tvm.search import finals
from rlens_tvm.search.loop import Limits, Search
from rlens_tvm.search.publisher import Publisher, run_key
from rlens_tvm.search.ranking import Ranking
from rlens_tvm.search.records import resume, steady_result, steady_trials
from rlens_tvm.search.runner import Candidate, Runner
from rlens_tvm.store.database import Store
from rlens_tvm.store.neighbours import nearby_winners
from rlens_tvm.support.errors import FarmError

NOTHING_ELSE = "nothing else was tried: the first trial used up --budget or --trials"


@dataclass(frozen=True)
class TuningContext:
    """The devices under a key, and all that tuning on them needs."""

    options: Options
    store: Store
    builder: Builder
    pool: Pool
    device: Device
    policies: Policies
    compare: Callable[[Result], Result] | None  # adds the ratio to the fastest library


class Job:
    def __init__(
        self, context: TuningContext, workload: Workload, target: Target, fixed: Schedule | None
    ) -> None:
        self._context, self._workload, self._fixed = context, workload, fixed
        options, policies = context.options, context.policies
        self._harness = harness = Harness(context.pool, workload, options.threads, options.timeout)
        self._runner = Runner(context.builder, harness, workload, target, options.seed)
        self._publisher = Publisher(self._runner, context.device, options, fixed)
        unusual: dict[str, Any] = {"schedule": str(fixed)} if fixed else {}
        templates = catalog.templates(workload, target, options.threads)
        if not options.winograd and any(template.rounds_more for template in templates):
            unusual["winograd"] = False
            templates = [template for template in templates if not template.rounds_more]
        ranking = Ranking(templates, options.threads, options.seed)
        key = run_key(self._runner, context.device, options, policies.name, unusual)
        opening = fixed or ranking.default, ranking.default
        self._run, trials, old_best = resume(context.store, key, self._runner, *opening)
        limits = Limits(options.seconds, options.trials or math.inf)
        seed = options.seed + len(trials)  # a resumed search must not repeat its draws
        ranking.reseed(seed)
        policy = None if policies.name == "stock" else partial(policies.make, seed=seed)
        openers = [old_best] if old_best else []
        openers += ranking.closest(nearby_winners(context.store, key, workload, options.key))
        self.search = Search(self._runner, ranking, policy, limits, trials, fixed, openers)

    @property
    def steady_trials(self) -> list[Trial]:
        """A noisy one may guide this search, but is neither stored nor shown."""
        return steady_trials(self.search.trials, self.search.default.schedule)

    def run(self, on_trial: Callable[[Search], None]) -> Result:
        """An interrupt or the loss of every device ends it early, with the best kernel so far."""
        try:
            result = self._tune(on_trial)
        except KeyboardInterrupt:
            result = self._best_so_far("interrupted", None)
        except FarmError as error:
            result = self._best_so_far("device_lost", str(error))
        return replace(result, notes=result.notes + self._context.pool.take_notes())

    def _tune(self, on_trial: Callable[[Search], None]) -> Result:
        search, context = self.search, self._context
        if context.device.emulated:
            untimed = self._result("ok", notes=["the device is emulated: checked, but not timed"])
            only = Candidate(self._fixed or search.default.schedule)
            failure = self._runner.stress(only)
            result = self._failed(failure) if failure else self._ship(only, untimed)
            if result.status == "ok" and result != context.store.last_result(self._run):
                context.store.add_result(self._run, result)
            return result

        def record(trial: Trial) -> None:
            if self.steady_trials[-1:] == [trial]:
                context.store.add_trial(self._run, trial)
            on_trial(search)

        on_trial(search)
        if search.progress < 1:
            context.policies.load()  # start-up, which no trial should be charged for
        resumed = len(search.trials)
        search.run(record)
        stored = steady_result(context.store, self._run) if resumed == len(search.trials) else None
        if stored and stored.schedule and stored.hints and stored.trials == resumed:
            winner = Candidate(
                Schedule.from_canonical(stored.schedule), Hints.from_json(stored.hints)
            )
            return self._compared(self._ship(winner, replace(stored, untried=self._untried())))

        finalists = search.finalists()
        if not finalists:
            return self._failed(search.trials[0].outcome)
        verdict, rejected = self._decide(finalists)
        if isinstance(verdict, Failure):
            return self._failed(verdict)
        facts = {"trials": len(search.trials), "untried": self._untried()}
        found = self._publisher.decided(verdict, **facts, notes=self._notes(verdict) + rejected)
        result = self._ship(verdict.winner, found)
        if result.status == "ok" and result.measured:
            context.store.add_result(self._run, result)
        return self._compared(result)

    def _decide(self, finalists: list[Candidate]) -> tuple[finals.Verdict | Failure, list[str]]:
        """A winner that breaks the rule on accuracy gives way, with a note, to another schedule."""
        default, notes, wrong = self.search.default, list[str](), set[Schedule]()
        while True:
            verdict = finals.decide(finalists, default, self._runner.time)
            if isinstance(verdict, Failure) or not (failure := self._runner.stress(verdict.winner)):
                return verdict, notes
            if self._fixed or (schedule := verdict.winner.schedule) in wrong:
                return failure, notes
            wrong.add(schedule)
            notes.append(f"{schedule} won, and then failed its last check: {failure.reason}")
            finalists = [c for c in finalists if c.schedule != schedule]
            finalists += [default] * all(c.hints for c in finalists)

    def _compared(self, result: Result) -> Result:
        self._harness.release_gpu()
        comparable = result.status == "ok" and self._workload.is_standard and not result.library
        if not (comparable and result.measured and self._context.compare):
            return result
        try:
            result = self._context.compare(result)
        except KeyboardInterrupt:
            return replace(result, status="interrupted")
        if result.library:
            self._context.store.add_result(self._run, result)
        return result

    def _best_so_far(self, status: str, error: str | None) -> Result:
        # Hints are kept only once fresh samples confirm them, and there is no time for that now.
        best = next((candidate for candidate in self.search.leaders() if not candidate.hints), None)
        if best is None:
            return self._result(status, error=error)
        own = (t for t in self.steady_trials if t.schedule == best.schedule and t.hints is None)
        timing = next((trial.outcome for trial in own if isinstance(trial.outcome, Timing)), None)
        note = "stopped early: the time is the search's own and was not measured again"
        note = note if timing else f"stopped early, and {TOO_NOISY}"
        return self._ship(
            best, self._result(status, timing, error=error, notes=[note]), check=False
        )

    def _failed(self, outcome: object) -> Result:
        assert isinstance(outcome, Failure)
        return self._publisher.failed(outcome, len(self.search.trials))

    def _untried(self) -> list[str]:
        """The gains that are 1 only because there was nothing to compare."""
        trials, default = self.search.trials, self.search.default.schedule
        tried = {
            "schedule": any(trial.schedule != default for trial in trials),
            "hints": any(trial.hints is not None for trial in trials),
        }
        return [name for name in tried if not tried[name]]

    def _notes(self, verdict: finals.Verdict) -> list[str]:
        trials, winner = self.search.trials, verdict.winner
        notes = [NOTHING_ELSE] * (len(trials) == 1 and self.search.progress >= 1)
        if not verdict.timing:
            notes.append(TOO_NOISY)
        elif not winner.hints and "hints" not in self._untried():
            notes.append("hints gained nothing, so stock allocation is kept")
        if catalog.FAMILIES[family := winner.schedule.family].rounds_more:
            name = family.capitalize()
            notes.append(f"{name} rounds more than a direct sum does; --no-winograd turns it off")
        failures = [t.outcome for t in trials if isinstance(t.outcome, Failure)]
        for reason, count in Counter(failure.reason for failure in failures).most_common(3):
            notes.append(f"{count} of the candidates failed: {reason}")
        return notes

    def _result(self, status: str, timing: Timing | None = None, **fields: Any) -> Result:
        return self._publisher.result(status, timing, trials=len(self.search.trials), **fields)

    def _ship(self, winner: Candidate, result: Result, *, check: bool = True) -> Result:
        built = self._runner.checked(winner) if check else self._runner.build(winner)
        return self._publisher.ship(winner, built, result)
