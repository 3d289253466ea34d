"""Lowers a user's operator: each step on its own, and then all of them into one module."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from rlens_tvm.backends import catalog
from rlens_tvm.backends.built import PACK, RUN, UNNAMED, Lowered, short_hash
from rlens_tvm.backends.cpu.clang import read_own_c
from rlens_tvm.backends.cpu.compute.kernel_text import KernelText
from rlens_tvm.backends.cpu.compute.plan import plan_of
from rlens_tvm.backends.cpu.compute.steps import Call
from rlens_tvm.backends.cpu.loops import nest
from rlens_tvm.backends.cpu.templates.loops import Loops
from rlens_tvm.backends.defaults import default_schedule, modelled_speed, most_like
from rlens_tvm.backends.tools import Tools
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.stages import Stage, size
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.compute import Compute
from rlens_tvm.ops.workload import Workload

Lower = Callable[[Workload, Target, Schedule, Target | None], Lowered]


@lru_cache(64)
def _space(workload: Workload, target: Target, threads: int, winograd: bool) -> list[Schedule]:
    """The default comes first."""
    templates = catalog.templates(workload, target, threads, winograd=winograd)
    default = templates[default_schedule(templates, modelled_speed(templates, threads))]
    return [template.schedule for template in (default, *templates)]


class ComputeBuilder:
    """A schedule is the leading step's. Steps like it follow, and the rest keep their defaults."""

    def __init__(self, tools: Tools, lower: Lower) -> None:
        self._tools, self._lower = tools, lru_cache(64)(lower)
        self._compile = lru_cache(16)(self._compile_afresh)

    def lower(
        self, compute: Compute, target: Target, schedule: Schedule, packer_on: Target | None
    ) -> Lowered:
        plan, machine = plan_of(compute), packer_on or target
        steps = [plan.lead, *plan.once, *(step for phase in plan.phases for step in phase)]
        parts = {
            call: self._lower(
                call.workload, target, self._schedule(compute, call, target, schedule), packer_on
            )
            for call in steps
            if isinstance(call, Call)
        }
        leading = catalog.instantiate(compute, target, schedule)

        def nest_of(stage: Stage) -> nest.Nest:
            if isinstance(leading, Loops) and _is_like(stage, leading.lead):
                return leading.nest_for(stage)
            return nest.default(stage, target.lanes, target.registers)

        text = KernelText(
            compute, plan, {call: part.layout for call, part in parts.items()}, nest_of
        )
        entries, layout = text.entries()
        modules = [ir.encode() for ir in dict.fromkeys(part.ir for part in parts.values())]
        modules += [self._compile(own, machine) for own in (text.loops, entries) if own]
        ir = self._tools.llc.link(modules, machine, (PACK, RUN))
        name, lead = f"rlens_{short_hash(ir)}", plan.lead
        return Lowered(
            *(
                ir.replace(UNNAMED, name),
                machine,
                replace(layout, pack=f"{name}_pack", run=f"{name}_run"),
            ),
            hot_function=parts[lead].hot_function
            if isinstance(lead, Call)
            else text.functions[lead],
            slack=max((part.slack for part in parts.values()), default=1.0),
            tensors=len(compute.tensors),
        )

    def _schedule(
        self, compute: Compute, call: Call, target: Target, leading: Schedule
    ) -> Schedule:
        if call.workload == (lead := catalog.searched(compute)):
            return leading
        (default, *others), (first, *_) = (
            _space(own, target, compute.threads, compute.winograd) for own in (call.workload, lead)
        )
        is_kin = catalog.FAMILIES[default.family] is catalog.FAMILIES[leading.family]
        return (is_kin and leading != first and most_like(leading, others)) or default

    def _compile_afresh(self, text: str, target: Target) -> bytes:
        flags = ["-mprefer-vector-width=512"] * (target.isa == "avx512")
        return read_own_c(text, target, self._tools.timeout, *flags)


def _is_like(stage: Stage, lead: Stage) -> bool:
    return (
        bool(stage.steps) == bool(lead.steps)
        and 2 * stage.points > lead.points
        and (size(stage.reduced) == size(lead.reduced))
    )
