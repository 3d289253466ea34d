"""A user's own TVM schedule as a workload."""

from dataclasses import dataclass, field

from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.workload import Workload


@dataclass(frozen=True)
class UserSchedule(Workload):
    """A TVM schedule: an object, a Python file that makes one, or a task of MetaSchedule's.

    What a file computes is known only once TVM has read it. It may then prove to be a `Compute`.
    """

    kind, language = "user", "schedule"

    path: str
    fingerprint: str = ""
    tensors: tuple[Tensor, ...] = ()
    flops: int = 0
    task: int | None = None
    source: str = field(default="", repr=False)  # its function, in TVM's JSON
    is_file: bool = True  # if not, `path` only names it

    @property
    def reduction(self) -> int:
        return max(1, self.flops // (2 * self.tensors[-1].size))

    def __str__(self) -> str:
        return self.path if self.task is None else f"{self.path}#{self.task}"
