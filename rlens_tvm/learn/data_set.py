"""The measurements that `train` learns from, out of their own files or out of stores.

A store's hint trials are built again to learn their features. That needs no device, so a store from
any CPU will do.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np

from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.backend import BuiltForCpu
from rlens_tvm.config.entries import Entry, split_programs
from rlens_tvm.farm.statistics import is_steady
from rlens_tvm.ir.cpu import core_of
from rlens_tvm.ir.decisions import STOCK, Advice, Schedule, Switches
from rlens_tvm.ir.report import Counts
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.timing import Failure, Timing, Trial
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.policy import actions
from rlens_tvm.policy.base import View
from rlens_tvm.policy.measurements import (
    SUFFIX,
    HintTrial,
    KernelRecord,
    Measurements,
    Sight,
    joined,
    read_measurements,
)
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.runner import CandidateBuilder
from rlens_tvm.store.database import Store
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.views.progress import counted


def gather(
    paths: Sequence[Path], entries: Sequence[Entry], timeout: float, quiet: bool
) -> Measurements:
    """Each path is a measurement file, a folder of them, or a store."""
    parts = []
    for path in paths:
        if os.path.isdir(path):
            part = joined(map(read_measurements, sorted(path.glob(f"*{SUFFIX}"))))
        elif path.suffix.lower() == ".xz":
            part = read_measurements(path)
        else:
            part = from_store(path, entries, timeout, quiet)
        if not (part.kernels or part.programs):
            raise InputError(
                f"--from {quote(path)} holds no timed hints that this release can build again; "
                "for C functions and schedule files, also give the files that define them"
            )
        parts.append(part)
    return joined(parts)


def from_store(path: Path, entries: Sequence[Entry], timeout: float, quiet: bool) -> Measurements:
    """A spec names its own code. A user's file is found only if one of `entries` names it."""
    with closing(Store(path, read_only=True)) as store, closing(Builder(timeout)) as builder:
        return Measurements(kernels=[*_recall(store, split_programs(entries)[1], builder, quiet)])


def _recall(
    store: Store, entries: Sequence[Entry], builder: Builder, quiet: bool
) -> Iterator[KernelRecord]:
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
        if entry := _entry_for(name, fingerprint, target, entries, builder):
            bench = CandidateBuilder(builder, entry.workload, target, core_of(cpu))
            if record := _record(FixedKernel(bench, schedule), entry.family, cpu, own):
                yield record


def _entry_for(
    name: str, fingerprint: str, target: Target, entries: Sequence[Entry], builder: Builder
) -> Entry | None:
    for entry in (entry for entry in entries if str(entry.workload) == name):
        if (workload := builder.inspect(entry.workload, target)).fingerprint == fingerprint:
            return entry._replace(workload=workload)
    try:
        return None if fingerprint else Entry(parse_workload(name))
    except InputError:  # of a later release
        return None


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
            sight, view = seen
            hints = view.choices_of(advice)[: len(sights[sight].groups)].tolist()
            hints = hints if advice.regalloc else []
            counts, gain = _rounded(built.hot.weighted), round(math.log(trial.speedup), 4)
            found.append(HintTrial(sight=sight, hints=hints, counts=counts, gain=gain))
    if not found:
        return None
    workload, target = kernel.runner.workload, kernel.runner.target
    return KernelRecord(
        name=f"{family or workload.kind} {kernel.stock.code_hash[:8]} for {target.mcpu}",
        family=family or kernel.schedule.family,
        cpu=cpu,
        core=stock.core,
        stock=_rounded(stock.weighted),
        hot_spills=stock.hot_spills,
        legal_switches=actions.legal_for_switches(stock).tolist(),
        sights=sights,
        trials=found,
    )


def _rounded(counts: Counts) -> Counts:
    return Counts(*(float(f"{count:.5g}") for count in counts))


def _sight(view: View, switches: list[int]) -> Sight:
    count = len(set(view.seen.group))
    return Sight(
        switches=switches,
        function=view.seen.function.astype(np.float64).round(2).tolist(),
        groups=view.seen.groups[:count].astype(np.float64).round(2).tolist(),
        legal=view.legal[:count].tolist(),
    )
