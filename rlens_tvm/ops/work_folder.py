"""A MetaSchedule work directory, read without TVM. Each of its tasks is a workload."""

import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rlens_tvm.support.errors import InputError, quote

WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"
MAX_BYTES = 1 << 30
_FAILED = 1e9  # MetaSchedule records a run that failed as taking ten times this many seconds


class BestRecord(NamedTuple):
    """In TVM's own JSON."""

    workload: Any
    record: Any


def best_records(folder: Path) -> dict[int, BestRecord]:
    """The fastest record for a CPU of each task that has one, by the task's number."""
    workloads, best = [row for _, row in _rows(folder / WORKLOADS)], dict[int, tuple[float, Any]]()
    for line, row in _rows(folder / RECORDS):
        try:
            task, (_, runs, target, _) = row
            if not 0 <= task < len(workloads):
                raise ValueError
            seconds = statistics.fmean(runs) if runs else math.inf
            is_for_cpu = target is None or target["kind"] == "llvm"
        except (TypeError, ValueError, KeyError):
            raise InputError(
                f"{quote(folder / RECORDS)}, line {line}, is not a record of a task in {WORKLOADS}"
            ) from None
        if is_for_cpu and seconds < best.get(task, (_FAILED,))[0]:
            best[task] = seconds, row[1]
    if not best:
        raise InputError(f"{quote(folder)} holds no schedule that MetaSchedule has timed on a CPU")
    return {task: BestRecord(workloads[task], best[task][1]) for task in sorted(best)}


def _rows(path: Path) -> Iterator[tuple[int, Any]]:
    number = 0
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{quote(path)} is over the limit of 1 GiB")
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, start=1):
                if line.strip():
                    yield number, json.loads(line)
    except FileNotFoundError:
        raise InputError(
            f"{quote(path.parent)} is a folder with no {path.name}, "
            "so it is not a MetaSchedule work directory"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {quote(path)}: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise InputError(f"{quote(path)} is damaged or cut short at line {number}") from None
