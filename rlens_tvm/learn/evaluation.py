"""The run behind the `evaluate` command."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from scipy import stats

from rlens_tvm.config.entries import Entry, split_programs
from rlens_tvm.config.options import Options
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.learn.scores import score, score_one_compile
from rlens_tvm.policy.policies import Policies
from rlens_tvm.programs.search import PROGRAM
from rlens_tvm.search.program_job import open_program
from rlens_tvm.search.tasks import open_kernels, open_tasks, require_llvm_hints, require_real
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
        programs, entries = split_programs(entries)
        if programs:
            yield from _whole_programs(programs, options, policies)
        if not entries:
            return
    with open_kernels(entries, options) as (device, kernels):
        require_real(device, "results")
        for kernel, entry in counted([*kernels.items()], "kernels"):
            facts = {
                "workload": str(kernel.runner.workload),
                "schedule": str(kernel.schedule),
                "mcpu": kernel.runner.target.mcpu,
                "family": entry.family,
                "origin": "C" if entry.workload.language in ("C", "program") else "TVM",
                "tile": entry.tile,
                "hot_spills": kernel.stock.registers.hot_spills,
            }
            for seed in range(options.seed, options.seed + seeds):
                for name, policy in policies.items():
                    policy.require_fit(kernel.runner.target)
                    marks = {max(1, trials // 4), trials}
                    for found in score(kernel, policy.make(kernel, seed), sorted(marks)):
                        yield {"schema": SCHEMA, **facts, "policy": name, "seed": seed, **found}


def _whole_programs(
    entries: Sequence[Entry], options: Options, policies: Mapping[str, Policies]
) -> Iterator[Row]:
    with open_tasks(entries, options) as (_, pool, tasks):
        require_real(pool.device, "results")
        for task in counted(tasks, "programs"):
            facts: Row = {"workload": str(task.workload), "schedule": str(PROGRAM), "family": ""}
            facts |= {"mcpu": task.target.mcpu, "origin": "program", "tile": False}
            facts |= {"hot_spills": None, "seed": options.seed, "trials": 1}
            with open_program(task, options, pool) as runner:
                for name, policy in policies.items():
                    policy.require_fit(task.target)
                    found = score_one_compile(runner, name.strip())
                    yield {"schema": SCHEMA, **facts, "policy": name, **found}


def summarise(rows: Sequence[Row]) -> Iterator[Row]:
    """Geometric means, with a 95% interval for the kernels' spread. Seeds are averaged first."""
    runs = dict.fromkeys((row["policy"], row["trials"]) for row in rows)
    for (policy, trials), (group, belongs) in product(runs, _GROUPS.items()):
        own = [r for r in rows if (r["policy"], r["trials"]) == (policy, trials) and belongs(r)]
        by_kernel = defaultdict(list)
        for row in filter(lambda row: row["speedup"], own):
            by_kernel[row["workload"], row["schedule"], row["mcpu"]].append(row["speedup"])
        if not (logs := np.array([np.log(each).mean() for each in by_kernel.values()])).size:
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
