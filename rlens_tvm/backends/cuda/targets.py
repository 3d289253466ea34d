"""From what was asked for and what a GPU reports, to a target that NVRTC knows."""

import platform
import re

from rlens_tvm.backends.base import TargetRequest, UnfitDevice
from rlens_tvm.backends.cuda.nvrtc import require_support
from rlens_tvm.ir.gpu import DEFAULT_ARCH, GPU_ARCHITECTURES, JETSONS, generation, typical_gpu
from rlens_tvm.ir.target import Device, Target
from rlens_tvm.support.errors import InputError, quote


def parse_gpu_arch(text: str) -> str:
    arch = "sm_" + re.sub(r"^(sm|compute)[_-]?|\.", "", text.strip().lower())
    if arch not in GPU_ARCHITECTURES:
        raise InputError(
            f"cannot build for {quote(text)}; choose from {', '.join(GPU_ARCHITECTURES)}"
        )
    return arch


def target_for(request: TargetRequest, device: Device) -> Target:
    """A GPU that is newer than any that we build for compiles the newest one's PTX."""
    if device.gpu is None:
        raise UnfitDevice(f"the target is cuda, but {quote(device.key)} has no GPU")
    runs = [arch for arch in GPU_ARCHITECTURES if generation(arch) <= generation(device.gpu.arch)]
    if (arch := request.mcpu or (runs or GPU_ARCHITECTURES[:1])[-1]) not in runs:
        have = f"{quote(device.key)} has {device.gpu.name}, which is {device.gpu.arch}"
        raise UnfitDevice(f"the target is {arch}, but {have}")
    require_support(arch)
    return Target(device.arch, arch, request.mattr, gpu=device.gpu)


def absent_gpu(request: TargetRequest) -> Target:
    """For a GPU that cannot be asked. A Jetson's host is AArch64, and any other is like ours."""
    arch = request.mcpu or DEFAULT_ARCH
    host = request.arch or ("aarch64" if arch in JETSONS else platform.machine())
    require_support(arch)
    return Target(host, arch, request.mattr, gpu=typical_gpu(arch))
