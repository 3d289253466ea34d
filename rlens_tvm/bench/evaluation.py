"""The run behind the `evaluate` command."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import stats

from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.policy.policies import Policies
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.tuning.config import Entry
from rlens_tvm.tuning.options import Options
from rlens_tvm.tuning.scoring import score
from rlens_tvm.tuning.tasks import open_kernels, require_llvm_hints
from rlens_tvm.views.progress import counted

Row = dict[str, Any]
_GROUPS: dict[str, Callable[[Row], bool]] = {
    "spilling": lambda row: row["hot_spills"] > 0,
    "spilling, TVM": lambda row: row["hot_spills"] and row["origin"] == "TVM",
    "spilling, C": lambda row: row["hot_spills"] and row["origin"] == "C",
    "not spilling": lambda row: not row["hot_spills"],
    "over-full tiles": lambda row: row["hot_spills"] and row["tile"],
    "not tiles": lambda row: not row["tile"],
}


def evaluate_each(
    entries: Sequence[Entry], options: Options, names: Sequence[str], seeds: int
) -> Iterator[Row]:
    """The policies take turns on each kernel, so that they meet the machine in the same mood."""
    require_llvm_hints(entries, options)
    policies, trials = {name: Policies(name) for name in names}, options.trials or 1
    with open_kernels(entries, options) as (device, tasks, kernels):
        if device.emulated:
            raise InputError(f"{quote(device.key)} is emulated, so its times cannot be results")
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
