"""Tunes one whole program on one kind of device, and writes its hints file."""

import math
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from rlens_tvm.cc.build_log import digest
from rlens_tvm.cc.driver import NO_ADVICE
from rlens_tvm.cc.hints_file import ProgramHints, format_hints
from rlens_tvm.cc.unit import Refused
from rlens_tvm.farm.statistics import NO_GAIN, gain, is_noisy, is_steady, steadiest
from rlens_tvm.ir.noise import TOO_NOISY
from rlens_tvm.ir.result import Result
from rlens_tvm.ir.timing import Failure, Timing
from rlens_tvm.policy.base import Policy
from rlens_tvm.policy.checkpoint import SHIPPED, read_checkpoint
from rlens_tvm.policy.move_model import MoveModel
from rlens_tvm.programs import verdicts
from rlens_tvm.programs.counts import take_profile, unadvised_heat
from rlens_tvm.programs.drafts import Drafts
from rlens_tvm.programs.ordering import Guided, Order, shuffled
from rlens_tvm.programs.runner import ProgramRunner
from rlens_tvm.programs.search import PROGRAM, ProgramSearch, without_stale_ranges
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.kernel_job import NOTHING_ELSE, TuningContext
from rlens_tvm.search.program_functions import FunctionRunner
from rlens_tvm.search.publisher import Publisher, run_key
from rlens_tvm.search.runner import CandidateBuilder
from rlens_tvm.search.tasks import Task, program_flags
from rlens_tvm.support.errors import FarmError
from rlens_tvm.support.files import marked, replace_file, require_ours

_HEADING = "Hints for "
_IS_OURS = marked(f"# {_HEADING}".encode())
_MOST_NAMED = 8


