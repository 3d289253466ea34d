"""A whole program as a workload."""

from dataclasses import dataclass

from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.workload import Workload


@dataclass(frozen=True)
class Program(Workload):
    """The fields are those of a config file's [[program]]."""

    kind, language = "program", "program"

    name: str
    folder: str
    build: str
    run: str
    files: tuple[str, ...] = ()
    other_run: str = ""
    debian: str = ""
    fingerprint: str = ""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return ()

    @property
    def flops(self) -> int:
        return 0

    def __str__(self) -> str:
        return self.name
