"""Fused loops as a family: those of the stage that leads a user's operator."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from rlens_tvm.backends.cpu.compute.plan import plan_of
from rlens_tvm.backends.cpu.loops import nest
from rlens_tvm.backends.cpu.loops.nest import Nest
from rlens_tvm.backends.template import HotLoop, Template, knob
from rlens_tvm.ir.stages import Stage
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.compute import Compute
from rlens_tvm.ops.workload import Workload


@dataclass(frozen=True)
class Loops(Template[Compute]):
    family = "loops"

    axis: int = knob(0, low=0, high=8)  # of the vectors, among those that suit; the likeliest is 0
    mr: int = knob(1, high=16)
    mc: int = knob(1, high=8)
    nv: int = knob(1, high=256)
    unroll: int = knob(1, high=8)
    pack: int = knob(0, low=0, high=1)

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return isinstance(workload, Compute)

    @classmethod
    def space(cls, workload: Compute, target: Target, threads: int) -> Iterator[Self]:
        lead = cls(workload, target).lead
        for axis, nests in enumerate(nest.choices(lead, target.lanes)[:3]):
            for own in nests:
                if own.hot_loop.accumulators <= target.registers:
                    for unroll in (1, 2, 4) if lead.steps else (1,):
                        yield cls(
                            workload, target, axis, own.mr, own.mc, own.nv, unroll, int(own.pack)
                        )

    @property
    def lead(self) -> Stage:
        stage = plan_of(self.workload).lead
        assert isinstance(stage, Stage)
        return stage

    def nest_for(self, stage: Stage) -> Nest:
        axes = nest.choices(stage, lanes := self.target.lanes)
        vector = axes[min(self.axis, len(axes) - 1)][0].vector
        return nest.fitted(stage, lanes, vector, self.mr, self.nv, self.mc, self.pack, self.unroll)

    @cached_property
    def _nest(self) -> Nest:
        return self.nest_for(self.lead)

    @property
    def hot_loop(self) -> HotLoop:
        return self._nest.hot_loop

    @property
    def register_limit(self) -> int:
        return self.target.registers

    def estimate(self, threads: int) -> float:
        return self._nest.charged / threads
