"""Tunes one whole program on one kind of device, and writes its hints file."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, cast

from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.clang import cpu_flags
from rlens_tvm.cc.build_log import digest
from rlens_tvm.cc.hints_file import ProgramHints, format_hints
from rlens_tvm.cc.objects import NO_ADVICE
from rlens_tvm.config.options import Options
from rlens_tvm.farm.pool import Pool
from rlens_tvm.farm.statistics import NO_GAIN, gain, is_noisy, is_steady, steadiest
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.noise import TOO_NOISY
from rlens_tvm.ir.result import Result
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.timing import Failure, Timing
from rlens_tvm.ops.program import Program
from rlens_tvm.ops.workload import Workload
from rlens_tvm.policy.base import Policy
from rlens_tvm.programs import verdicts
from rlens_tvm.programs.copies import build_folder
from rlens_tvm.programs.counts import take_profile, unadvised_heat
from rlens_tvm.programs.drafts import Drafts
from rlens_tvm.programs.moves import most_promising_first
from rlens_tvm.programs.project import Project
from rlens_tvm.programs.runner import ProgramRunner
from rlens_tvm.programs.search import PROGRAM, ProgramSearch, without_stale_ranges
from rlens_tvm.search.finals import NoFigure
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.job import NOTHING_ELSE, Job, Progress, Task, TuningContext, WorkloadKind
from rlens_tvm.search.program_functions import FunctionRunner, hot_functions
from rlens_tvm.search.publisher import speedups
from rlens_tvm.search.runner import CandidateBuilder, Runner
from rlens_tvm.support.errors import InputError, WorkerError, quote
from rlens_tvm.support.files import marked, replace_file, require_ours
from rlens_tvm.support.toolchain import HOST

_HEADING = "Hints for "
_IS_OURS = marked(f"# {_HEADING}".encode())
_MOST_NAMED = 8


class Programs(WorkloadKind):
    needs_tvm = False

    def require_sense(self, workload: Workload, fixed: Schedule | None, options: Options) -> None:
        if fixed:
            raise InputError(f"--schedule is for kernels, and {quote(workload)} is a program")
        if (name := str(options.policy).strip().lower()) in ("basic", "pbqp"):
            raise InputError(f"--policy {name} replaces the allocator, which a hints file cannot")

    def inspect(
        self, workload: Workload, target: Target, options: Options, builder: Builder
    ) -> Workload:
        return workload  # its build waits for its turn

    @contextmanager
    def open_job(self, context: TuningContext, task: Task) -> Iterator[Job]:
        with open_program(task, context.options, context.pool) as runner:
            yield ProgramJob(context, task, runner)

    @contextmanager
    def open_kernels(
        self, task: Task, options: Options, pool: Pool, builder: Builder
    ) -> Iterator[list[FixedKernel[Runner]]]:
        with open_program(task, options, pool) as runner:
            yield hot_functions(runner, builder, task.target)


@contextmanager
def open_program(task: Task, options: Options, pool: Pool) -> Iterator[ProgramRunner]:
    """Runs the program's own build, in a folder that goes when the block ends."""
    program, first = cast(Program, task.workload), _first_flags(task)
    native = [] if pool.device.is_this_machine and not first else cpu_flags(task.target)
    with build_folder() as folder:
        project = Project(program, Path(folder), first, native)
        program = replace(program, fingerprint=project.fingerprint)
        yield ProgramRunner(program, project, pool, options.threads, options.timeout)


def _first_flags(task: Task) -> list[str]:
    """They go before those of the program's build."""
    first = [f"--target={task.target.triple}"] * (task.target.arch != HOST)
    return first + cpu_flags(task.target) * bool(task.request.mcpu or task.request.mattr)


