"""Results and trials as pandas DataFrames."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields
from typing import Any

import pandas as pd

from rlens_tvm.ir.records import RunKey, StoredRun
from rlens_tvm.ir.result import Result, chip, gains
from rlens_tvm.ir.timing import Registers, Tie, Timing, Trial, over_default

_RUN = ["run", *("search_policy" if f.name == "policy" else f.name for f in fields(RunKey))]
_TRIAL = [
    *("trial", "schedule", "hints", "policy", "status", "reason", "speedup", "over_default"),
    *("seconds", "cycles", "clock", "device", "samples", *Registers._fields),
    *("code_hash", "wall_seconds"),
]
_NUMBERS = dict.fromkeys(
    ("speedup", "over_default", "seconds", "cycles", *Registers._fields), float
)


def results_frame(results: Iterable[Result]) -> pd.DataFrame:
    return pd.DataFrame(map(_result_row, results))


def trials_frame(trials: Sequence[Trial]) -> pd.DataFrame:
    return pd.DataFrame(_trial_rows(trials), columns=_TRIAL).astype(_NUMBERS)


def runs_frame(runs: Iterable[StoredRun]) -> pd.DataFrame:
    rows = (
        {"run": run.id, **asdict(run.key), "search_policy": run.key.policy, **row}
        for run in runs
        for row in _trial_rows(run.trials)
    )
    return pd.DataFrame(rows, columns=_RUN + _TRIAL).astype(_NUMBERS)


def _result_row(result: Result) -> dict[str, Any]:
    names = "workload", "status", "threads", "trials", "measured", "seconds", "cycles", "gflops"
    row = {name: getattr(result, name) for name in (*names, "clock", "schedule")}
    row |= {"device_key": result.device["key"], "chip": chip(result)}
    for name, (ratio, interval) in gains(result).items():
        row[f"{name}_gain"] = ratio
        row[f"{name}_low"], row[f"{name}_high"] = interval or (None, None)
    return {**row, "library": result.library and result.library["name"], **result.registers}


def _trial_rows(trials: Sequence[Trial]) -> Iterator[dict[str, Any]]:
    for number, (trial, speed) in enumerate(zip(trials, over_default(trials), strict=True), 1):
        row = {name: getattr(trial, name) for name in ("policy", "code_hash", "wall_seconds")}
        row |= {"trial": number, "schedule": str(trial.schedule), "status": trial.status}
        row |= {"hints": None if trial.hints is None else trial.hints.to_json()}
        row |= {"speedup": trial.speedup, "over_default": speed}
        if isinstance(outcome := trial.outcome, Timing):
            row |= {"seconds": outcome.seconds, "cycles": outcome.cycles, "device": outcome.device}
            row |= {"clock": outcome.clock.value, "samples": [r._asdict() for r in outcome.rounds]}
        elif not isinstance(outcome, Tie):
            row["reason"] = outcome.reason
        yield row | (trial.registers._asdict() if trial.registers else {})
