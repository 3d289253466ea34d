"""How the store knows a run, and what it holds of one."""

from dataclasses import dataclass
from typing import NamedTuple

from rlens_tvm.ir.result import Result
from rlens_tvm.ir.timing import Trial

ITERATION, SCORE, SUITE = "iteration", "score", "suite"  # the kinds of a store's notes
TRAINING = "training"  # the policy of the runs that hold its timings


@dataclass(frozen=True)
class RunKey:
    """What a stored time depends on. search/records.py carries trials over an upgrade."""

    workload: str
    target: str
    cpu: str
    device_key: str
    threads: int
    llvm: str
    templates: str
    policy: str
    seed: int
    options: str


class StoredRun(NamedTuple):
    id: int
    key: RunKey
    trials: list[Trial]
    result: Result | None