class ProgramJob(Job):
    """The budget starts when the program's own build has ended."""

    def __init__(
        self,
        context: TuningContext,
        task: Task,
        runner: ProgramRunner,
        allocator_only: bool = False,
    ) -> None:
        bench = CandidateBuilder(context.builder, runner.program, task.target)
        super().__init__(context, task, bench, {"allocator_only": True} if allocator_only else {})
        self._runner, self._allocator_only = runner, allocator_only
        self._policy, self._start_up = cache(self._new_policy), 0.0
        self._search: ProgramSearch | None = None
        self._advised_share, self._notes = 1.0, list[str]()
        require_ours(self._hints_path(), _IS_OURS)

    def _tune(self, progress: Progress) -> Result:
        progress(0, 0.0)
        try:
            return self._kept(self._confirmed(self._searched(progress)))
        except WorkerError as error:
            return self._result("failed", error=f"no hints for {self._runner.program}: {error}")

    def _searched(self, progress: Progress) -> ProgramHints:
        context, runner, options = self._context, self._runner, self._context.options
        if context.policies.name == "stock":
            return ProgramHints()
        began = time.monotonic()
        if context.device.emulated:
            self._weigh_unadvised((profile := take_profile(runner)).heat)
            return profile.hints
        drafts, earlier = Drafts(runner), list(filter(is_steady, context.store.trials(self._run)))
        self._weigh_unadvised(drafts.profile.heat)
        search = self._search = ProgramSearch(runner, drafts, self._policy, earlier)
        trials = self._trials = search.trials
        pairs = len(verdicts.PADDINGS) * verdicts.pairs_for_each_placement(runner)
        finals = 2 * drafts.compile_seconds + 2 * pairs * (runner.seconds + 0.01)
        finals += 2 * len(verdicts.PADDINGS) * runner.link_seconds
        moves = [move for move in drafts.moves() if move.is_allocators or not self._allocator_only]
        moves = most_promising_first(moves, options.seed)
        for trial in search.steps(moves, counts=not self._allocator_only):
            if trial and is_steady(trial):
                context.store.add_trial(self._run, trial)
            spent = time.monotonic() - began - self._start_up + search.replayed_seconds + finals
            done = max(spent / options.seconds, len(trials) / (options.trials or math.inf))
            progress(len(trials), min(done, 1.0))
            if done >= 1 and len(trials) >= len(earlier):
                self._notes[:0] = [NOTHING_ELSE] * (len(trials) == 1)
                break
        return search.hints

    def _weigh_unadvised(self, advised_heat: float) -> None:
        """The search sees only the files that take advice, which may do little of the work."""
        heat = unadvised_heat(self._runner)
        counted = Counter({file: each for file, each in heat.items() if each is not None})
        whole = advised_heat + sum(counted.values())
        self._advised_share = advised_heat / whole
        if counted:
            files = [f"{file} ({each / whole:.0%})" for file, each in counted.most_common()]
            self._notes.append(
                f"{1 - self._advised_share:.0%} of the work is in files that took no advice: "
                f"{_listed(files)}; {NO_ADVICE}"
            )
        if others := sorted(heat.keys() - counted.keys()):
            self._notes.append(
                f"these took no advice and could not be counted, so the shares of the work leave "
                f"them out: {_listed(others)}"
            )

    def _confirmed(self, hints: ProgramHints) -> Result:
        """Compiles whole files, as rlens-cc will. The hints stay only if new runs show a gain."""
        runner, notes = self._runner, list[str]()
        compiled = runner.compile(runner.requests(hints))
        hints, files = without_stale_ranges(hints, compiled), runner.link(compiled)
        for command in filter(None, (runner.program.run, runner.program.other_run)):
            if isinstance(wrong := runner.run([files], command=command), Failure):
                raise WorkerError(f"with them {wrong.reason}; its behaviour may be undefined")
        if self._context.device.emulated:
            notes.append("the device is emulated: the counts were taken and checked, but not timed")
            return self._ship(hints, "ok", notes)

        def take() -> Timing | Failure:
            if compiled:
                return verdicts.at_each_placement(runner, compiled)
            return runner.time(files, files, 4)

        timing = steadiest(take, same=not compiled)
        if isinstance(timing, Failure):
            raise WorkerError(timing.reason)
        found = gain(timing.ratios) if compiled else NO_GAIN
        if is_noisy(timing.ratios, same=not compiled):
            # Noise may have chosen them, so they stay only if even these samples show their gain.
            return self._ship(hints if found.ratio > 1 else ProgramHints(), "ok", [TOO_NOISY])
        if compiled and found.ratio <= 1:
            notes.append("the hints gained nothing when timed afresh, so the stock build is kept")
            stock = tuple(r._replace(seconds=r.baseline_seconds) for r in timing.rounds)
            hints, timing = ProgramHints(), replace(timing, rounds=stock)
            found = found if found.ratio == 1 else NO_GAIN
        return self._ship(hints, "ok", notes, timing=timing, speedup=speedups(NoFigure(), found))

    def _best_so_far(self, status: str, error: str | None) -> Result:
        if not (self._search and self._search.hints.function):
            return super()._best_so_far(status, error)
        notes = ["stopped early: these hints were not timed again; the same command goes on"]
        return self._ship(self._search.hints, status, notes, error=error)

    def _ship(self, hints: ProgramHints, status: str, notes: list[str], **fields: Any) -> Result:
        program, path = self._runner.program, self._hints_path()
        heading = [f"{_HEADING}{program.name} on {self._context.device.cpu}, from: {program.run}"]
        rows = self._search.summary() if self._search else []
        for row in rows:
            row["share"] = row["share"] and row["share"] * self._advised_share
            row["decisions"] = row["decisions"] if hints.function else []
            if decided := [f"{d['text']} ({d['gain']:.3f}x)" for d in row["decisions"]]:
                heading.append(f"  {row['name']}: {', '.join(decided)}")
        replace_file(path, format_hints(hints, heading).encode(errors="replace"), _IS_OURS)

        notes = self._notes + notes + self._failure_notes("trials")
        if first := _first_flags(self._task):
            notes.append(f"to build it for this device, give rlens-cc {' '.join(first)}")
        fields |= {"functions": rows, "untried": ["hints"] * (not self._trials)}
        return self._result(status, notes=notes, hints_file=str(path), **fields)

    def _hints_path(self) -> Path:
        program, device = self._runner.program, self._context.device
        options, target = self._context.options, self._task.target
        settings = program.folder, program.build, program.run, device.key, target, options.threads
        others = str(options.policy), options.seed, self._allocator_only
        readable = re.sub(r"[^A-Za-z0-9_]+", "-", f"{program.name}-{target.mcpu}")[-150:].strip("-")
        name = f"{readable}-{digest(str((program.name, settings, others)).encode())[:6]}.hints"
        return options.out.absolute() / name

    def _new_policy(self, name: str, unit: str, bitcode: str) -> Policy:
        context, began = self._context, time.monotonic()
        context.policies.load()
        self._start_up += time.monotonic() - began
        target = self._task.target
        runner = FunctionRunner(self._runner, context.builder, target, unit, bitcode, name)
        return context.policies.make(FixedKernel(runner, PROGRAM), context.options.seed)


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
