"""Turns an operator's stages into the phases of one kernel."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from rlens_tvm.backends.cpu.compute import inlining, products, softmaxes, windows
from rlens_tvm.backends.cpu.compute.steps import Call, Step, same_memory
from rlens_tvm.backends.cpu.loops import forms
from rlens_tvm.backends.cpu.loops.nest import cost
from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.stages import Stage, Unscheduled
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.compute import Compute
from rlens_tvm.ops.softmax import Softmax
from rlens_tvm.ops.user_schedule import UserSchedule
from rlens_tvm.ops.weighted_sum import WeightedSum


@dataclass(frozen=True)
class Plan:
    """Threads wait for each other between phases. Each is one call, or stages for fused loops."""

    once: list[Step]  # they need only the fixed inputs, so they run when those are packed
    phases: list[list[Step]]
    homes: dict[str, str]  # for a tensor that shares another's memory, that one

    @cached_property
    def lead(self) -> Step:
        """The step that is expected to take longest. Its schedule is the one that is searched."""

        def work(step: Step) -> float:
            if isinstance(step, Stage):
                return step.points * (2 + cost(*step.steps or step.values))
            return step.workload.flops * (5 if isinstance(step.workload, Softmax) else 0.5)

        return max((step for phase in self.phases for step in phase), key=work)

    def home(self, tensor: Tensor) -> str:
        return _home(tensor, self.homes)


def _home(tensor: Tensor, homes: Mapping[str, str]) -> str:
    name = tensor.name
    while name in homes:
        name = homes[name]
    return name


@lru_cache(256)
def plan_of(compute: Compute) -> Plan:
    outputs = compute.tensors[-compute.outputs :]
    steps = [_first_step(stage) for stage in compute.stages]
    steps = inlining.needed(softmaxes.find_softmaxes(steps), outputs)
    steps = inlining.fuse_epilogues(inlining.inline_producers(steps, outputs), outputs)
    fixed = {compute.tensors[number] for number in compute.fixed}
    once, each_call, homes, made = list[Step](), list[Step](), dict[str, str](), set[Step]()
    for step in (part for own in steps for part in _with_families(own, fixed, compute.cold)):
        if step in made:  # two stages need the same temporary
            continue
        made.add(step)
        is_fixed = fixed and fixed.issuperset(step.reads) and set(outputs).isdisjoint(step.writes)
        fixed.update(step.writes if is_fixed else ())
        if not (isinstance(step, Stage) and _shares_memory(step, compute, homes, fixed)):
            (once if is_fixed else each_call).append(step)
    once = [
        part
        for step in once
        for part in (forms.simplest(step) if isinstance(step, Stage) else [step])
    ]
    return Plan(once, _phases(each_call, homes), homes)


def _first_step(stage: Stage | Unscheduled) -> Step:
    if isinstance(stage, Stage):
        return stage.changed(ex.clamped, places=False)
    tensors = *stage.reads, *stage.writes
    return Call(
        UserSchedule(stage.name, tensors=tensors, source=stage.function, is_file=False),
        stage.reads,
        stage.writes,
    )


def _with_families(step: Step, fixed: set[Tensor], cold: bool) -> Iterator[Step]:
    for phase in windows.without_inserted_zeros(step) if isinstance(step, Stage) else [step]:
        for own in (isinstance(phase, Stage) and products.as_family(phase, fixed)) or [phase]:
            if isinstance(own, Stage):
                yield from inlining.with_tables(own)
            elif isinstance(own.workload, WeightedSum) and own.workload.const:
                yield own._replace(workload=replace(own.workload, cold=cold))
            else:
                yield own


def _shares_memory(
    stage: Stage, compute: Compute, homes: dict[str, str], fixed: set[Tensor]
) -> bool:
    """Whether a copy can be left out. An output takes the place of the memory that it copies."""
    if not (source := same_memory(stage)):
        return False
    to, origin = stage.writes[0], _home(source, homes)
    if to not in compute.tensors:
        homes[to.name] = origin
    elif source not in fixed and all(origin != tensor.name for tensor in compute.tensors):
        homes[origin] = to.name
    else:
        return False
    return True


def _phases(steps: Sequence[Step], homes: dict[str, str]) -> list[list[Step]]:
    """The pieces of a stage share a phase, and so do stages that need only their own rows."""
    phases, is_open = list[list[Step]](), False
    for step in steps:
        pieces: list[Step] = [*forms.simplest(step)] if isinstance(step, Stage) else [step]
        is_whole = isinstance(step, Stage) and not pieces[1:]
        if is_open and is_whole and is_by_rows([*phases[-1], *pieces], homes):
            phases[-1] += pieces
        else:
            phases.append(pieces)
        is_open = is_whole
    return phases


def is_by_rows(steps: Sequence[Step], homes: Mapping[str, str]) -> bool:
    """Whether they have one first axis, along which none reads what another writes elsewhere."""
    stages = [step for step in steps if isinstance(step, Stage)]
    counts = {ex.extent(stage.axes[0]) for stage in stages}
    if len(stages) < max(2, len(steps)) or len(counts) > 1:
        return False
    written, count = (
        {_home(tensor, homes) for stage in stages for tensor in stage.writes},
        counts.pop(),
    )
    for stage in stages:
        for load in ex.found("load", *stage.places, *stage.sources):
            length, rest = divmod(load.data.size, count)
            low, high = ex.bounds(ex.linear([(load.args[0], 1), (stage.axes[0], -length)]))
            if _home(load.data, homes) in written and (rest or low < 0 or high >= length):
                return False
    return True
