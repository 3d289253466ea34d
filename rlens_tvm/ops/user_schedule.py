"""A user's own TVM schedule as a workload."""

from dataclasses import dataclass

from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.workload import Workload


@dataclass(frozen=True)
class UserSchedule(Workload):
    """A Python file that makes a TVM schedule, or a task in a MetaSchedule work directory.

    What it computes is known only once TVM has read it.
    """

    kind, language = "user", "schedule"

    path: str
    fingerprint: str = ""
    tensors: tuple[Tensor, ...] = ()
    flops: int = 0
    task: int | None = None

    @property
    def reduction(self) -> int:
        return max(1, self.flops // (2 * self.tensors[-1].size))

    def __str__(self) -> str:
        return self.path if self.task is None else f"{self.path}#{self.task}"