class ProgramJob:
    """The budget starts when the program's own build has ended."""

    def __init__(
        self,
        context: TuningContext,
        task: Task,
        runner: ProgramRunner,
        *,
        allocator_only: bool = False,
    ) -> None:
        self._context, self._task, self._runner = context, task, runner
        self._allocator_only = allocator_only
        options, builder = (
            context.options,
            CandidateBuilder(context.builder, runner.program, task.target),
        )
        self._publisher = Publisher(builder, context.device, options)
        unusual = {"allocator_only": True} if allocator_only else {}
        self._run = context.store.run(
            run_key(builder, context.device, options, context.policies.name, unusual)
        )
        self._policy, self._start_up = cache(self._new_policy), 0.0
        self._search: ProgramSearch | None = None
        self._advised_share, self._unadvised_notes = 1.0, list[str]()
        require_ours(self._hints_path(), _IS_OURS)

    def run(self, on_trial: Callable[[int, float], None]) -> Result:
        """An interrupt or the loss of every device ends it early, with the best hints so far."""
        try:
            result = self._tune(on_trial)
            if result.measured or self._context.device.emulated:
                self._context.store.add_result(self._run, result)
        except KeyboardInterrupt:
            result = self._stopped("interrupted", None)
        except FarmError as error:
            result = self._stopped("device_lost", str(error))
        except Refused as error:
            result = self._publisher.result(
                "failed", error=f"no hints for {self._runner.program}: {error}"
            )
        return replace(result, notes=result.notes + self._context.pool.take_notes())

    def _tune(self, on_trial: Callable[[int, float], None]) -> Result:
        context, runner, options = self._context, self._runner, self._context.options
        on_trial(0, 0.0)
        if context.policies.name == "stock":
            return self._confirmed(ProgramHints())
        began = time.monotonic()
        if context.device.emulated:
            self._weigh_unadvised((profile := take_profile(runner)).heat)
            return self._confirmed(profile.hints)
        drafts, earlier = Drafts(runner), list(filter(is_steady, context.store.trials(self._run)))
        self._weigh_unadvised(drafts.profile.heat)
        search = self._search = ProgramSearch(runner, drafts, self._policy, earlier)
        pairs = len(verdicts.PADDINGS) * verdicts.pairs_for_each_placement(runner)
        finals = 2 * drafts.compile_seconds + 2 * pairs * (runner.seconds + 0.01)
        finals += 2 * len(verdicts.PADDINGS) * runner.link_seconds
        done = 0.0
        for trial in search.steps(self._order(drafts), counts=not self._allocator_only):
            if trial and is_steady(trial):
                context.store.add_trial(self._run, trial)
            spent = time.monotonic() - began - self._start_up + search.replayed_seconds
            done = max(
                (spent + finals) / options.seconds,
                len(search.trials) / (options.trials or math.inf),
            )
            on_trial(len(search.trials), min(done, 1.0))
            if done >= 1 and len(search.trials) >= len(earlier):
                break
        result = self._confirmed(search.hints)
        is_cut_short = len(search.trials) == 1 and done >= 1
        return replace(result, notes=[NOTHING_ELSE] * is_cut_short + result.notes)

    def _weigh_unadvised(self, advised_heat: float) -> None:
        """The search sees only the files that take advice, which may do little of the work."""
        heat = unadvised_heat(self._runner)
        counted = Counter({file: each for file, each in heat.items() if each is not None})
        whole = advised_heat + sum(counted.values())
        self._advised_share = advised_heat / whole
        if counted:
            files = _listed(
                [f"{file} ({each / whole:.0%})" for file, each in counted.most_common()]
            )
            self._unadvised_notes.append(
                f"{1 - self._advised_share:.0%} of the work is in files that took no advice: "
                f"{files}; {NO_ADVICE}"
            )
        if others := sorted(heat.keys() - counted.keys()):
            self._unadvised_notes.append(
                f"these took no advice and could not be counted, so the shares of the work leave "
                f"them out: {_listed(others)}"
            )

    def _order(self, drafts: Drafts) -> Order:
        moves = drafts.moves(drafts.profile.hints)
        moves = [move for move in moves if move.is_allocators or not self._allocator_only]
        if (policies := self._context.policies).name == "random":
            return shuffled(moves, self._context.options.seed)
        # A policy that has surveyed no program has nothing to say about the optimiser.
        own = policies.checkpoint and policies.checkpoint.models.get("moves")
        return Guided(moves, MoveModel(**own or read_checkpoint(SHIPPED).models["moves"]), drafts)

    def _confirmed(self, hints: ProgramHints) -> Result:
        """Compiles whole files, as rlens-cc will. The hints stay only if new runs show a gain."""
        runner, notes = self._runner, list[str]()
        compiled = runner.compile(runner.requests(hints))
        hints, files = without_stale_ranges(hints, compiled), runner.link(compiled)
        for command in filter(None, (runner.program.run, runner.program.other_run)):
            if isinstance(wrong := runner.run([files], command=command), Failure):
                raise Refused(f"with them {wrong.reason}; its behaviour may be undefined")
        if self._context.device.emulated:
            notes.append("the device is emulated: the counts were taken and checked, but not timed")
            return self._ship(hints, "ok", None, notes=notes)

        def take() -> Timing | Failure:
            if compiled:
                return verdicts.at_each_placement(runner, compiled)
            return runner.time(files, files, 4)

        timing = steadiest(take, same=not compiled)
        if isinstance(timing, Failure):
            raise Refused(timing.reason)
        found = gain(timing.ratios) if compiled else NO_GAIN
        if is_noisy(timing.ratios, same=not compiled):
            # Noise may have chosen them, so they stay only if even these samples show their gain.
            return self._ship(
                hints if found.ratio > 1 else ProgramHints(), "ok", None, notes=[TOO_NOISY]
            )
        if compiled and found.ratio <= 1:
            notes.append("the hints gained nothing when timed afresh, so the stock build is kept")
            stock = tuple(r._replace(seconds=r.baseline_seconds) for r in timing.rounds)
            hints, timing = ProgramHints(), replace(timing, rounds=stock)
            found = found if found.ratio == 1 else NO_GAIN
        speedup: dict[str, Any] = dict.fromkeys(("schedule", "schedule_interval"))
        speedup |= {"hints": found.ratio, "hints_interval": found.interval and list(found.interval)}
        return self._ship(hints, "ok", timing, speedup=speedup, notes=notes)

    def _stopped(self, status: str, error: str | None) -> Result:
        if not (self._search and self._search.hints.function):
            return self._publisher.result(status, error=error)
        notes = ["stopped early: these hints were not timed again; the same command goes on"]
        return self._ship(self._search.hints, status, None, error=error, notes=notes)

    def _ship(
        self, hints: ProgramHints, status: str, timing: Timing | None, **fields: Any
    ) -> Result:
        program, search, device = self._runner.program, self._search, self._context.device
        rows, trials = (search.summary(), search.trials) if search else ([], [])
        if not hints.function:
            rows = [row | {"decisions": []} for row in rows]
        rows = [
            row | {"share": row["share"] and row["share"] * self._advised_share} for row in rows
        ]
        fields["notes"] += self._unadvised_notes
        failures = Counter(t.outcome.reason for t in trials if isinstance(t.outcome, Failure))
        fields["notes"] += [
            f"{n} of the trials failed: {why}" for why, n in failures.most_common(3)
        ]
        if first := program_flags(self._task, self._context.options, device)[0]:
            fields["notes"].append(f"to build it for this device, give rlens-cc {' '.join(first)}")

        heading = [f"{_HEADING}{program.name} on {device.cpu}, from: {program.run}"]
        for row in rows:
            decided = (f"{d['text']} ({d['gain']:.3f}x)" for d in row["decisions"])
            heading += [f"  {row['name']}: {', '.join(decided)}"] * bool(row["decisions"])
        path = self._hints_path()
        replace_file(path, format_hints(hints, heading).encode(errors="replace"), _IS_OURS)
        fields |= {"hints_file": str(path), "functions": rows, "untried": ["hints"] * (not trials)}
        return self._publisher.result(status, timing, trials=len(trials), **fields)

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
        runner = FunctionRunner(
            self._runner, context.builder, self._task.target, unit, bitcode, name
        )
        return context.policies.make(FixedKernel(runner, PROGRAM), context.options.seed)


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
