"""Tunes a kernel or a user's function, from the store's trials to the artifact."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from rlens_tvm.backends import catalog
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.built import Built
from rlens_tvm.config.options import Options
from rlens_tvm.farm.harness import Harness
from rlens_tvm.farm.pool import Pool
from rlens_tvm.ir.decisions import Hints, Schedule
from rlens_tvm.ir.noise import TOO_NOISY
from rlens_tvm.ir.result import Result
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.timing import Failure, Timing, Trial
from rlens_tvm.ops.compute import Compute
from rlens_tvm.ops.reference import MAX_REDUCTION
from rlens_tvm.ops.workload import Workload
from rlens_tvm.search import finals
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.job import NOTHING_ELSE, Job, Progress, Task, TuningContext, WorkloadKind
from rlens_tvm.search.loop import Limits, Search
from rlens_tvm.search.ranking import Ranking
from rlens_tvm.search.records import resume, steady_result, steady_trials
from rlens_tvm.search.runner import Candidate, Runner
from rlens_tvm.search.shortlist import UntimedJob
from rlens_tvm.store.neighbours import nearby_winners
from rlens_tvm.support.errors import InputError


class KernelJob(Job):
    def __init__(self, context: TuningContext, task: Task) -> None:
        options, policies, fixed = context.options, context.policies, task.fixed
        self._runner = _runner(task, options, context.pool, context.builder)
        unusual: dict[str, Any] = {"schedule": str(fixed)} if fixed else {}
        templates = catalog.templates(task.workload, task.target, options.threads)
        is_plain = task.entry.plain or not options.winograd
        may_round = any(catalog.rounds_more(t.name) for t in templates)
        if is_plain and (may_round or isinstance(task.workload, Compute)):
            unusual["winograd"] = False
            context = replace(context, options=options.model_copy(update={"winograd": False}))
            templates = [t for t in templates if not catalog.rounds_more(t.name)]
        super().__init__(context, task, self._runner, unusual)
        ranking = Ranking(templates, options.threads, options.seed)
        opening = fixed or ranking.default, ranking.default
        trials, old_best = resume(context.store, self._key, self._runner, *opening)
        limits = Limits(options.seconds, options.trials or math.inf)
        seed = options.seed + len(trials)  # a resumed search must not repeat its draws
        ranking.reseed(seed)
        policy = None if policies.name == "stock" else partial(policies.make, seed=seed)
        nearby = nearby_winners(
            context.store, self._key, catalog.searched(task.workload), options.key
        )
        openers = ([old_best] if old_best else []) + list(ranking.closest(nearby))
        self._search = Search(self._runner, ranking, policy, limits, trials, fixed, openers)
        self._trials = self._search.trials

    @property
    def history(self) -> list[Trial]:
        """A noisy one may guide this search, but is neither stored nor shown."""
        return steady_trials(self._trials, self._search.default.schedule)

    def _tune(self, progress: Progress) -> Result:
        search, context = self._search, self._context
        if context.device.emulated:
            only = Candidate(self._task.fixed or search.default.schedule)
            only = self._one_compile(only) if isinstance(self._runner.build(only), Built) else only
            if failure := self._runner.stress(only):
                return self._failed(failure)
            notes = ["the device is emulated: checked, but not timed"]
            return self._kept(self._ship(only, self._result("ok", notes=notes)))

        def record(trial: Trial) -> None:
            if self.history[-1:] == [trial]:
                context.store.add_trial(self._run, trial)
            progress(len(search.trials), search.progress)

        progress(resumed := len(search.trials), search.progress)
        if search.progress < 1:
            context.policies.load()  # start-up, which no trial should be charged for
        search.run(record)
        stored = steady_result(context.store, self._run) if resumed == len(search.trials) else None
        if stored and stored.schedule and stored.hints and stored.trials == resumed:
            schedule = Schedule.from_canonical(stored.schedule)
            winner = Candidate(schedule, Hints.from_json(stored.hints))
            return self._compared(
                self._ship(winner, replace(stored, untried=self._untried(winner)))
            )

        if not (finalists := search.finalists()):
            return self._failed(search.trials[0].outcome)
        verdict, rejected = self._decide(self._advised(finalists[0]) + finalists)
        if isinstance(verdict, Failure):
            return self._failed(verdict)
        facts = {"trials": len(search.trials), "untried": self._untried(verdict.winner)}
        found = self._publisher.decided(verdict, **facts, notes=self._notes(verdict) + rejected)
        return self._compared(self._kept(self._ship(verdict.winner, found)))

    def _advised(self, leader: Candidate) -> list[Candidate]:
        """The policy's one compile, for a loop that spills and had no trial left for hints."""
        had_hints = any(t.schedule == leader.schedule and t.hints is not None for t in self._trials)
        advised = leader.stock if had_hints or self._task.fixed else self._one_compile(leader)
        return [advised] * bool(advised.hints)

    def _one_compile(self, stock: Candidate) -> Candidate:
        kernel = FixedKernel(self._runner, stock.schedule)
        return stock._replace(hints=kernel.one_compile(self._context.policies.checkpoint))

    def _decide(self, finalists: list[Candidate]) -> tuple[finals.Verdict | Failure, list[str]]:
        """A winner that breaks the rule on accuracy gives way, with a note, to another schedule."""
        default, notes, wrong = self._search.default, list[str](), set[Schedule]()
        while True:
            verdict = finals.decide(finalists, default, self._runner.time)
            if isinstance(verdict, Failure) or not (failure := self._runner.stress(verdict.winner)):
                return verdict, notes
            if self._task.fixed or (schedule := verdict.winner.schedule) in wrong:
                return failure, notes
            wrong.add(schedule)
            notes.append(f"{schedule} won, and then failed its last check: {failure.reason}")
            finalists = [c for c in finalists if c.schedule != schedule]
            finalists += [default] * all(c.hints for c in finalists)

    def _compared(self, result: Result) -> Result:
        self._runner.harness.release_gpu()
        comparable = (
            result.status == "ok" and self._task.workload.is_standard and not result.library
        )
        if not (comparable and result.measured and self._context.compare):
            return result
        try:
            result = self._context.compare(result)
        except KeyboardInterrupt:
            return replace(result, status="interrupted")
        return self._kept(result) if result.library else result

    def _best_so_far(self, status: str, error: str | None) -> Result:
        # Hints are kept only once fresh samples confirm them, and there is no time for that now.
        best = next(
            (candidate for candidate in self._search.leaders() if not candidate.hints), None
        )
        if best is None:
            return super()._best_so_far(status, error)
        own = (t for t in self.history if t.schedule == best.schedule and t.hints is None)
        timing = next((trial.outcome for trial in own if isinstance(trial.outcome, Timing)), None)
        note = "stopped early: the time is the search's own and was not measured again"
        note = note if timing else f"stopped early, and {TOO_NOISY}"
        result = self._result(status, timing, error=error, notes=[note])
        return self._publisher.ship(best, self._runner.build(best), result)

    def _failed(self, outcome: object) -> Result:
        assert isinstance(outcome, Failure)
        return self._publisher.failed(outcome, len(self._trials))

    def _untried(self, winner: Candidate) -> list[str]:
        """The gains that are 1 only because there was nothing to compare."""
        trials, default = self._trials, self._search.default.schedule
        tried = {
            "schedule": any(trial.schedule != default for trial in trials),
            "hints": bool(winner.hints) or any(trial.hints is not None for trial in trials),
        }
        return [name for name in tried if not tried[name]]

    def _notes(self, verdict: finals.Verdict) -> list[str]:
        trials, winner = self._trials, verdict.winner
        notes = [NOTHING_ELSE] * (len(trials) == 1 and self._search.progress >= 1)
        if not verdict.timing:
            notes.append(TOO_NOISY)
        elif not winner.hints and "hints" not in self._untried(winner):
            notes.append("hints gained nothing, so stock allocation is kept")
        if catalog.rounds_more(winner.schedule.family) and not self._task.workload.is_quantized:
            notes.append("Winograd rounds more than a direct sum does; --no-winograd turns it off")
        return notes + self._failure_notes("candidates")

    def _ship(self, winner: Candidate, result: Result) -> Result:
        return self._publisher.ship(winner, self._runner.checked(winner), result)


