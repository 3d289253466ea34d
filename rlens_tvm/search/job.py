"""What a kind of workload brings to the tuner. tasks.py has the table of kinds."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from rlens_tvm.backends.base import TargetRequest
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.catalog import backend_of
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import Options
from rlens_tvm.farm.pool import Pool
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.result import Result
from rlens_tvm.ir.target import Device, Target
from rlens_tvm.ir.timing import Failure, Timing, Trial
from rlens_tvm.ops.workload import Workload
from rlens_tvm.policy.policies import Policies
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.publisher import Publisher, run_key
from rlens_tvm.search.runner import CandidateBuilder, Runner
from rlens_tvm.store.database import Store
from rlens_tvm.support.errors import FarmError

NOTHING_ELSE = "nothing else was tried: the first trial used up --budget or --trials"
Progress = Callable[[int, float], None]  # takes the trials so far, and how far it is from 0 to 1


class Task(NamedTuple):
    """An entry, made ready for one device."""

    entry: Entry
    workload: Workload
    target: Target
    fixed: Schedule | None = None
    request: TargetRequest = TargetRequest()  # as much of the target as the user named

    def can_run(self, device: Device) -> bool:
        return bool(backend_of(self.target).processor(device))


@dataclass(frozen=True)
class TuningContext:
    """The devices under a key, and all that tuning on them needs."""

    options: Options
    store: Store
    builder: Builder
    pool: Pool
    device: Device
    policies: Policies
    compare: Callable[[Result], Result] | None  # adds the ratio to the fastest library


class Job(ABC):
    """Tunes one workload on one kind of device."""

    def __init__(
        self, context: TuningContext, task: Task, bench: CandidateBuilder, unusual: dict[str, Any]
    ) -> None:
        """`unusual` settings tell its run in the store from others of the same workload."""
        self._context, self._task, options = context, task, context.options
        self._publisher = Publisher(bench, context.device, options, task.fixed)
        self._key = run_key(bench, context.device, options, context.policies.name, unusual)
        self._run = context.store.run(self._key)
        self._trials: Sequence[Trial] = []

    def run(self, progress: Progress = lambda *_: None) -> Result:
        """An interrupt or the loss of every device ends it early, with the best so far."""
        try:
            result = self._tune(progress)
        except KeyboardInterrupt:
            result = self._best_so_far("interrupted", None)
        except FarmError as error:
            result = self._best_so_far("device_lost", str(error))
        return replace(result, notes=result.notes + self._context.pool.take_notes())

    @property
    def history(self) -> list[Trial]:
        """The trials that a result can draw."""
        return []

    @abstractmethod
    def _tune(self, progress: Progress) -> Result:
        """Goes on from the store's trials, and adds to them."""

    def _best_so_far(self, status: str, error: str | None) -> Result:
        return self._result(status, error=error)

    def _result(self, status: str, timing: Timing | None = None, **fields: Any) -> Result:
        return self._publisher.result(status, timing, trials=len(self._trials), **fields)

    def _kept(self, result: Result) -> Result:
        """Stores it, unless it has failed, has lost its figures to noise, or is there already."""
        store, device = self._context.store, self._context.device
        can_time = not device.emulated and self._task.can_run(device)
        is_whole = result.status == "ok" and (result.measured or not can_time)
        if is_whole and result != store.last_result(self._run):
            store.add_result(self._run, result)
        return result

    def _failure_notes(self, what: str) -> list[str]:
        reasons = Counter(t.outcome.reason for t in self._trials if isinstance(t.outcome, Failure))
        return [f"{count} of the {what} failed: {why}" for why, count in reasons.most_common(3)]


class WorkloadKind(ABC):
    """All that the commands ask of a workload before and beside its job."""

    needs_tvm: ClassVar[bool] = True

    @abstractmethod
    def require_sense(self, workload: Workload, fixed: Schedule | None, options: Options) -> None:
        """Refuses options that it cannot honour."""

    def inspect(
        self, workload: Workload, target: Target, options: Options, builder: Builder
    ) -> Workload:
        """With what only the user's files can tell."""
        return builder.inspect(workload, target)

    @abstractmethod
    def open_job(self, context: TuningContext, task: Task) -> AbstractContextManager[Job]: ...

    @abstractmethod
    def open_kernels(
        self, task: Task, options: Options, pool: Pool, builder: Builder
    ) -> AbstractContextManager[list[FixedKernel[Runner]]]:
        """The functions that a hint policy is trained and scored on."""
