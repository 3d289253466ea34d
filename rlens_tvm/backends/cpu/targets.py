"""From what was asked for and what a CPU reports, to a target that LLVM knows."""

import platform
from collections.abc import Sequence
from dataclasses import replace

from rlens_tvm import _native
from rlens_tvm.backends.base import TargetRequest, UnfitDevice
from rlens_tvm.backends.llc import Llc
from rlens_tvm.ir import cpu
from rlens_tvm.ir.dtypes import FLOAT16
from rlens_tvm.ir.target import Device, Target
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import InputError, WorkerError, quote, suggest


def target_for(request: TargetRequest, device: Device, llc: Llc) -> Target:
    target = _resolve(request, device.arch, device.llvm_names, device.features, llc)
    if lacking := sorted(set(target.features) - device.features):
        raise UnfitDevice(
            f"the target {target.mcpu} needs {', '.join(lacking)}, "
            f"which {quote(device.key)} ({device.cpu}) lacks"
        )
    return replace(target, l1_bytes=device.l1_bytes, l2_bytes=device.l2_bytes)


def offline_target(request: TargetRequest, llc: Llc) -> Target:
    """With no device, whatever is left out comes from this machine."""
    arch = request.arch or platform.machine()
    if arch != platform.machine():
        plainest = "x86-64" if arch == "x86_64" else "generic"
        return describe(Target(arch, request.mcpu or plainest, request.mattr), llc)
    words = memoryview(_native.cpu_words()).cast("I")
    return _resolve(request, arch, cpu.llvm_names(arch, words), cpu.features(arch, words), llc)


def _resolve(
    request: TargetRequest, arch: str, names: Sequence[str], features: frozenset[str], llc: Llc
) -> Target:
    """With no CPU asked for: the first of `names` that fits, or the last, less what it lacks."""
    if request.mcpu:
        return describe(Target(arch, request.mcpu, request.mattr), llc)
    for name in names:
        if not (lacking := sorted(set(describe(Target(arch, name), llc).features) - features)):
            break
    return describe(Target(arch, name, (*(f"-{f}" for f in lacking), *request.mattr)), llc)


def describe(target: Target, llc: Llc) -> Target:
    """Checks a target's names with LLVM, and fills in the features that its code needs."""
    try:
        facts = llc.describe(target)
    except WorkerError as error:
        raise InputError(str(error)) from None
    if not facts.valid:
        hint = suggest(target.mcpu, facts.cpus)
        raise InputError(f"LLVM knows no {target.arch} CPU named {quote(target.mcpu)}{hint}")
    for item in target.mattr:
        if item[:1] not in ("+", "-") or item[1:] not in facts.known_features:
            hint = suggest(item, (f"+{name}" for name in facts.known_features))
            raise InputError(f"unknown feature {quote(item)} in mattr{hint}")
    enabled = set(facts.features)
    if target.arch == "x86_64" and not {"64bit", "sse2"} <= enabled:
        raise InputError(f"the target {quote(target.mcpu)} is not a 64-bit CPU with SSE2")
    return replace(target, features=tuple(sorted(cpu.FEATURES[target.arch] & enabled)))


def converted_in_software(workload: Workload, target: Target) -> bool:
    has_instructions = target.arch == "aarch64" or "f16c" in target.features
    return not has_instructions and any(tensor.dtype == FLOAT16 for tensor in workload.tensors)
