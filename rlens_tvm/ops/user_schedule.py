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
    buffers: tuple[Tensor, ...] = ()
    operations: int = 0
    task: int | None = None
    label: str = ""  # in place of its path

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.buffers

    @property
    def reduction(self) -> int:
        return max(1, self.operations // (2 * self.buffers[-1].size))

    @property
    def flops(self) -> int:
        return self.operations

    def __str__(self) -> str:
        return self.label or (self.path if self.task is None else f"{self.path}#{self.task}")
