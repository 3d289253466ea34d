"""One run of the tuner: every workload, on every key."""

import logging
import math
import sys
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.catalog import backend_of
from rlens_tvm.farm.pool import Pool
from rlens_tvm.ops.program import Program
from rlens_tvm.policy.policies import POLICIES
from rlens_tvm.support.errors import FarmError, InputError, quote
from rlens_tvm.tuning import budgets
from rlens_tvm.tuning.comparison import LibraryComparison
from rlens_tvm.tuning.config import Entry
from rlens_tvm.tuning.job import Job, TuningContext
from rlens_tvm.tuning.options import Options, prepare_folder
from rlens_tvm.tuning.program_job import ProgramJob
from rlens_tvm.tuning.publishing import Publisher
from rlens_tvm.tuning.runner import CandidateBuilder
from rlens_tvm.tuning.shortlist import survey
from rlens_tvm.tuning.store import Store
from rlens_tvm.tuning.tasks import (
    Task,
    open_farm,
    open_pool,
    open_program,
    prepare,
    require_sense,
    target_request,
)
from rlens_tvm.views.notebook import Result
from rlens_tvm.views.progress import ProgressBar


def tune_each(
    entries: Sequence[Entry], options: Options, *, quiet: bool = False, for_bench: bool = False
) -> Generator[Result, None, None]:
    """Yields a result for each key and workload, unless it is interrupted."""
    backend = require_sense(entries, options)
    policies = POLICIES[backend.kind](options.policy)
    if policies.name in ("basic", "pbqp") and any(isinstance(e.workload, Program) for e in entries):
        raise InputError(
            f"--policy {policies.name} replaces the allocator, which a hints file cannot"
        )
    must_run = for_bench or options.require_gpu or bool(options.tracker)
    with ExitStack() as stack:
        builder = stack.enter_context(closing(Builder(options.timeout)))
        comparison = stack.enter_context(closing(LibraryComparison()))
        bar = ProgressBar(quiet=quiet)
        stack.callback(bar.end)
        if not all(isinstance(entry.workload, Program) for entry in entries):
            builder.start()
        tracker, keys = stack.enter_context(open_farm(options))

        # Every key is tried first, so that a mistake in the last does not wait for hours.
        ready: list[tuple[Pool, list[Task]]] = []
        missing: list[Result] = []
        for key in keys:
            try:
                pool = open_pool(tracker, key, entries, options, builder)
            except FarmError as error:
                missing += [_not_tuned(entry, key, options, str(error)) for entry in entries]
                continue
            stack.callback(pool.close)
            ready.append(
                (pool, tasks := prepare(entries, options, pool.device, builder, must_run=must_run))
            )
            for task in tasks:
                policies.require_fit(task.target)
            if not backend.processor(pool.device) and not quiet:
                archs = ", ".join(dict.fromkeys(task.target.mcpu for task in tasks))
                absent = pool.device.gpu_trouble or f"no {backend.chip} found"
                print(f"{absent}: nothing will be timed; building for {archs}", file=sys.stderr)
            if for_bench and not pool.device.is_this_machine:
                raise InputError(f"bench runs the libraries here, but {quote(key)} is elsewhere")
            if for_bench and backend.on_gpu:
                comparison.require_cuda()
        for problem in dict.fromkeys(result.error for result in missing if ready):
            logging.getLogger(__name__).warning("%s; going on with the other keys", problem)
        yield from missing

        for pool, tasks in ready:
            prepare_folder(options.out)
            store = stack.enter_context(closing(Store(options.store)))
            compare = (
                comparison.add_library if pool.device.is_this_machine and not for_bench else None
            )
            context = TuningContext(options, store, builder, pool, pool.device, policies, compare)
            tasks, seconds = _with_budgets(tasks, options, quiet)
            for number, task in enumerate(tasks, start=1):
                result = _tune_one(_for_layer(context, task, seconds), task, bar)
                yield result
                if result.status == "interrupted":
                    return
                if result.status == "device_lost":
                    for rest in tasks[number:]:
                        yield _not_tuned(rest.entry, pool.key, options, result.error)
                    break
            pool.close()


def _with_budgets(
    tasks: list[Task], options: Options, quiet: bool
) -> tuple[list[Task], dict[Entry, float]]:
    """The tasks that get any time, and the seconds of those that are a model's layers."""
    seconds: dict[Entry, float] = {}
    for model in {task.entry.model for task in tasks if options.seconds < math.inf} - {""}:
        own = [task for task in tasks if task.entry.model == model]
        layers = [(task.workload, task.entry.repeats) for task in own]
        shares = budgets.share(options.seconds, layers, own[0].target, options.threads)
        seconds |= {task.entry: share for task, share in zip(own, shares, strict=True)}
    kept = [task for task in tasks if seconds.get(task.entry) != 0]
    if len(kept) < len(tasks) and not quiet:
        left = len(tasks) - len(kept)
        print(f"--budget leaves no time for {left} of the lightest layers", file=sys.stderr)
    return kept, seconds


def _for_layer(context: TuningContext, task: Task, seconds: dict[Entry, float]) -> TuningContext:
    if not task.entry.model:
        return context
    options = context.options.model_copy(update={"budget": seconds.get(task.entry)})
    return replace(context, options=options, compare=None)


def _tune_one(context: TuningContext, task: Task, bar: ProgressBar) -> Result:
    if isinstance(task.workload, Program):
        bar.begin(str(task.workload))
        with open_program(task, context.options, context.pool) as runner:
            result = ProgramJob(context, task, runner).run(bar.update)
        bar.end()
        return Result._of(result)
    if not backend_of(task.target).processor(context.device):
        bench = CandidateBuilder(context.builder, task.workload, task.target)
        publisher = Publisher(bench, context.device, context.options, task.fixed)
        return Result._of(survey(publisher, context.policies, context.store))
    bar.begin(str(task.workload))
    job = Job(context, task.workload, task.target, task.fixed)
    result = job.run(lambda search: bar.update(len(search.trials), search.progress))
    bar.end()
    return Result._of(result, job.search.trials)


def _not_tuned(entry: Entry, key: str, options: Options, error: str | None) -> Result:
    backend = backend_of(target_request(entry, options))
    return Result(
        status="device_lost",
        workload=str(entry.workload),
        threads=options.threads,
        target={"kind": backend.kind, backend.chip_field: None},
        device={"key": key, **dict.fromkeys(("arch", "cpu", "emulated"))},
        error=error,
    )
