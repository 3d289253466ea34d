"""Makes LLVM IR of a CPU template. It runs in TVM's helper process."""

from typing import Any

from rlens_tvm.backends.built import PACK, RUN, Generated
from rlens_tvm.backends.codegen import to_llvm, to_optimized_llvm
from rlens_tvm.backends.cpu.code import Code
from rlens_tvm.backends.cpu.dots import define_instructions
from rlens_tvm.backends.cpu.targets import converted_in_software
from rlens_tvm.backends.template import CpuTemplate
from rlens_tvm.ir.target import Target

# TVM defines these in every module. LLVM calls them where the CPU cannot convert float16.
_SOFT_CONVERSIONS = ("__extendhfsf2", "__truncsfhf2")


def generate(template: CpuTemplate[Any], packer_on: Target | None, varying: bool) -> Generated:
    workload, code, packed = template.workload, Code(template.target), template.packed
    with code.entry(PACK, workload.tensors, packed.dtype) as arguments:
        if packed.elements:
            template.pack(code, arguments)
    with code.entry(RUN, workload.tensors, packed.dtype, varying) as arguments:
        if not packer_on:
            template.run(code, arguments)
    target = packer_on or template.target
    exports = [PACK, RUN, *(_SOFT_CONVERSIONS if converted_in_software(workload, target) else ())]
    ir = (to_optimized_llvm if template.is_foreign else to_llvm)(code.functions, target)
    ir = define_instructions(ir, code.lanes)
    return Generated(ir, code.hot_function, code.scratch_bytes, exports)
