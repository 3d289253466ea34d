"""One run of the tuner: every workload, on every key at once."""

import itertools
import logging
import math
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial

from rlens_tvm.backends.base import Backend, UnfitDevice
from rlens_tvm.backends.catalog import backend_of
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import Options, prepare_folder
from rlens_tvm.farm.binaries import usable_cores
from rlens_tvm.farm.pool import Pool
from rlens_tvm.farm.threads import side_by_side
from rlens_tvm.farm.turns import Turns
from rlens_tvm.ir.result import Result as PlainResult
from rlens_tvm.policy.policies import POLICIES
from rlens_tvm.search import budgets
from rlens_tvm.search.comparison import LibraryComparison
from rlens_tvm.search.finished_suite import FinishedSuite
from rlens_tvm.search.job import Task, TuningContext
from rlens_tvm.search.no_device import build_each
from rlens_tvm.search.tasks import (
    kind_of,
    open_builder,
    open_farm,
    open_pool,
    prepare,
    require_sense,
    target_request,
)
from rlens_tvm.store.database import Store
from rlens_tvm.store.locks import only_tuner
from rlens_tvm.support.errors import FarmError, InputError, quote
from rlens_tvm.views.notebook import Result
from rlens_tvm.views.progress import RunView

_MOST_JOBS = 8  # unless asked; each holds a copy of TVM
_Plan = tuple[list[Task], Iterator[TuningContext]]  # each task's limits are set as its turn comes


def tune_each(
    entries: Sequence[Entry],
    options: Options,
    *,
    quiet: bool = False,
    for_bench: bool = False,
    keep_trials: bool = False,
) -> Generator[Result, None, None]:
    """Yields a result for each key and workload, unless it is interrupted.

    With `keep_trials` each holds its trials, to draw them, and so memory grows with the run.
    """
    if options.budget == 0:
        yield from (Result._of(result, []) for result in build_each(entries, options))
        return
    began, backend = time.monotonic(), require_sense(entries, options)
    policy = POLICIES[backend.kind](options.policy).name
    suite, results = FinishedSuite(entries, options, backend.kind, policy), list[Result]()
    if stored := suite.results():
        yield from (Result._of(result, []) for result in stored)
        return
    settings = {"quiet": quiet, "for_bench": for_bench, "keep_trials": keep_trials}
    with closing(_on_devices(entries, options, backend, began, **settings)) as coming:
        for result in coming:
            results += [result] * bool(options.total)
            yield result
    suite.keep(results)


def _on_devices(
    entries: Sequence[Entry],
    options: Options,
    backend: Backend,
    began: float,
    *,
    quiet: bool,
    for_bench: bool,
    keep_trials: bool,
) -> Generator[Result, None, None]:
    policies = POLICIES[backend.kind](options.policy)
    must_run = for_bench or options.require_gpu or bool(options.tracker)
    with ExitStack() as stack:
        turns = Turns()
        jobs = options.jobs or min(_MOST_JOBS, usable_cores())
        builder = stack.enter_context(open_builder(entries, options.timeout, jobs))
        comparison = stack.enter_context(closing(LibraryComparison()))
        tracker, keys = stack.enter_context(open_farm(options))

        # Every key is tried first, so that a mistake in the last does not wait for hours.
        ready: list[tuple[Pool, list[Task]]] = []
        missing: list[Result] = []
        for key in keys:
            try:
                pool = open_pool(tracker, key, entries, options, builder, turns)
            except FarmError as error:
                missing += [_not_tuned(entry, key, options, str(error)) for entry in entries]
                continue
            stack.callback(pool.close)
            try:
                tasks = prepare(entries, options, pool.device, builder, must_run=must_run)
            except UnfitDevice as error:
                raise UnfitDevice(f"{error}; --budget 0 builds for it with no device") from None
            ready.append((pool, tasks))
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

        pools = [pool for pool, _ in ready]
        turns.leave({core for pool in pools for core in pool.cores_here})
        is_apart = all(pool.cores_here.isdisjoint(turns.work_cores) for pool in pools)
        shown = pools if options.tracker else []
        view = stack.enter_context(closing(RunView(shown, quiet=quiet, animated=is_apart)))

        def compare(result: PlainResult) -> PlainResult:
            with turns.timing_here():
                return comparison.add_library(result)

        def tune_key(pool: Pool, tasks: list[Task]) -> Iterator[Result]:
            prepare_folder(options.out)
            # What one key teaches must not sway another.
            own = POLICIES[backend.kind](options.policy)
            compares = compare if pool.device.is_this_machine and not for_bench else None
            with closing(Store(options.store)) as store, closing(pool):
                context = TuningContext(options, store, builder, pool, pool.device, own, compares)
                if options.total:
                    plan = _in_total(context, tasks, until=began + options.total)
                else:
                    plan = _with_budgets(context, tasks, quiet=quiet)
                for result in _tune_key(*plan, view):
                    yield result if keep_trials else replace(result, _history=())

        def interrupt() -> None:
            for pool in pools:
                pool.interrupt()

        streams = list(itertools.starmap(tune_key, ready))
        # bench times each result as it comes, with nothing else running.
        yield from itertools.chain(*streams) if for_bench else side_by_side(streams, interrupt)


def _tune_key(
    tasks: list[Task], contexts: Iterator[TuningContext], view: RunView
) -> Iterator[Result]:
    for number, (task, context) in enumerate(zip(tasks, contexts, strict=True), start=1):
        options, pool = context.options, context.pool
        settings = pool.key, task.target, task.fixed, context.policies.name, options.threads
        alone = only_tuner(
            options.store, str(task.workload), (settings, options.seed), partial(_pause, pool)
        )
        with alone, pool.turns.working():
            result = _tune_one(context, task, view)
        yield replace(result, repeats=task.entry.repeats)
        if result.status == "interrupted":
            return
        if result.status == "device_lost":
            for rest in tasks[number:]:
                yield _not_tuned(rest.entry, pool.key, options, result.error)
            return


def _pause(pool: Pool) -> None:
    pool.require_open()
    time.sleep(0.2)


def _in_total(context: TuningContext, tasks: list[Task], until: float) -> _Plan:
    """A row that gets no time still has its default schedule checked and timed."""
    for task in (task for task in tasks if task.workload.language not in ("template", "stages")):
        raise InputError(f"--total cannot weigh {quote(task.workload)}; give it a --budget")
    options, rows = context.options, [(task.workload, task.entry.repeats) for task in tasks]
    total = budgets.Total(until, rows, tasks[0].target, options.threads)
    shares = (total.next_share() for _ in tasks)
    return tasks, (_limited(context, **{"budget": s} if s else {"trials": 1}) for s in shares)


def _with_budgets(context: TuningContext, tasks: list[Task], *, quiet: bool) -> _Plan:
    """A model's layers share a budget, and those that get none are left out."""
    options = context.options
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
    return kept, (
        _limited(context, budget=seconds.get(task.entry)) if task.entry.model else context
        for task in kept
    )


def _limited(context: TuningContext, **limits: float | None) -> TuningContext:
    """For a share of a budget, which has no time for the libraries."""
    return replace(context, options=context.options.model_copy(update=limits), compare=None)


def _tune_one(context: TuningContext, task: Task, view: RunView) -> Result:
    title = f"{context.pool.key}: " * (len(context.options.key) > 1) + str(task.workload)
    bar = view.bar(title) if task.can_run(context.device) else nullcontext(lambda *_: None)
    with bar as progress, kind_of(task.workload).open_job(context, task) as job:
        return Result._of(job.run(progress), job.history)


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
