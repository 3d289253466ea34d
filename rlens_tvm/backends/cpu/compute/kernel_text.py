"""Writes a planned operator in C: its fused loops, and the two entries that call its steps."""

import math
from collections.abc import Callable, Mapping, Sequence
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
_ENTRY = "(void *const *t, char *packed, char *scratch, long index, long threads)"


class _Memory(NamedTuple):
    name: str
    nbytes: int


class KernelText:
    """Temporaries lie at the start of thread 0's scratch, and what is fixed lies in `packed`."""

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
        self._addresses = {tensor.name: f"t[{n}]" for n, tensor in enumerate(compute.tensors)}
        self._uses: list[list[_Memory]] = []
        self._kept: dict[_Memory, int] = {}
        fixed = [compute.tensors[n] for n in compute.fixed]
        self._fixed = {
            plan.home(t) for t in (*fixed, *(t for step in plan.once for t in step.writes))
        }
        self._is_packing = False
        self._runs = [text for phase in plan.phases for text in self._phase(phase)]
        self._is_packing = True
        self._pack = self._packing(fixed)

    @property
    def loops(self) -> str:
        text = "".join(self._definitions.values())
        return text and f'#include "model/operators.h"\n{text}'

    def entries(self) -> tuple[str, Layout]:
        offsets, shared = arena.place(self._uses)
        own = arena.aligned(
            max((layout.scratch_bytes for layout in self._layouts.values()), default=0)
        )
        layout = Layout(PACK, RUN, self._packed_bytes, shared + own, len(self._runs))
        symbols = (symbol for each in self._layouts.values() for symbol in (each.pack, each.run))
        numbers = {
            memory: n
            for n, memory in enumerate(dict.fromkeys(m for used in self._uses for m in used))
        }
        cases = "".join(f"  case {n}: {text} break;\n" for n, text in enumerate(self._runs))
        start = f"""long thread = index % threads;
  char *own = scratch + {shared}l, *shared = scratch - thread * {layout.scratch_bytes}l;
  {" ".join(f"char *m{n} = shared + {offsets[memory]}l;" for memory, n in numbers.items())}"""
        return (
            f"""typedef void step(void *const *, void *, void *, long, long);
step {", ".join(dict.fromkeys([*symbols, *self._definitions]))};
void {PACK}{_ENTRY} {{
  if (index) return;
  threads = 1;
  {start}
  {self._pack}
}}
void {RUN}{_ENTRY} {{
  {start}
  switch (index / threads) {{
{cases}  }}
}}
""",
            layout,
        )

    @property
    def _packed_bytes(self) -> int:
        return sum(arena.aligned(memory.nbytes) for memory in self._kept)

    def _keep(self, memory: _Memory) -> str:
        return f"packed + {self._kept.setdefault(memory, self._packed_bytes)}l"

    def _temporary(self, memory: _Memory) -> str:
        self._uses[-1].append(memory)
        return f"m{list(dict.fromkeys(m for used in self._uses for m in used)).index(memory)}"

    def _address(self, tensor: Tensor) -> str:
        memory = _Memory(self._plan.home(tensor), tensor.nbytes)
        if memory.name in self._fixed and not self._is_packing:
            return self._keep(memory)
        return self._addresses.get(memory.name) or (
            self._keep if memory in self._kept else self._temporary
        )(memory)

    def _invoke(
        self,
        symbol: str,
        addresses: Sequence[str],
        packed: str = "0",
        share: str = "thread, threads",
    ) -> str:
        return f"{symbol}((void *[]){{{', '.join(addresses)}}}, {packed}, own, {share});"

    def _phase(self, steps: Sequence[Step]) -> list[str]:
        """Two, if a kernel has to pack its weights first."""
        self._uses.append([])
        if isinstance(call := steps[0], Call):
            return self._call(call)
        stages = [step for step in steps if isinstance(step, Stage)]
        if not is_by_rows(steps, self._plan):
            return [" ".join(self._loops(stage, None) for stage in stages)]
        grain = math.lcm(*(step_of(self._nest_of(stage), stage.axes[0]) for stage in stages))
        nbytes = sum(
            {t.name: t.nbytes for stage in stages for t in (*stage.reads, *stage.writes)}.values()
        )
        blocks = min(nbytes // _BLOCK_BYTES, ex.extent(stages[0].axes[0]) // grain)
        calls = " ".join(self._loops(stage, Share(stage.axes[0], grain)) for stage in stages)
        head = f"long each = {blocks} / threads + 1, parts = each * threads;"
        return [
            f"{{ {head} for (long part = thread * each; part < (thread + 1) * each; part++) {{ {calls} }} }}"
        ]

    def _call(self, call: Call) -> list[str]:
        layout, tensors = self._layouts[call], (*call.reads, *call.writes)
        memory = _Memory(f"\0{layout.pack}{tensors[1:2]}", layout.packed_bytes)
        if memory.nbytes and self._packs_once(call) and not self._is_packing:
            addresses = [
                "0" if n == 1 else self._address(tensor) for n, tensor in enumerate(tensors)
            ]
            return [self._invoke(layout.run, addresses, self._keep(memory))]
        addresses, packed = list(map(self._address, tensors)), self._temporary(memory)
        return [
            self._invoke(s, addresses, packed)
            for s in [layout.pack] * bool(memory.nbytes) + [layout.run]
        ]

    def _packs_once(self, call: Call) -> bool:
        return (
            bool(self._layouts[call].packed_bytes) and self._plan.home(call.reads[1]) in self._fixed
        )

    def _packing(self, fixed: Sequence[Tensor]) -> str:
        texts = [text for step in self._plan.once for text in self._phase([step])]
        self._uses.append([])
        for call in (
            step for phase in self._plan.phases for step in phase if isinstance(step, Call)
        ):
            if self._packs_once(call):
                layout = self._layouts[call]
                packed = self._keep(
                    _Memory(f"\0{layout.pack}{call.reads[1:2]}", layout.packed_bytes)
                )
                texts.append(self._invoke(layout.pack, ["0", self._address(call.reads[1])], packed))
        for tensor in fixed:
            if (memory := _Memory(tensor.name, tensor.nbytes)) in self._kept:
                source = self._addresses[tensor.name]
                texts.append(f"__builtin_memcpy({self._keep(memory)}, {source}, {memory.nbytes}l);")
        return " ".join(texts)

    def _loops(self, stage: Stage, share: Share | None) -> str:
        tensors = list({self._plan.home(t): t for t in (*stage.reads, *stage.writes)}.values())
        homes = [self._plan.home(tensor) for tensor in tensors]
        arrays = {
            t.name: f"t{homes.index(self._plan.home(t))}" for t in (*stage.reads, *stage.writes)
        }
        body = nest_text(self._nest_of(stage), Printer(arrays, contracts=True), share)
        name = self.functions.setdefault(stage, f"loops{len(self.functions)}")
        self._definitions[name] = definition(name, [tensor.dtype for tensor in tensors], body)
        how = "part, parts" if share else "thread, threads"
        return self._invoke(name, list(map(self._address, tensors)), share=how)
