"""NVIDIA GPUs: TVM makes CUDA source, and NVRTC compiles it under the hints."""

import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

from rlens_tvm.backends.base import Backend, Prediction, Processor, TargetRequest, UnfitDevice
from rlens_tvm.backends.blocks import ceil_div
from rlens_tvm.backends.built import PACK, RUN, Built, Generated, Lowered
from rlens_tvm.backends.codegen import to_cuda
from rlens_tvm.backends.cuda import candidate
from rlens_tvm.backends.cuda.grid import Grid
from rlens_tvm.backends.cuda.launcher import JOIN
from rlens_tvm.backends.cuda.nvrtc import nvrtc_version, require_support
from rlens_tvm.backends.cuda.template import GpuTemplate
from rlens_tvm.backends.cuda.templates import FAMILIES
from rlens_tvm.backends.tools import Tools
from rlens_tvm.ir.decisions import Hints
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.gpu import FAST_MATH, GPU_ARCHITECTURES, JETSONS, Launch, generation, typical_gpu
from rlens_tvm.ir.target import Device, Target
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import InputError, quote

DEFAULT_ARCH = "sm_87"
_PLAIN_THREADS = 256  # in a block that packs or joins


class CudaBackend(Backend):
    kind, chip, chip_field, on_gpu = "cuda", "GPU", "arch", True
    target_options = "arch", "mtriple", "fast_math", "host"
    families, suites = FAMILIES, ("cuda.txt",)

    def read_request(self, arch: str | None, options: Mapping[str, object]) -> TargetRequest:
        chip = _parse_arch(str(options["arch"])) if "arch" in options else None
        fast = str(options.get("fast_math", False)).lower() not in ("false", "0")
        return TargetRequest(arch, chip, (FAST_MATH,) * fast, self.kind)

    def with_flags(self, request: TargetRequest, flags: Mapping[str, Any]) -> TargetRequest:
        arch = request.mcpu if flags["arch"] is None else _parse_arch(flags["arch"])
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
        """A GPU that is newer than any that we build for compiles the newest one's PTX."""
        if device.gpu is None:
            raise UnfitDevice(f"the target is cuda, but {quote(device.key)} has no GPU")
        runs = [
            arch for arch in GPU_ARCHITECTURES if generation(arch) <= generation(device.gpu.arch)
        ]
        if (arch := request.mcpu or (runs or GPU_ARCHITECTURES[:1])[-1]) not in runs:
            have = f"{quote(device.key)} has {device.gpu.name}, which is {device.gpu.arch}"
            raise UnfitDevice(f"the target is {arch}, but {have}")
        require_support(arch)
        return Target(device.arch, arch, request.mattr, gpu=device.gpu)

    def offline_target(self, request: TargetRequest, tools: Tools) -> Target:
        """A Jetson's host is AArch64, and any other is like ours."""
        arch = request.mcpu or DEFAULT_ARCH
        host = request.arch or ("aarch64" if arch in JETSONS else platform.machine())
        require_support(arch)
        return Target(host, arch, request.mattr, gpu=typical_gpu(arch))

    def version(self, tools: Tools) -> str:
        return nvrtc_version()

    def generate(
        self, template: GpuTemplate[Any], packer_on: Target | None, varying: bool
    ) -> Generated:
        if template.obstacle:
            raise ValueError(template.obstacle)
        tensors, kernels, scratch = template.workload.tensors, {}, template.scratch
        # Edge tiles and padding compute offsets past a tensor's end, which must not overflow.
        largest = max(scratch.elements, *(tensor.size for tensor in tensors))
        index_type, dtypes = "int32" if largest < 1 << 29 else "int64", [t.dtype for t in tensors]
        launches, partial_sums = [_plain_launch(template.packed.elements), template.launch], None
        if template.packed.elements:
            template.pack(grid := Grid(launches[0], [dtypes[1]] * 2, index_type))
            kernels[PACK] = grid.finish(PACK)
        if scratch.elements:
            partial_sums = scratch.dtype
            launches.append(_plain_launch(tensors[-1].size))
            template.join(grid := Grid(launches[-1], dtypes, index_type, partial_sums))
            kernels[RUN + JOIN] = grid.finish(RUN + JOIN)
        template.run(grid := Grid(template.launch, dtypes, index_type, partial_sums))
        kernels[RUN] = grid.finish(RUN)
        prelude = (resources.files("rlens_tvm.backends.cuda") / "prelude.cuh").read_text("utf-8")
        source = f"{prelude}\n{to_cuda(kernels, template.target)}"
        return Generated(source, candidate.HINTED, scratch.nbytes, launches=launches)

    def emit(self, lowered: Lowered, hints: Hints, tools: Tools, **fields: Any) -> Built:
        return candidate.emit(tools, lowered, hints)

    def predict(self, templates: Sequence[Any], modelled: Array) -> Prediction:
        from rlens_tvm.backends.cuda.pressure import predict

        return predict(templates)

    def caveats(self, workload: Workload, target: Target) -> list[str]:
        note = "the GPU's driver compiles the PTX itself; the register counts are our ptxas's"
        return [note] * target.compiles_on_device


def _parse_arch(text: str) -> str:
    arch = "sm_" + re.sub(r"^(sm|compute)[_-]?|\.", "", text.strip().lower())
    if arch not in GPU_ARCHITECTURES:
        raise InputError(
            f"cannot build for {quote(text)}; choose from {', '.join(GPU_ARCHITECTURES)}"
        )
    return arch


def _plain_launch(count: int) -> Launch:
    return Launch(ceil_div(count, _PLAIN_THREADS), _PLAIN_THREADS)
