"""What the helper in lowerer.py does for each request of builder.py."""

import hashlib
from importlib import resources
from typing import Any

import numpy as np

from rlens_tvm.backends.catalog import instantiate, parse_schedule
from rlens_tvm.backends.codegen import SOFT_FLOAT16, to_cuda, to_llvm, to_optimized_llvm, tvm_target
from rlens_tvm.backends.cpu import user_schedule
from rlens_tvm.backends.cpu.code import Code
from rlens_tvm.backends.cpu.templates.own import Foreign
from rlens_tvm.backends.cuda.grid import Grid
from rlens_tvm.backends.cuda.template import GpuTemplate
from rlens_tvm.backends.template import CpuTemplate
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.reference import make_inputs
from rlens_tvm.ops.workload import ITEM_BYTES, UserSchedule, Workload, parse_workload
from rlens_tvm.support.process import Message


def handle(request: Message) -> Message:
    target = Target.from_fields(request["target"])
    with tvm_target(target):
        if not request["is_file"]:
            return _lower(parse_workload(request["workload"]), target, request)
        function = user_schedule.read_function(request["workload"])
        workload = UserSchedule(
            request["workload"], buffers=tuple(user_schedule.tensors_of(function))
        )
        if request["op"] == "lower":
            return _lower(workload, target, request)
    if request["op"] == "inspect":
        fingerprint = hashlib.sha256(function.script().encode()).hexdigest()[:16]
        flops = user_schedule.count_flops(function)
        return {"fingerprint": fingerprint, "tensors": workload.tensors, "flops": flops}
    inputs = make_inputs(workload, request["seed"])
    output = user_schedule.stock_output(function, inputs, workload.tensors[-1]).ravel()
    return {"values": output[request["positions"]].astype(np.float64).tolist()}


def _lower(workload: Workload, target: Target, request: Message) -> Message:
    template = instantiate(workload, target, parse_schedule(request["schedule"]))
    packed = template.packed
    sizes = {"packed_bytes": packed.elements * ITEM_BYTES[packed.dtype], "slack": template.slack}
    if isinstance(template, GpuTemplate):
        return _lower_for_gpu(template, request) | sizes
    assert isinstance(template, CpuTemplate)
    return _lower_for_cpu(template, request) | sizes


def _lower_for_gpu(template: GpuTemplate[Any], request: Message) -> Message:
    if template.obstacle:
        raise ValueError(template.obstacle)
    tensors, kernels = template.workload.tensors, {}
    # Edge tiles and padding compute offsets past a tensor's end, which must not overflow either.
    index_type = "int32" if max(tensor.size for tensor in tensors) < 1 << 29 else "int64"
    if template.packed.elements:
        template.pack(grid := Grid(template.pack_launch, [tensors[1].dtype] * 2, index_type))
        kernels[request["pack"]] = grid.finish(request["pack"])
    template.run(grid := Grid(template.launch, [tensor.dtype for tensor in tensors], index_type))
    kernels[request["run"]] = grid.finish(request["run"])
    prelude = (resources.files("rlens_tvm.backends.cuda") / "prelude.cuh").read_text("utf-8")
    return {
        "ir": f"{prelude}\n{to_cuda(kernels, template.target)}",
        "launches": [template.pack_launch, template.launch],
        "scratch_bytes": 0,
    }


def _lower_for_cpu(template: CpuTemplate[Any], request: Message) -> Message:
    workload, target = template.workload, template.target
    code, packed = Code(target), template.packed
    with code.entry(request["pack"], workload.tensors, packed.dtype) as arguments:
        if packed.elements:
            template.pack(code, arguments)
    with code.entry(request["run"], workload.tensors, packed.dtype) as arguments:
        if not request["packer_on"]:
            template.run(code, arguments)
    target = Target.from_fields(request["packer_on"]) if request["packer_on"] else target
    soft = workload.has_float16 and not target.converts_float16
    generate = to_optimized_llvm if isinstance(template, Foreign) else to_llvm
    return {
        "ir": generate(code.functions, target),
        "exports": [request["pack"], request["run"], *(SOFT_FLOAT16 if soft else ())],
        "hot_function": code.hot_function,
        "scratch_bytes": code.scratch_bytes,
    }
