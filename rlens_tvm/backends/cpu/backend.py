"""CPUs: TVM makes LLVM IR, and rlens-llc makes code of it under the hints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlens_tvm.backends.base import Backend, Prediction, Processor, TargetRequest
from rlens_tvm.backends.built import PACK, RUN, Built, Generated, Lowered
from rlens_tvm.backends.codegen import to_llvm, to_optimized_llvm
from rlens_tvm.backends.cpu import listing, targets
from rlens_tvm.backends.cpu.code import Code
from rlens_tvm.backends.cpu.dots import definitions
from rlens_tvm.backends.cpu.features import Unit, used_features
from rlens_tvm.backends.cpu.optimizer import optimize, optimize_each
from rlens_tvm.backends.cpu.templates import FAMILIES
from rlens_tvm.backends.linker import link, merge
from rlens_tvm.backends.template import CpuTemplate
from rlens_tvm.backends.tools import Tools
from rlens_tvm.ir.binary import Binary
from rlens_tvm.ir.decisions import Hints
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.report import Pressure, Report
from rlens_tvm.ir.target import Device, Target
from rlens_tvm.ir.timing import Registers
from rlens_tvm.ops.compute import Compute
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import InputError, quote

# TVM defines these in every module. LLVM calls them where the CPU cannot convert float16.
_SOFT_CONVERSIONS = ("__extendhfsf2", "__truncsfhf2")


@dataclass(frozen=True)
class BuiltForCpu(Built):
    functions: dict[str, Report]

    @cached_property
    def code(self) -> bytes:
        return merge(self.pieces) if len(self.pieces) > 1 else self.pieces[0]

    @cached_property
    def binary(self) -> Binary:
        return Binary(link(self.pieces), self.lowered.layout)

    @property
    def hot(self) -> Report:
        return self.functions[self.lowered.hot_function]

    @property
    def counts(self) -> dict[str, float]:
        return self.hot.weighted._asdict()

    @property
    def registers(self) -> Registers:
        return Registers(
            spills=int(sum(report.code.spills for report in self.functions.values())),
            reloads=int(sum(report.code.reloads for report in self.functions.values())),
            hot_spills=self.hot.hot_spills,
            hot_copies=int(self.hot.hot_loop.copies),
            hot_pressure=self.hot.pressure.get("vector", Pressure(0, 0, 0)).hot_peak,
        )


class CpuBackend(Backend):
    kind, chip, chip_field, on_gpu = "llvm", "CPU", "mcpu", False
    target_options = "mcpu", "mtriple", "mattr"
    families, suites = FAMILIES, ("matmul.txt", "conv2d.txt")

    def read_request(self, arch: str | None, options: Mapping[str, object]) -> TargetRequest:
        listed, mcpu = options.get("mattr", []), str(options.get("mcpu", "native"))
        mattr = map(str, listed) if isinstance(listed, list) else str(listed).split(",")
        return TargetRequest(arch, None if mcpu == "native" else mcpu, tuple(mattr))

    def with_flags(self, request: TargetRequest, flags: Mapping[str, Any]) -> TargetRequest:
        for name in filter(flags.get, flags):
            raise InputError(f"--{name.replace('_', '-')} needs --target cuda")
        return request

    def require_sense(self, workload: Workload, threads: int) -> None:
        pass

    def processor(self, device: Device) -> Processor:
        return Processor(device.cpu, device.memory_bytes)

    def target_for(self, request: TargetRequest, device: Device, tools: Tools) -> Target:
        return targets.target_for(request, device, tools.llc)

    def offline_target(self, request: TargetRequest, tools: Tools) -> Target:
        return targets.offline_target(request, tools.llc)

    def version(self, tools: Tools) -> str:
        return tools.llc.llvm_version

    def generate(
        self, template: CpuTemplate[Any], packer_on: Target | None, varying: bool
    ) -> Generated:
        workload, code, packed = template.workload, Code(template.target), template.packed
        with code.entry(PACK, workload.tensors, packed.dtype) as arguments:
            if packed.elements:
                template.pack(code, arguments)
        with code.entry(RUN, workload.tensors, packed.dtype, varying) as arguments:
            if not packer_on:
                template.run(code, arguments)
        target = packer_on or template.target
        functions, soft = code.finish(), targets.converted_in_software(workload, target)
        exports = PACK, RUN, *_SOFT_CONVERSIONS * soft
        linked = definitions(code.instructions, code.lanes)
        fields = {"in_order": template.hot_loop.in_order, "linked": linked}
        if separable := not (template.is_foreign or soft):
            ir = optimize_each(functions, target, exports, **fields)
        else:
            bitcode = (to_optimized_llvm if template.is_foreign else to_llvm)(functions, target)
            ir = optimize(bitcode, target, exports, **fields)
        return Generated(ir, code.hot_function, code.scratch_bytes, separable=separable)

    def emit(
        self, lowered: Lowered, hints: Hints, tools: Tools, apart: bool = False, **fields: Any
    ) -> Built:
        """`apart` is for one of many like kernels: it takes the functions that others have left."""
        fields = {"ranges_of": lowered.hot_function, **fields}  # others' are never hinted from here
        if apart and lowered.separable:
            return BuiltForCpu(lowered, *tools.functions.emit(lowered, hints, **fields))
        emitted = tools.llc.emit(lowered.ir, lowered.target, hints, **fields)
        return BuiltForCpu(lowered, [emitted.code], emitted.functions)

    def predict(self, templates: Sequence[Any], modelled: Array) -> Prediction:
        from rlens_tvm.backends.cpu.pressure import shipped_model

        return shipped_model().predict(templates, modelled)

    def hot_loops(self, lowered: Lowered, hints: Hints, tools: Tools) -> dict[str, Any]:
        return listing.hot_loops(tools.llc, lowered, hints)

    def needs(self, built: Built, hints: Hints, tools: Tools) -> tuple[str, ...]:
        whole = self.emit(built.lowered, hints, tools) if len(built.pieces) > 1 else built
        unit = Unit(built.lowered.ir, hints, whole.code)
        return used_features(tools.llc, built.lowered.target, [unit])

    def caveats(self, workload: Workload, target: Target) -> list[str]:
        slow = f"{target.mcpu} has no F16C, so float16 is converted in software, value by value"
        left = workload.unscheduled if isinstance(workload, Compute) else []
        notes = [f"the stage {quote(s.name)} has TVM's own lowering: {s.reason}" for s in left]
        return [slow] * targets.converted_in_software(workload, target) + notes
