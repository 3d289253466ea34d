"""NVIDIA GPUs: TVM makes CUDA source, and NVRTC compiles it under the hints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rlens_tvm.backends.base import Backend, Processor, TargetRequest
from rlens_tvm.backends.built import Built, Generated, Lowered
from rlens_tvm.backends.cuda import candidate, targets
from rlens_tvm.backends.cuda.nvrtc import nvrtc_version
from rlens_tvm.backends.cuda.templates import FAMILIES
from rlens_tvm.backends.tools import Tools
from rlens_tvm.ir.decisions import Hints
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.gpu import FAST_MATH
from rlens_tvm.ir.target import Device, Target
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import InputError, quote

if TYPE_CHECKING:
    from rlens_tvm.backends.pressure import Prediction


class CudaBackend(Backend):
    kind, chip, chip_field, on_gpu = "cuda", "GPU", "arch", True
    target_options = "arch", "mtriple", "fast_math", "host"
    families, suites = FAMILIES, ("cuda.txt",)

    def read_request(self, arch: str | None, options: Mapping[str, object]) -> TargetRequest:
        chip = targets.parse_gpu_arch(str(options["arch"])) if "arch" in options else None
        fast = str(options.get("fast_math", False)).lower() not in ("false", "0")
        return TargetRequest(arch, chip, (FAST_MATH,) * fast, self.kind)

    def with_flags(self, request: TargetRequest, flags: Mapping[str, Any]) -> TargetRequest:
        arch = request.mcpu if flags["arch"] is None else targets.parse_gpu_arch(flags["arch"])
        if request.mcpu not in (None, arch):
            raise InputError(f"--arch is {arch}, but the target says {request.mcpu}")
        return replace(
            request, mcpu=arch, mattr=(FAST_MATH,) if flags["fast_math"] else request.mattr
        )

    def require_sense(self, workload: Workload, threads: int) -> None:
        nvrtc_version()
        if threads > 1:
            raise InputError("--threads is for CPUs; a CUDA schedule has its own")
        for name in ("zero_a", "zero_b", "clip_b"):
            if getattr(workload, name, False):
                raise InputError(f"--target cuda takes int8 without {name}")
        if getattr(workload, "b", None):
            raise InputError("--target cuda takes weights of the workload's dtype, so without b")
        if not any(family.applies(workload) for family in self.families):
            raise InputError(
                f"--target cuda takes matmul, conv2d and softmax, not {quote(workload)}"
            )

    def processor(self, device: Device) -> Processor | None:
        gpu = device.gpu  # its arrays are made on the host first
        return Processor(gpu.name, min(gpu.memory_bytes, device.memory_bytes)) if gpu else None

    def target_for(self, request: TargetRequest, device: Device, tools: Tools) -> Target:
        return targets.target_for(request, device)

    def offline_target(self, request: TargetRequest, tools: Tools) -> Target:
        return targets.absent_gpu(request)

    def version(self, tools: Tools) -> str:
        return nvrtc_version()

    def generate(self, template: Any, packer_on: Target | None, varying: bool) -> Generated:
        from rlens_tvm.backends.cuda.lowering import generate

        return generate(template)

    def emit(self, lowered: Lowered, hints: Hints, tools: Tools, **fields: Any) -> Built:
        return candidate.emit(tools, lowered, hints)

    def predict(self, templates: Sequence[Any], modelled: Array) -> Prediction:
        from rlens_tvm.backends.cuda.pressure import predict

        return predict(templates)

    def caveats(self, workload: Workload, target: Target) -> list[str]:
        note = "the GPU's driver compiles the PTX itself; the register counts are our ptxas's"
        return [note] * target.compiles_on_device
