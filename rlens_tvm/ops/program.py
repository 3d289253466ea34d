"""A whole program as a workload."""

from dataclasses import dataclass

from rlens_tvm.ops.workload import Workload


@dataclass(frozen=True)
class Program(Workload):
    """The fields are those of a config file's [[program]]."""

    kind, language = "program", "program"
    tensors, flops = (), 0

    name: str
    folder: str
    build: str
    run: str
    files: tuple[str, ...] = ()
    other_run: str = ""
    debian: str = ""
    fingerprint: str = ""

    def __str__(self) -> str:
        return self.name
