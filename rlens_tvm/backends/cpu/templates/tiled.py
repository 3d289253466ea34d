"""What the families with a register tile share: each takes any inner loop that it can feed."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from rlens_tvm.backends.blocks import ceil_div
from rlens_tvm.backends.cpu.templates.microkernel import Microkernel, Packs
from rlens_tvm.backends.cpu.templates.paired import Paired
from rlens_tvm.backends.cpu.templates.words import Words
from rlens_tvm.backends.template import CpuTemplate, HotLoop, W
from rlens_tvm.ir.dtypes import FLOAT16
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.workload import Workload

MICROKERNELS: tuple[type[Microkernel], ...] = (
    Microkernel,
    Words,
    Paired,
)
_FAR_BYTES = 16 << 20  # no more than this stays in a shared cache from one call to the next
_CYCLES_A_BYTE = 0.17  # for one core to read main memory


@dataclass(frozen=True)
class Tiled(CpuTemplate[W]):
    packs: ClassVar[Packs] = Packs.NOTHING  # the operands that it lets its loop lay out

    loop: type[Microkernel] = field(default=Microkernel, kw_only=True)
    if TYPE_CHECKING:  # each family has these among its knobs
        mr: int = 0
        nv: int = 0

    @classmethod
    @abstractmethod
    def computes(cls, workload: Workload, loop: type[Microkernel]) -> bool: ...

    @abstractmethod
    def schedules(self, choices: Mapping[str, Any], threads: int) -> Iterator[Self]:
        """Those worth ranking, for this one's workload, target and loop."""

    @classmethod
    def variants(cls, workload: Workload | None = None) -> dict[str, dict[str, Any]]:
        return {
            loop.prefix + cls.family: {"loop": loop}
            for loop in MICROKERNELS
            if loop.packs <= cls.packs
            and (workload is None or (loop.takes(workload) and cls.computes(workload, loop)))
        }

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return bool(cls.variants(workload))

    @classmethod
    def space(cls, workload: W, target: Target, threads: int) -> Iterator[Self]:
        for fields in cls.variants(workload).values():
            if (probe := cls(workload, target, **fields)).loop.suits(workload, target):
                yield from probe.schedules(cls.choices(target, probe.name), threads)

    @property
    def name(self) -> str:
        return self.loop.prefix + self.family

    @property
    def nr(self) -> int:
        return self.nv * self.target.lanes

    @property
    def keeps_type(self) -> bool:
        """Fixed weights that were given a narrow type of their own stay in it."""
        return self.workload.const and getattr(self.workload, "b", None) == FLOAT16

    @cached_property
    def microkernel(self) -> Microkernel:
        return self._loop_for(self.mr, self.nv, self.keeps_type)

    def _loop_for(self, mr: int, nv: int, keeps_type: bool = False) -> Microkernel:
        return self.loop.make(self.workload, self.target, mr, nv, keeps_type)

    @property
    def hot_loop(self) -> HotLoop:
        return self.microkernel.hot_loop(getattr(self, "unroll", 1))

    def shapes(self, choices: Mapping[str, Any], rows: int, width: int) -> list[tuple[int, int]]:
        """Tiles (mr, nv) for an output of that size, up to a few registers over the limit."""

        def needed(mr: int, nv: int) -> int:
            return self._loop_for(mr, nv).hot_loop(1).registers

        registers, most = self.target.registers, ceil_div(width, self.target.lanes)
        found = {
            (min(mr, rows), min(nv, most))
            for nv in choices["nv"]
            for mr in range(1, choices["most_rows"] + 1)
            if registers // 2 <= needed(mr, nv) <= registers + choices["over_limit"]
            or (mr == choices["most_rows"] and nv == 1)
        }
        return sorted(found)


def is_far(w: Workload, nbytes: float) -> bool:
    """Whether weights of that size come from main memory."""
    return w.cold or nbytes >= _FAR_BYTES


def with_weights(w: Workload, cycles: float, nbytes: float, fetches: bool) -> float:
    """So many cycles, when weights that may come from main memory are read beside them."""
    wait = (nbytes if w.cold else max(0, nbytes - _FAR_BYTES)) * _CYCLES_A_BYTE
    return max(cycles, wait) + min(cycles, wait) * (0.25 if fetches else 0.6)
