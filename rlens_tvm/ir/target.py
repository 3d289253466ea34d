"""Devices, and the CPUs and GPUs that code is built for."""

import platform
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from rlens_tvm.ir.gpu import FAST_MATH, Gpu, GpuState, takes_cubin

ARCHITECTURES = ("x86_64", "aarch64")
MAX_THREADS = 256  # as in native/runtime.h
_VECTORS = {"avx512": (16, 32), "avx2": (8, 16), "neon": (4, 32), "generic": (4, 16)}


def host_first_architectures() -> list[str]:
    return sorted(ARCHITECTURES, key=lambda arch: arch != platform.machine())


@dataclass(frozen=True)
class Device:
    """What the probe found behind a key."""

    key: str
    arch: str
    cpu: str
    llvm_names: tuple[str, ...]
    features: frozenset[str]
    core_ids: tuple[int, ...]
    memory_bytes: int
    l1_bytes: int
    l2_bytes: int
    emulated: bool
    is_this_machine: bool
    address: str
    machine: str  # the same for servers on one host, until it reboots
    glibc: str
    runtime: str
    cycle_counter: bool
    governors: tuple[str, ...]
    gpu: Gpu | None
    gpu_state: GpuState | None = None
    gpu_trouble: str = ""  # why a driver that is there gives no GPU, and what to do
    millicores: int | None = None  # of CPU time; a cgroup may allow less than its cores have

    @property
    def cores(self) -> int:
        """How many threads it can keep busy."""
        return len(self.core_ids) if self.millicores is None else max(1, self.millicores // 1000)

    @property
    def kind(self) -> tuple[object, ...]:
        """Devices of one kind run the same code, and their times may be pooled."""
        caches = self.l1_bytes, self.l2_bytes
        return self.arch, self.cpu, self.features, caches, self.emulated

    def shares_cores(self, other: "Device") -> bool:
        return self.machine == other.machine and not set(self.core_ids).isdisjoint(other.core_ids)


@dataclass(frozen=True)
class Target:
    """With a `gpu`, `mcpu` is the GPU architecture to compile for, and `arch` is its host's."""

    arch: str
    mcpu: str
    mattr: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # what a CPU must have to run the code
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    gpu: Gpu | None = None

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Reads back `dataclasses.asdict` after its trip through JSON."""
        lists = {name: tuple(fields[name]) for name in ("mattr", "features")}
        return cls(**{**fields, **lists, "gpu": fields["gpu"] and Gpu(**fields["gpu"])})

    def to_json(self) -> dict[str, object]:
        """TVM's form."""
        if self.gpu:
            host = {"kind": "llvm", "mtriple": self.triple}
            fast = {"fast_math": True} if FAST_MATH in self.mattr else {}
            return {"kind": "cuda", "arch": self.mcpu, "host": host, **fast}
        mattr = {"mattr": list(self.mattr)} if self.mattr else {}
        return {"kind": "llvm", "mtriple": self.triple, "mcpu": self.mcpu, **mattr}

    @property
    def kind(self) -> str:
        """TVM's name for its back end."""
        return "cuda" if self.gpu else "llvm"

    @property
    def triple(self) -> str:
        return f"{self.arch}-linux-gnu"

    @cached_property
    def isa(self) -> str:
        if self.gpu:
            return self.mcpu
        if self.arch == "aarch64":
            return "neon"
        if "avx512f" in self.features:
            return "avx512"
        return "avx2" if {"avx2", "fma"} <= set(self.features) else "generic"

    @property
    def lanes(self) -> int:
        """The float32 values in one vector register."""
        return _VECTORS[self.isa][0]

    @property
    def registers(self) -> int:
        return _VECTORS[self.isa][1]

    @property
    def compiles_on_device(self) -> bool:
        """Whether the GPU's driver cannot take our cubin, and so makes its own from the PTX."""
        if not self.gpu or not self.gpu.cuda:
            return False
        return float(self.gpu.cuda) < 12 or not takes_cubin(self.gpu.arch, self.mcpu)
