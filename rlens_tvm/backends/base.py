"""The interface through which the search builds for CPUs and GPUs alike.

What only one of them has, such as a pack or a model's driver, uses cpu/ or cuda/ directly.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from rlens_tvm.backends.built import Built, Generated, Lowered
from rlens_tvm.backends.template import Template
from rlens_tvm.backends.tools import Tools
from rlens_tvm.ir.decisions import Hints
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.target import Device, Target
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import InputError


@dataclass(frozen=True)
class TargetRequest:
    """What the user asked for. Whatever is left out comes from the device."""

    arch: str | None = None
    mcpu: str | None = None
    mattr: tuple[str, ...] = ()
    kind: str = "llvm"


class UnfitDevice(InputError):
    """The device cannot run the target's code."""


class Processor(NamedTuple):
    name: str
    memory_bytes: int


class Prediction(NamedTuple):
    excess: Array  # peak live vectors in the hot loop, less the registers
    spilling: Array  # the log-odds that the hot loop spills
    speed: Array  # log speed; only differences within one workload mean anything
    features: Array


class Backend(ABC):
    kind: ClassVar[str]  # TVM's name for its targets
    chip: ClassVar[str]  # what people call its processors
    chip_field: ClassVar[str]  # the field of TVM's target that names one
    target_options: ClassVar[tuple[str, ...]]  # all the fields that change its code
    families: ClassVar[Sequence[type[Template[Any]]]]
    suites: ClassVar[tuple[str, ...]]  # that `bench` runs by default
    on_gpu: ClassVar[bool]  # how the harness calls its kernels

    # Targets

    @abstractmethod
    def read_request(self, arch: str | None, options: Mapping[str, object]) -> TargetRequest: ...

    @abstractmethod
    def with_flags(self, request: TargetRequest, flags: Mapping[str, Any]) -> TargetRequest:
        """Applies --arch, --fast-math and --require-gpu, or refuses them."""

    @abstractmethod
    def require_sense(self, workload: Workload, threads: int) -> None:
        """Refuses what it could do on no device."""

    @abstractmethod
    def processor(self, device: Device) -> Processor | None:
        """What would run the code there. With none, kernels are built but never run."""

    @abstractmethod
    def target_for(self, request: TargetRequest, device: Device, tools: Tools) -> Target:
        """Raises UnfitDevice for code that the device could not run."""

    @abstractmethod
    def offline_target(self, request: TargetRequest, tools: Tools) -> Target:
        """With no device to ask."""

    # Code

    @abstractmethod
    def version(self, tools: Tools) -> str:
        """Its compiler's."""

    @abstractmethod
    def generate(self, template: Any, packer_on: Target | None, varying: bool) -> Generated:
        """Runs in TVM's helper process. With `packer_on`, only `pack`, for that machine."""

    @abstractmethod
    def emit(self, lowered: Lowered, hints: Hints, tools: Tools, **fields: Any) -> Built:
        """Raises WorkerError for code that cannot be built."""

    @abstractmethod
    def predict(self, templates: Sequence[Any], modelled: Array) -> Prediction:
        """Asks its pressure model. `modelled` is their log speed by their own estimates."""

    # What a result says of its code

    def hot_loops(self, lowered: Lowered, hints: Hints, tools: Tools) -> dict[str, Any]:
        return {}

    def needs(self, built: Built, hints: Hints, tools: Tools) -> tuple[str, ...]:
        """Those of the target's features that the code uses."""
        return built.lowered.target.features

    @abstractmethod
    def caveats(self, workload: Workload, target: Target) -> list[str]: ...
