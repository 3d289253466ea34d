"""The run behind the `evaluate` command."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from scipy import stats

from rlens_tvm.cc.build_log import digest
from rlens_tvm.cc.one_compile import compile_with_policy
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import Options
from rlens_tvm.farm.statistics import sign_interval
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.ir.timing import Failure
from rlens_tvm.learn.scores import score
from rlens_tvm.ops.program import Program
from rlens_tvm.policy.policies import Policies
from rlens_tvm.programs import verdicts
from rlens_tvm.programs.runner import CORES, ProgramRunner
from rlens_tvm.programs.search import PROGRAM
from rlens_tvm.search.tasks import (
    open_kernels,
    open_program,
    open_tasks,
    require_llvm_hints,
    require_real,
)
from rlens_tvm.views.progress import counted

Row = dict[str, Any]
_GROUPS: dict[str, Callable[[Row], bool]] = {
    "spilling": lambda row: row["hot_spills"],
    "spilling, TVM": lambda row: row["hot_spills"] and row["origin"] == "TVM",
    "spilling, C": lambda row: row["hot_spills"] and row["origin"] == "C",
    "not spilling": lambda row: row["hot_spills"] == 0,
    "over-full tiles": lambda row: row["hot_spills"] and row["tile"],
    "not tiles": lambda row: not row["tile"] and row["origin"] != "program",
    "whole programs": lambda row: row["origin"] == "program",
}


def evaluate_each(
    entries: Sequence[Entry], options: Options, names: Sequence[str], seeds: int
) -> Iterator[Row]:
    """The policies take turns on each kernel, so that they meet the machine in the same mood."""
    require_llvm_hints(entries, options)
    policies, trials = {name: Policies(name) for name in names}, options.trials or 1
    if trials == 1 and all(each.checkpoint or each.name == "stock" for each in policies.values()):
        if programs := [entry for entry in entries if isinstance(entry.workload, Program)]:
            yield from _whole_programs(programs, options, policies)
        if not (entries := [entry for entry in entries if entry not in programs]):
            return
    with open_kernels(entries, options) as (device, tasks, kernels):
        require_real(device, "results")
        for task, kernel in counted(list(zip(tasks, kernels, strict=True)), "kernels"):
            facts = {
                "workload": str(task.workload),
                "schedule": str(kernel.schedule),
                "mcpu": task.target.mcpu,
                "family": task.entry.family,
                "origin": "C" if task.workload.language in ("C", "program") else "TVM",
                "tile": task.entry.tile,
                "hot_spills": kernel.stock.registers.hot_spills,
            }
            for seed in range(options.seed, options.seed + seeds):
                for name, policy in policies.items():
                    policy.require_fit(task.target)
                    marks = {max(1, trials // 4), trials}
                    for found in score(kernel, policy.make(kernel, seed), sorted(marks)):
                        yield {"schema": SCHEMA, **facts, "policy": name, "seed": seed, **found}


def _whole_programs(
    entries: Sequence[Entry], options: Options, policies: Mapping[str, Policies]
) -> Iterator[Row]:
    """Every file as rlens-cc compiles it with no hints file, against its stock build."""
    with open_tasks(entries, options) as (_, pool, tasks):
        require_real(pool.device, "results")
        for task in counted(tasks, "programs"):
            facts = {"workload": str(task.workload), "schedule": str(PROGRAM), "family": ""}
            facts |= {"mcpu": task.target.mcpu, "origin": "program"}
            with open_program(task, options, pool) as runner:
                for name, policy in policies.items():
                    policy.require_fit(task.target)
                    row = {"tile": False, "hot_spills": None, "policy": name, "seed": options.seed}
                    yield {
                        "schema": SCHEMA,
                        **facts,
                        **row,
                        "trials": 1,
                        **_one_compile(runner, name),
                    }


def _one_compile(runner: ProgramRunner, policy: str) -> Row:
    units = {} if policy.strip().lower() == "stock" else runner.project.units
    with ThreadPoolExecutor(CORES) as threads:
        done = threads.map(
            lambda unit: compile_with_policy(policy.strip(), unit.request), units.values()
        )
        # A unit is named by the hash of its stock object.
        changed = {name: c for name, c in zip(units, done, strict=True) if digest(c.code) != name}
    if not changed:
        return {"speedup": 1.0, "interval": (1.0, 1.0)}
    if isinstance(timing := verdicts.over_placements(runner, changed), Failure):
        return {"speedup": None, "interval": None, "error": timing.reason}
    return {"speedup": timing.speedup, "interval": sign_interval(timing.ratios)}


def summarise(rows: Sequence[Row]) -> Iterator[Row]:
    """Geometric means, with a 95% interval for the kernels' spread. Seeds are averaged first."""
    runs = dict.fromkeys((row["policy"], row["trials"]) for row in rows)
    for (policy, trials), (group, belongs) in ((r, g) for r in runs for g in _GROUPS.items()):
        own = [r for r in rows if (r["policy"], r["trials"]) == (policy, trials) and belongs(r)]
        by_kernel = defaultdict(list)
        for row in filter(lambda row: row["speedup"], own):
            by_kernel[row["workload"], row["schedule"], row["mcpu"]].append(
                math.log(row["speedup"])
            )
        if not (logs := np.array([np.mean(each) for each in by_kernel.values()])).size:
            continue
        interval = None
        if logs.size > 1:
            margin = stats.sem(logs) * stats.t.ppf(0.975, logs.size - 1)
            interval = [math.exp(logs.mean() + side * margin) for side in (-1, 1)]
        bare = [math.log(row["without_ranges"]) for row in own if row.get("without_ranges")]
        yield {
            **{"schema": SCHEMA, "policy": policy, "trials": trials, "group": group},
            "kernels": logs.size,
            "failed": sum(row["speedup"] is None for row in own),
            "mean": math.exp(logs.mean()),
            "interval": interval,
            "worst": math.exp(logs.min()),
            "without_ranges": math.exp(np.mean(bare)) if bare else None,
        }