class Kernels(WorkloadKind):
    """Specs, TVM's operators and schedules, and C functions. backends/builder.py knows each."""

    def require_sense(self, workload: Workload, fixed: Schedule | None, options: Options) -> None:
        if workload.language == "template" and workload.reduction > MAX_REDUCTION:
            raise InputError(f"{workload} is over the limit of {MAX_REDUCTION:,} terms a sum")
        if fixed and catalog.rounds_more(fixed.family) and not options.winograd:
            raise InputError(f"--schedule names {fixed.family}, which --no-winograd turns off")

    def inspect(
        self, workload: Workload, target: Target, options: Options, builder: Builder
    ) -> Workload:
        if not isinstance(found := builder.inspect(workload, target), Compute):
            if options.const:
                raise InputError(
                    f"const is for operators in TE, and not {found}; a spec has const=1"
                )
            return found
        if target.gpu:
            raise InputError(f"{found} can be tuned for CPUs only")
        found = found.with_fixed(tuple(options.const)) if options.const else found
        return builder.with_domains(
            replace(found, threads=options.threads, winograd=options.winograd)
        )

    def open_job(self, context: TuningContext, task: Task) -> AbstractContextManager[Job]:
        job = KernelJob if task.can_run(context.device) else UntimedJob
        return nullcontext(job(context, task))

    def open_kernels(
        self, task: Task, options: Options, pool: Pool, builder: Builder
    ) -> AbstractContextManager[list[FixedKernel[Runner]]]:
        """Itself, with its fixed schedule or else its default one."""
        if (schedule := task.fixed) is None:
            templates = catalog.templates(task.workload, task.target, options.threads)
            schedule = Ranking(templates, options.threads, options.seed).default
        return nullcontext([FixedKernel(_runner(task, options, pool, builder), schedule)])


def _runner(task: Task, options: Options, pool: Pool, builder: Builder) -> Runner:
    harness = Harness(pool, task.workload, options.threads, options.timeout)
    return Runner(builder, harness, task.workload, task.target, options.seed)
