"""The one schedule of a user's file or function, so that the search treats it like any other."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from rlens_tvm.backends.cpu.code import Arguments, Code
from rlens_tvm.backends.lazy_tvm import tvm
from rlens_tvm.backends.template import CpuTemplate, HotLoop, W
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.function import Function
from rlens_tvm.ops.user_schedule import UserSchedule
from rlens_tvm.ops.workload import Workload


@dataclass(frozen=True)
class Foreign(CpuTemplate[W]):
    """A schedule that we did not write. Its loops are unknown, and LLVM's optimiser finishes it."""

    is_foreign = True

    def estimate(self, threads: int) -> float:
        return max(1, self.workload.flops) / self.target.lanes

    @property
    def hot_loop(self) -> HotLoop:
        return HotLoop(0, 0, 0, 1, 1)


@dataclass(frozen=True)
class Own(Foreign[UserSchedule | Function]):
    family = "own"

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return workload.language not in ("template", "stages")

    @classmethod
    def space(
        cls, workload: UserSchedule | Function, target: Target, threads: int
    ) -> Iterator[Self]:
        yield cls(workload, target)

    def run(self, code: Code, arguments: Arguments) -> None:
        from rlens_tvm.backends.cpu import user_schedule

        own = self.workload
        assert isinstance(own, UserSchedule)
        user_schedule.write_run(code, arguments, tvm.ir.load_json(own.source))
