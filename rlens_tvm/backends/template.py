"""What every schedule template provides."""

from __future__ import annotations

import math
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.dtypes import FLOAT32, DType
from rlens_tvm.ir.spec import MAX_NUMBER
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.workload import Workload

if TYPE_CHECKING:
    from rlens_tvm.backends.cpu.code import Arguments, Code

W = TypeVar("W", bound=Workload)


def knob(default: int, low: int = 1, high: int = MAX_NUMBER) -> int:
    """A template's field. The default serves a hand-written schedule that leaves it out."""
    return field(default=default, metadata={"range": (low, high)})


class Packed(NamedTuple):
    elements: int = 0
    dtype: DType = FLOAT32

    @property
    def nbytes(self) -> int:
        return self.dtype.size(self.elements)


class HotLoop(NamedTuple):
    """The vector values in one step of a schedule's innermost loop."""

    accumulators: int
    held: int  # operands that are loaded once and used many times
    streamed: int  # operands that are used as soon as they are loaded
    unroll: int  # steps in one turn of the loop; LLVM may interleave them
    chain: int  # multiply-adds into one accumulator in a turn
    spare: int = 0  # values that wait in a register on their way to an instruction
    in_order: bool = False  # the count holds in the order that it is written, which is then kept

    @property
    def registers(self) -> int:
        return self.accumulators + self.held + 1 + self.spare


@dataclass(frozen=True)
class Template(ABC, Generic[W]):
    """One schedule of one workload. Every knob value within its range gives correct code."""

    family: ClassVar[str]
    rounds_more: ClassVar[bool] = False  # than a direct sum does
    can_vary: ClassVar[bool] = False  # it can read its sizes as it runs; see `Arguments.sizes`

    workload: W
    target: Target

    @classmethod
    @abstractmethod
    def applies(cls, workload: Workload) -> bool: ...

    @classmethod
    @abstractmethod
    def space(cls, workload: W, target: Target, threads: int) -> Iterator[Self]:
        """The schedules worth ranking."""

    @abstractmethod
    def estimate(self, threads: int) -> float:
        """Cycles a call, modelled as if nothing spilled. It only ranks; it is never reported."""

    def log_speed(self, pressure: float) -> float:
        """Modelled, for a hot loop that is known to want that many registers. It only ranks."""
        return -math.log(self.estimate(1))

    @property
    @abstractmethod
    def hot_loop(self) -> HotLoop: ...

    @property
    def packed(self) -> Packed:
        """The packed weights. If there are any, `run` must not read the original ones."""
        return Packed()

    @property
    def may_be_default(self) -> bool:
        """If not, it is used only where it was timed and won."""
        return True

    @property
    def slack(self) -> float:
        """How many times a plain float32 sum's rounding error this algorithm may have."""
        return 1.0

    @property
    @abstractmethod
    def register_limit(self) -> int: ...

    @classmethod
    def knob_ranges(cls) -> Mapping[str, tuple[int, int]]:
        return _knob_ranges(cls)

    @classmethod
    def variants(cls, workload: Workload | None = None) -> dict[str, dict[str, Any]]:
        """The names of its schedules, each with the fields that it stands for beside the knobs."""
        return {cls.family: {}} if workload is None or cls.applies(workload) else {}

    @property
    def name(self) -> str:
        return self.family

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.name, tuple((k, getattr(self, k)) for k in self.knob_ranges()))

    @classmethod
    def choices(cls, target: Target, name: str = "") -> Mapping[str, Any]:
        """The table for the target's ISA and a variant's `name`, from schedules/<family>.toml."""
        table = _read_space(cls.family)
        return {**table["any"], **table.get(target.isa, {}), **table.get(name, {})}


@dataclass(frozen=True)
class CpuTemplate(Template[W]):
    is_foreign: ClassVar[bool] = False  # written by others, for LLVM's optimiser to finish

    @property
    def register_limit(self) -> int:
        return self.target.registers

    @property
    def adds_in_place(self) -> bool:
        """Whether the output may be the residual itself: each value is read and written once."""
        return False

    def pack(self, code: Code, arguments: Arguments) -> None:
        raise NotImplementedError(f"{self.family} packs no weights")

    @abstractmethod
    def run(self, code: Code, arguments: Arguments) -> None: ...


@cache
def _knob_ranges(template: type) -> Mapping[str, tuple[int, int]]:
    return {f.name: f.metadata["range"] for f in fields(template) if f.metadata}


@cache
def _read_space(family: str) -> Mapping[str, Any]:
    path = resources.files("rlens_tvm.schedules") / f"{family}.toml"
    return tomllib.loads(path.read_text(encoding="utf-8"))
