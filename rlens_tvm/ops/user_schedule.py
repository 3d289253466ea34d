"""A user's own TVM schedule as a workload."""

from dataclasses import dataclass

from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.workload import Workload


@dataclass(frozen=True)
class UserSchedule(Workload):
    """A Python file that makes a TVM schedule. What it computes is known only once it has run."""

    kind, language = "user", "schedule"

    path: str
    fingerprint: str = ""
    buffers: tuple[Tensor, ...] = ()
    operations: int = 0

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
        return self.path
