"""What the store still knows of a workload, after upgrades too.

A trial holds for as long as its candidate compiles to the same code, whose symbols are named after
its IR. While nothing that makes code has changed, that needs no compile to know.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import dropwhile

from rlens_tvm.backends import catalog
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.built import Built
from rlens_tvm.config.options import Options
from rlens_tvm.farm.statistics import is_noisy
from rlens_tvm.ir.decisions import STOCK, Hints, Schedule
from rlens_tvm.ir.records import RunKey
from rlens_tvm.ir.result import Result, without_noise
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.timing import Timing, Trial, stock_speeds
from rlens_tvm.ops.workload import Workload
from rlens_tvm.search.ranking import Ranking
from rlens_tvm.search.runner import Candidate, CandidateBuilder, Choice
from rlens_tvm.store.database import Store
from rlens_tvm.support.errors import InputError


def resume(
    store: Store, key: RunKey, builder: CandidateBuilder, first: Schedule, default: Schedule
) -> tuple[list[Trial], Schedule | None]:
    """A run's trials, and its best schedule from before an upgrade.

    It opens with the `first` schedule, and times each against the `default` one.
    """
    earlier = {
        run: old
        for run, old in store.keys(key.workload, key.threads).items()
        if _compilers(old) != _compilers(key)
        and replace(old, llvm=key.llvm, templates=key.templates, policy=key.policy) == key
    }
    run = store.run(key)
    before = next((run for run, old in earlier.items() if old.policy == key.policy), None)
    if before and not store.trials(run, samples=False):
        kept = _still_true(store.trials(before), builder, first)
        for trial in kept:
            store.add_trial(run, trial)
        result = store.last_result(before)
        if first == default and result and result.trials == len(kept):
            store.add_result(run, result)
    # If the first kernel failed, perhaps only for a short --timeout, it is tried again.
    trials = list(dropwhile(lambda trial: trial.speedup is None, store.trials(run)))
    winners = (_schedule(store.last_result(run), builder) for run in earlier)
    return steady_trials(trials, default), next(filter(None, winners), None)


def steady_trials(trials: Sequence[Trial], default: Schedule) -> list[Trial]:
    """Less those that were too noisy, and the ties and hints that rest on one of them."""
    kept, noisy_code, noisy_stock = [], set[str](), set[Schedule]()
    for trial in trials:
        is_stock = trial.hints is None
        if isinstance(trial.outcome, Timing):
            noisy = is_noisy(trial.outcome.ratios, same=is_stock and trial.schedule == default)
            (noisy_code.add if noisy else noisy_code.discard)(trial.code_hash)
        noisy = trial.code_hash in noisy_code
        if is_stock:
            (noisy_stock.add if noisy else noisy_stock.discard)(trial.schedule)
        if not noisy and trial.schedule not in noisy_stock:
            kept.append(trial)
    return kept


def steady_result(store: Store, run: int) -> Result | None:
    """The run's last, if it has figures and they are more than noise."""
    result = (stored := store.last_result(run)) and without_noise(stored)
    return result if result and result.measured else None


def best_known(
    builder: Builder, workload: Workload, target: Target, options: Options, varying: bool = False
) -> Choice:
    """The measured record for that CPU with the largest gain, or else a first guess.

    Times from different runs do not compare, but gains over the same default do. The guess is the
    winner on another CPU with the same vectors, or else the default schedule.
    """
    every = catalog.templates(workload, target, options.threads, winograd=options.winograd)
    space = [template for template in every if template.can_vary or not varying]
    families = {template.name for template in space}
    if options.store.is_file():
        with closing(Store(options.store, read_only=True)) as store:
            for choice in _records(store, builder, workload, target, options.threads):
                if choice.candidate.schedule.family in families:
                    return choice
    return Choice(target, Candidate(Ranking(space, options.threads, 0).default), False)


def _records(
    store: Store, builder: Builder, workload: Workload, target: Target, threads: int
) -> Iterator[Choice]:
    """The best first, those of today's code before older ones, and other CPUs' last."""
    today = builder.version(target), catalog.revision(target.kind)
    keys, borrowed = store.keys(str(workload), threads), []
    found = [(run, last) for run in keys if (last := steady_result(store, run))]
    found.sort(key=lambda pair: (_compilers(keys[pair[0]]) != today, -_gain(pair[1])))
    for run, result in found:
        theirs = Target.from_fields(json.loads(keys[run].target))  # it knows the device's caches
        candidates = CandidateBuilder(builder, workload, theirs)
        if theirs.isa != target.isa or not (schedule := _schedule(result, candidates)):
            continue
        if theirs.to_json() != target.to_json():
            borrowed.append(Choice(target, Candidate(schedule), False))
            continue
        hints = Hints.from_json(result.hints or {})
        if hints and _compilers(keys[run]) != today:
            own = (t for t in store.trials(run) if (t.schedule, t.hints) == (schedule, hints))
            hints = hints if any(_is_unchanged(trial, candidates) for trial in own) else STOCK
        yield Choice(theirs, Candidate(schedule, hints), True)
    yield from borrowed


def _compilers(key: RunKey) -> tuple[str, str]:
    return key.llvm, key.templates


def _still_true(trials: Sequence[Trial], builder: CandidateBuilder, first: Schedule) -> list[Trial]:
    """A time is a ratio, so its baseline must be unchanged too."""
    same = [
        replace(trial, schedule=catalog.parse_schedule(str(trial.schedule)))  # with any new knobs
        for trial in trials
        if _is_unchanged(trial, builder)
    ]
    baselines = stock_speeds(same)
    if not same or same[0].schedule != first or first not in baselines:
        return []
    return [trial for trial in same if trial.hints is None or trial.schedule in baselines]


def _is_unchanged(trial: Trial, builder: CandidateBuilder) -> bool:
    built = builder.build(Candidate.of(trial))
    return isinstance(built, Built) and built.code_hash == trial.code_hash


def _schedule(result: Result | None, builder: CandidateBuilder) -> Schedule | None:
    """A result's, unless no template takes it any more."""
    try:
        schedule = catalog.parse_schedule((result and result.schedule) or "")
        catalog.family_for(builder.workload, schedule, builder.target.kind)
    except InputError:
        return None
    return schedule


def _gain(result: Result) -> float:
    return float((result.speedup["schedule"] or 0) * (result.speedup["hints"] or 0))
