"""One candidate's way: build it, check its output on the device, time it against a baseline."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.built import Built
from rlens_tvm.farm.harness import Harness
from rlens_tvm.farm.request import Effort
from rlens_tvm.ir.cpu import core_of
from rlens_tvm.ir.decisions import STOCK, Hints, Schedule
from rlens_tvm.ir.dtypes import INT32
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.timing import Failure, Fault, Timing, Trial
from rlens_tvm.ops.reference import Expected
from rlens_tvm.ops.workload import Stress, Workload
from rlens_tvm.support.errors import WorkerError, WorkerTimeout


class Candidate(NamedTuple):
    schedule: Schedule
    hints: Hints = STOCK

    @classmethod
    def of(cls, trial: Trial) -> "Candidate":
        return cls(trial.schedule, trial.hints or STOCK)

    @property
    def stock(self) -> "Candidate":
        return Candidate(self.schedule)


class Choice(NamedTuple):
    """What to build for a workload when nothing more will be measured."""

    target: Target
    candidate: Candidate
    tuned: bool


class CandidateBuilder:
    """Builds candidates for one workload and target. Reports model `core`, or else the target."""

    def __init__(
        self, builder: Builder, workload: Workload, target: Target, core: str = ""
    ) -> None:
        self.workload, self.target, self.tools = workload, target, builder
        self.fields: dict[str, Any] = {"core": core}  # of every request to rlens-llc
        self._lower = lru_cache(32)(lambda schedule: builder.lower(workload, target, schedule))
        self.build = lru_cache(24)(self._build)

    @property
    def compiler(self) -> str:
        return self.tools.version(self.target)

    def _build(self, candidate: Candidate) -> Built | Failure:
        try:
            hinted = any(advice.regalloc for advice in candidate.hints.functions)
            # Live ranges are worth their cost only while hints for them are still to be chosen.
            return self._emit(candidate, ask=[] if hinted else ["regalloc"], **self.fields)
        except WorkerTimeout as error:
            return Failure(Fault.TIMEOUT, f"{error} (--timeout)")
        except WorkerError as error:
            return Failure(Fault.BUILD, " ".join(str(error).split()))

    def _emit(self, candidate: Candidate, **fields: Any) -> Built:
        lowered = self._lower(candidate.schedule)
        return self.tools.emit(lowered, candidate.hints, apart=True, **fields)


class Runner(CandidateBuilder):
    """Runs candidates for one workload on one pool. No kernel is timed before it is checked."""

    def __init__(
        self, builder: Builder, harness: Harness, workload: Workload, target: Target, seed: int
    ) -> None:
        device = harness.pool.device
        core = core_of(device.cpu) if device.arch == target.arch else ""
        super().__init__(builder, workload, target, core)
        self.pool, self.harness, self._seed = harness.pool, harness, seed
        self._digests: dict[str, str | Failure] = {}
        self._timings = itertools.count(seed)

    def build_ahead(self, candidate: Candidate) -> object:
        """In a thread of its own, so that `build` will have it at hand."""
        with self.pool.turns.working():
            built = self.build(candidate)
            return built if isinstance(built, Failure) else built.binary

    def checked(self, candidate: Candidate) -> Built | Failure:
        return self._prepare_check(candidate)()

    def stress(self, candidate: Candidate) -> Failure | None:
        """Checks it on outliers, NaNs and the like, which would take too long for every trial."""
        w, built = self.workload, self.checked(candidate)
        if isinstance(built, Failure):
            return built
        for stress in list(Stress)[1:]:
            for expected in self.tools.expect(w, self._seed, stress) if w.stressed(stress) else ():
                if isinstance(found := self.harness.check(built.binary, expected), Failure):
                    return found
        return None

    def time(self, candidate: Candidate, baseline: Candidate, effort: Effort) -> Timing | Failure:
        """Fresh samples on every call."""
        return self.prepare(candidate, baseline, effort)()

    def prepare(
        self, candidate: Candidate, baseline: Candidate, effort: Effort
    ) -> Callable[[], Timing | Failure]:
        """Does the host's share of `time` now. What it returns may be called from any thread."""
        checks, seed = list(map(self._prepare_check, (candidate, baseline))), next(self._timings)

        def measure() -> Timing | Failure:
            binaries = []
            for check in checks:
                if isinstance(built := check(), Failure):
                    return built
                binaries.append(built.binary)
            name = f"{candidate.schedule}{' with hints' * bool(candidate.hints)}"
            return self.harness.time(binaries[0], binaries[1], effort, seed, name)

        return measure

    @cached_property
    def _expected(self) -> Sequence[Expected | None]:
        return self.tools.expect(self.workload, self._seed) or (None,)

    def _prepare_check(self, candidate: Candidate) -> Callable[[], Built | Failure]:
        own, stock = self.build(candidate), self.build(candidate.stock)
        if isinstance(own, Failure) or isinstance(stock, Failure):
            return lambda: own if isinstance(own, Failure) else stock
        binaries, expected = {b.code_hash: b.binary for b in (own, stock)}, self._expected

        def check() -> Built | Failure:
            for code, binary in binaries.items():
                if code not in self._digests:
                    found = [self.harness.check(binary, e, own.lowered.slack) for e in expected]
                    self._digests[code] = max(found, key=lambda each: isinstance(each, Failure))
                if isinstance(digest := self._digests[code], Failure):
                    return digest
            if self._digests[own.code_hash] != self._digests[stock.code_hash]:
                return Failure(Fault.WRONG, "its output differs from that of stock allocation")
            if self.workload.is_quantized and self.workload.tensors[-1].dtype == INT32:
                first = next(d for d in list(self._digests.values()) if isinstance(d, str))
                if self._digests[own.code_hash] != first:
                    return Failure(Fault.WRONG, "its exact sums differ from another schedule's")
            return own

        return check
