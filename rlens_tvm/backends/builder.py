"""Builds a schedule in two steps: from its source to IR, and from that and hints to code."""

from typing import Any

from rlens_tvm.backends.built import Built, Lowered
from rlens_tvm.backends.catalog import backend_of
from rlens_tvm.backends.sources import SOURCES
from rlens_tvm.backends.tools import Tools
from rlens_tvm.ir.decisions import STOCK, Hints, Schedule
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.reference import Expected
from rlens_tvm.ops.workload import Workload


class Builder(Tools):
    """Raises WorkerError for a candidate that cannot be built; the next one is unaffected."""

    def __init__(self, timeout: float = 60.0, jobs: int = 1) -> None:
        super().__init__(timeout, jobs)
        self._sources = {language: source(self) for language, source in SOURCES.items()}

    def version(self, target: Target) -> str:
        return backend_of(target).version(self)

    def inspect(self, workload: Workload, target: Target) -> Workload:
        return self._sources[workload.language].inspect(workload, target)

    def expect(self, workload: Workload, target: Target, seed: int) -> Expected | None:
        return self._sources[workload.language].expect(workload, target, seed)

    def lower(
        self,
        workload: Workload,
        target: Target,
        schedule: Schedule,
        packer_on: Target | None = None,
        varying: bool = False,
    ) -> Lowered:
        """With `packer_on`, it is only `pack`, and for that machine to run.

        A `varying` kernel is for a model's driver, which tells it its sizes in each call.
        """
        source = self._sources[workload.language]
        return source.lower(workload, target, schedule, packer_on, varying)

    def emit(self, lowered: Lowered, hints: Hints = STOCK, **fields: Any) -> Built:
        return backend_of(lowered.target).emit(lowered, hints, self, **fields)
