"""A study in figures: training runs, and the scores of policies beside the baselines."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from rlens_tvm.ir.result import SCHEMA

Row = dict[str, Any]
CLEAR_GAIN = 1.02
_MOST_HABITS = 6
_GROUPS: dict[str, Callable[[Row], bool]] = {
    "spilling": lambda row: row["hot_spills"],
    "spilling, TVM": lambda row: row["hot_spills"] and row["origin"] == "TVM",
    "spilling, C": lambda row: row["hot_spills"] and row["origin"] == "C",
    "not spilling": lambda row: row["hot_spills"] == 0,
    "over-full tiles": lambda row: row["hot_spills"] and row["tile"],
    "not tiles": lambda row: not row["tile"] and row["origin"] != "program",
    "whole programs": lambda row: row["origin"] == "program",
}


class Habit(NamedTuple):
    """An action, and its share of a policy's first tries that gained and of those that did not."""

    action: str
    of_gains: float
    of_others: float | None
    mean_gain: float  # of the tries that had it and gained


def grouped(rows: Iterable[Row], *fields: str) -> dict[Any, list[Row]]:
    """By the value of one field, or by those of several."""
    found = defaultdict[Hashable, list[Row]](list)
    for row in rows:
        found[tuple(map(row.get, fields)) if fields[1:] else row.get(fields[0])].append(row)
    return dict(found)


def summarise(rows: Sequence[Row], *, distinct: bool = False) -> Iterator[Row]:
    """Geometric means, with a 95% interval for the kernels' spread. Seeds are averaged first.

    If `distinct`, a group that has just an earlier one's kernels is left out.
    """
    seen = set()
    for ((policy, trials), run), (group, belongs) in product(
        grouped(rows, "policy", "trials").items(), _GROUPS.items()
    ):
        own = list(filter(belongs, run))
        kernels = grouped((row for row in own if row["speedup"]), "workload", "schedule", "mcpu")
        if not kernels or (distinct and (policy, trials, frozenset(kernels)) in seen):
            continue
        seen.add((policy, trials, frozenset(kernels)))
        logs = np.array([np.log([r["speedup"] for r in each]).mean() for each in kernels.values()])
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


def labelled(scores: Sequence[Row]) -> list[Row]:
    """With a short name for each policy. Two that would share one also show their hashes."""
    path = r"(?:.*/)?([^/]+)/seed-(\d+)/policy\.safetensors"
    rows = [row | {"policy": re.sub(path, r"\1, seed \2", row["policy"])} for row in scores]
    shared = Counter(name for name, _ in grouped(rows, "policy", "identity"))
    return [
        row | {"policy": f"{row['policy']} ({row['identity'][-6:]})"}
        if shared[row["policy"]] > 1
        else row
        for row in rows
    ]


def habits(scores: Sequence[Row]) -> dict[str, tuple[int, int, list[Habit]]]:
    """For each policy, with its seeds pooled: its first tries that gained, all of them, and why."""
    tries = (row for row in scores if row["speedup"] and row.get("actions") is not None)
    pooled = (row | {"policy": re.sub(r", seed \d+", "", row["policy"])} for row in tries)
    found = {}
    for policy, rows in grouped(pooled, "policy").items():
        gains = [r for r in rows if r["speedup"] >= CLEAR_GAIN and r["interval"][0] > 1]
        others, own = [row for row in rows if row not in gains], []
        taken = Counter(action for row in gains for action in row["actions"])
        for action, count in taken.most_common(_MOST_HABITS):
            rest = sum(action in row["actions"] for row in others) / len(others) if others else None
            gain = stats.gmean([row["speedup"] for row in gains if action in row["actions"]])
            own.append(Habit(action, count / len(gains), rest, float(gain)))
        if own:
            found[policy] = len(gains), len(rows), own
    return found
