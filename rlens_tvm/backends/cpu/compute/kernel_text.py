"""Writes a planned operator in C: its fused loops, and the two entries that call its steps."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rlens_tvm.backends import arena
from rlens_tvm.backends.built import PACK, RUN
from rlens_tvm.backends.cpu.compute.plan import Plan, is_by_rows
from rlens_tvm.backends.cpu.compute.steps import Call, Step
from rlens_tvm.backends.cpu.loops.c_text import Printer, definition
from rlens_tvm.backends.cpu.loops.nest import Nest
from rlens_tvm.backends.cpu.loops.writer import Share, nest_text, step_of
from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.stages import Stage
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.compute import Compute

_BLOCK_BYTES = 64 << 10  # of the rows that go through all of a phase's stages together
_PARAMETERS = "(void *const *t, char *packed, char *scratch, long index, long threads)"


class _Memory(NamedTuple):
    name: str
    nbytes: int


class _Invocation(NamedTuple):
    symbol: str
    tensors: Sequence[_Memory | None]
    packed: _Memory | None = None

    @property
    def memories(self) -> list[_Memory]:
        return list(filter(None, (*self.tensors, self.packed)))


class _Phase(NamedTuple):
    invocations: list[_Invocation]
    blocks: int = 0  # of rows, that each go through all the invocations in turn


class KernelText:
    """What is fixed lies in `packed`, and other temporaries in thread 0's scratch."""

    def __init__(
        self,
        compute: Compute,
        plan: Plan,
        layouts: Mapping[Call, Layout],
        nest_of: Callable[[Stage], Nest],
    ) -> None:
        self._compute, self._plan, self._layouts, self._nest_of = compute, plan, layouts, nest_of
        self.functions: dict[Stage, str] = {}
        self._definitions: dict[str, str] = {}
        inputs = [compute.tensors[number] for number in compute.fixed]
        made = (tensor for step in plan.once for tensor in step.writes)
        self._fixed = set(map(self._memory, (*inputs, *made)))
        self._packing = list[_Phase]()
        for phase in (phase for step in plan.once for phase in self._phases([step])):
            self._packing.append(phase)  # one by one, since a call may add its own before it
        self._running = [phase for steps in plan.phases for phase in self._phases(steps)]

    @property
    def loops(self) -> str:
        text = "".join(self._definitions.values())
        return text and f'#include "model/operators.h"\n{text}'

    def entries(self) -> tuple[str, Layout]:
        phases = [*self._packing, *self._running]
        uses = [[m for own in phase.invocations for m in own.memories] for phase in phases]
        given = {self._memory(tensor): f"t[{n}]" for n, tensor in enumerate(self._compute.tensors)}
        kept = [m for used in uses[len(self._packing) :] for m in used if m in self._fixed]
        in_packed, packed_bytes = arena.place([kept])
        passing = [[m for m in used if m not in given and m not in in_packed] for used in uses]
        in_scratch, shared_bytes = arena.place(passing)
        addresses = {memory: f"shared + {at}l" for memory, at in in_scratch.items()}
        addresses |= {memory: f"packed + {at}l" for memory, at in in_packed.items()}
        copies = (
            f"__builtin_memcpy({addresses[m]}, {given[m]}, {m.nbytes}l);"
            for m in given
            if m in kept
        )
        pack = " ".join([*(_text(phase, addresses | given) for phase in self._packing), *copies])
        cases = "".join(
            f"  case {n}: {_text(phase, given | addresses)} break;\n"
            for n, phase in enumerate(self._running)
        )
        own = max((layout.scratch_bytes for layout in self._layouts.values()), default=0)
        layout = Layout(
            PACK, RUN, packed_bytes, shared_bytes + arena.aligned(own), len(self._running)
        )
        symbols = dict.fromkeys(own.symbol for phase in phases for own in phase.invocations)
        start = f"""long thread = index % threads;
  char *own = scratch + {shared_bytes}l, *shared = scratch - thread * {layout.scratch_bytes}l;"""
        text = f"""typedef void step(void *const *, void *, void *, long, long);
step {", ".join(symbols)};
void {PACK}{_PARAMETERS} {{
  if (index) return;
  threads = 1;
  {start}
  {pack}
}}
void {RUN}{_PARAMETERS} {{
  {start}
  switch (index / threads) {{
{cases}  }}
}}
"""
        return text, layout

    def _memory(self, tensor: Tensor) -> _Memory:
        return _Memory(self._plan.home(tensor), tensor.nbytes)

    def _phases(self, steps: Sequence[Step]) -> Iterator[_Phase]:
        stages = [step for step in steps if isinstance(step, Stage)]
        if isinstance(call := steps[0], Call):
            yield from self._call(call)
        elif not is_by_rows(steps, self._plan.homes):
            yield _Phase([self._loops(stage, None) for stage in stages])
        else:
            grain = math.lcm(*(step_of(self._nest_of(stage), stage.axes[0]) for stage in stages))
            invocations = [self._loops(stage, Share(stage.axes[0], grain)) for stage in stages]
            nbytes = sum(m.nbytes for m in {m for own in invocations for m in own.memories})
            blocks = min(nbytes // _BLOCK_BYTES, ex.extent(stages[0].axes[0]) // grain)
            yield _Phase(invocations, blocks)

    def _call(self, call: Call) -> Iterator[_Phase]:
        """A family's kernel may pack its second input first: once, if that is fixed."""
        layout, packed = self._layouts[call], None
        tensors: list[_Memory | None] = [*map(self._memory, (*call.reads, *call.writes))]
        if layout.packed_bytes:
            packed = _Memory(f"\0{layout.pack}{tensors[1]}", layout.packed_bytes)
            packing = _Phase([_Invocation(layout.pack, [None, tensors[1]], packed)])
            if tensors[1] in self._fixed:
                self._fixed.add(packed)
                self._packing.append(packing)
            else:
                yield packing
            tensors[1] = None
        yield _Phase([_Invocation(layout.run, tensors, packed)])

    def _loops(self, stage: Stage, share: Share | None) -> _Invocation:
        tensors = *stage.reads, *stage.writes
        types = {self._memory(tensor): tensor.dtype for tensor in tensors}
        arrays = {tensor.name: f"t{list(types).index(self._memory(tensor))}" for tensor in tensors}
        body = nest_text(self._nest_of(stage), Printer(arrays, contracts=True), share)
        name = self.functions.setdefault(stage, f"loops{len(self.functions)}")
        self._definitions[name] = definition(name, list(types.values()), body)
        return _Invocation(name, list(types))


def _text(phase: _Phase, addresses: Mapping[_Memory, str]) -> str:
    def at(memory: _Memory | None) -> str:
        return addresses[memory] if memory else "0"

    calls = " ".join(
        f"{symbol}((void *[]){{{', '.join(map(at, tensors))}}}, {at(packed)}, own, part, parts);"
        for symbol, tensors, packed in phase.invocations
    )
    return (
        f"for (long each = {phase.blocks} / threads + 1, parts = each * threads, "
        f"part = thread * each; part < (thread + 1) * each; part++) {{ {calls} }}"
    )
