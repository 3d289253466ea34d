"""Builds a CUDA candidate: hints go into its source, and ptxas's report comes back."""

import re
from dataclasses import dataclass
from functools import cached_property

from rlens_tvm.backends.built import Built, Lowered
from rlens_tvm.backends.cuda.launcher import host_object
from rlens_tvm.backends.cuda.nvrtc import Cubin, compile_cuda
from rlens_tvm.backends.linker import link
from rlens_tvm.backends.tools import Tools
from rlens_tvm.ir.binary import Binary
from rlens_tvm.ir.decisions import Hints
from rlens_tvm.ir.gpu import MAX_REGISTERS, MIN_BLOCKS, REGISTER_CAP, Gpu
from rlens_tvm.ir.spec import whole_number
from rlens_tvm.ir.timing import Registers
from rlens_tvm.support.errors import WorkerError

HINTED = "run"  # the one function that takes hints
_FEWEST_REGISTERS = 16


@dataclass(frozen=True)
class BuiltForGpu(Built):
    gpu: Gpu
    text: str
    compiled: Cubin

    @cached_property
    def code(self) -> bytes:
        return host_object(self.compiled, self.lowered)

    @cached_property
    def binary(self) -> Binary:
        readable = (".cu", self.text.encode()), (".cubin", self.compiled.cubin)
        return Binary(link([self.code]), self.lowered.layout, readable)

    @property
    def counts(self) -> dict[str, float]:
        return self.compiled.usage[self.lowered.layout.run]._asdict()

    @property
    def registers(self) -> Registers:
        """ptxas does not say where it spills, so every spill counts as hot."""
        source, launch = self.lowered, self.lowered.launches[1]
        used = self.compiled.usage[source.layout.run]
        return Registers(
            spills=used.spills,
            reloads=used.reloads,
            hot_spills=used.spills + used.reloads,
            hot_copies=0,
            hot_pressure=used.registers + used.stack_words,
            per_thread=used.registers,
            shared_bytes=used.shared_bytes or launch.shared_bytes,
            occupancy=self.gpu.occupancy(launch, used.registers),
        )


def emit(tools: Tools, source: Lowered, hints: Hints) -> BuiltForGpu:
    """Raises WorkerError for a kernel that the GPU would not launch."""
    text, gpu = _hinted(source, hints), source.target.gpu
    assert gpu is not None
    compiled = compile_cuda(tools, text, source.target)
    used = compiled.usage[source.layout.run]
    if refusal := gpu.refusal(source.launches[1], used.registers):
        raise WorkerError(refusal)
    # A driver that compiles for itself may make different code of hints that were a tie here.
    code = compiled.ptx.encode() if source.target.compiles_on_device else compiled.machine_code
    return BuiltForGpu(source, [code], gpu, text, compiled)


def _hinted(source: Lowered, hints: Hints) -> str:
    """-maxrregcount has no say over a kernel with launch bounds, so the bounds are replaced."""
    if not hints:
        return source.ir
    threads, (advice, *others) = source.launches[1].threads, hints.functions or (None,)
    plain = advice and not (others or advice.regalloc or advice.unroll)
    switches = advice.switches if advice and plain and advice.function == HINTED else ()
    try:
        match switches if hints.allocator == "greedy" else ():
            case [(name, value)] if name == REGISTER_CAP:
                cap = whole_number(name, str(value), _FEWEST_REGISTERS, MAX_REGISTERS)
                attribute = f"__maxnreg__({cap})"
            case [(name, value)] if name == MIN_BLOCKS:
                attribute = f"__launch_bounds__({threads}, {whole_number(name, str(value), 1, 32)})"
            case _:
                raise ValueError(
                    f"CUDA takes one switch for {HINTED}: {REGISTER_CAP} or {MIN_BLOCKS}"
                )
    except ValueError as error:
        raise WorkerError(str(error)) from None
    declaration = rf"void (__launch_bounds__\(\d+\) )?{source.layout.run}\("
    return re.sub(declaration, f"void {attribute} {source.layout.run}(", source.ir)
