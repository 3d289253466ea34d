"""Turns a store's hint trials into measurements, by building each again to learn its features.

It needs no device, so a store from any CPU will do.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.backend import BuiltForCpu
from rlens_tvm.config.entries import Entry
from rlens_tvm.farm.statistics import is_steady
from rlens_tvm.ir.cpu import core_of
from rlens_tvm.ir.decisions import STOCK, Advice, Schedule, Switches
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.timing import Failure, Timing, Trial
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.program import Program
from rlens_tvm.policy import actions
from rlens_tvm.policy.base import View
from rlens_tvm.policy.measurements import HintTrial, KernelRecord, Sight, rounded
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.runner import CandidateBuilder
from rlens_tvm.store.database import Store
from rlens_tvm.support.errors import InputError
from rlens_tvm.views.progress import counted


def recall(
    store: Store, entries: Sequence[Entry], builder: Builder, quiet: bool
) -> Iterator[KernelRecord]:
    """A spec names its own code. A user's file is found only if one of `entries` names it."""
    trials = defaultdict[tuple[str, str, str, str, Schedule], list[Trial]](list)
    for run in store.runs():
        place = run.key.workload, json.loads(run.key.options).get("function", ""), run.key.target
        for trial in run.trials:
            if trial.hints and isinstance(trial.outcome, Timing) and is_steady(trial):
                trials[(*place, run.key.cpu, trial.schedule)].append(trial)
    kernels = counted([*trials.items()], "kernels", quiet=quiet)
    for (name, fingerprint, fields, cpu, schedule), own in kernels:
        if (target := Target.from_fields(json.loads(fields))).gpu:
            continue
        for entry in _entries_for(name, fingerprint, target, entries, builder):
            bench = CandidateBuilder(builder, entry.workload, target, core_of(cpu))
            if record := _record(FixedKernel(bench, schedule), entry.family, cpu, own):
                yield record
            break


def _entries_for(
    name: str, fingerprint: str, target: Target, entries: Sequence[Entry], builder: Builder
) -> Iterator[Entry]:
    named = [e for e in entries if str(e.workload) == name and not isinstance(e.workload, Program)]
    for entry in named:
        if (workload := builder.inspect(entry.workload, target)).fingerprint == fingerprint:
            yield entry._replace(workload=workload)
    if not fingerprint:
        try:
            yield Entry(parse_workload(name))
        except InputError:  # of a later release
            return


def _record(
    kernel: FixedKernel[CandidateBuilder], family: str, cpu: str, trials: list[Trial]
) -> KernelRecord | None:
    if isinstance(kernel.build(STOCK), Failure):
        return None
    stock, sights, found = kernel.stock.hot, list[Sight](), list[HintTrial]()

    @cache
    def see(switches: Switches) -> tuple[int, View] | None:
        choices, advice = actions.from_switches(switches), Advice(kernel.function, switches)
        if choices is None or not (report := kernel.look(advice)):
            return None
        sights.append(_sight(view := View(stock, advice, report), choices))
        return len(sights) - 1, view

    see(())
    for trial in trials:
        assert trial.hints
        assert trial.speedup
        advice = next((a for a in trial.hints.functions if a.function == kernel.function), None)
        # A time holds only for the very code that was timed, which a new release may not make.
        built = kernel.build(trial.hints)
        if not (advice and isinstance(built, BuiltForCpu) and built.code_hash == trial.code_hash):
            continue
        if seen := see(advice.switches):
            hints = seen[1].choices_of(advice)[: len(sights[seen[0]].groups)].tolist()
            counts, gain = rounded(built.hot.weighted), round(math.log(trial.speedup), 4)
            found.append(
                HintTrial(
                    sight=seen[0], hints=hints * bool(advice.regalloc), counts=counts, gain=gain
                )
            )
    if not found:
        return None
    workload, target = kernel.runner.workload, kernel.runner.target
    return KernelRecord(
        name=f"{family or workload.kind} {kernel.stock.code_hash[:8]} for {target.mcpu}",
        family=family or kernel.schedule.family,
        cpu=cpu,
        core=stock.core,
        stock=rounded(stock.weighted),
        hot_spills=stock.hot_spills,
        legal_switches=actions.legal_for_switches(stock).tolist(),
        sights=sights,
        trials=found,
    )


def _sight(view: View, switches: list[int]) -> Sight:
    count = len(set(view.seen.group))
    return Sight(
        switches=switches,
        function=view.seen.function.astype(np.float64).round(2).tolist(),
        groups=view.seen.groups[:count].astype(np.float64).round(2).tolist(),
        legal=view.legal[:count].tolist(),
    )
