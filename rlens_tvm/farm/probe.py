"""Makes a Device of what native/harness/probe.c reports."""

import platform
from functools import cache
from pathlib import Path

from rlens_tvm.farm.rpc.session import PROTOCOL
from rlens_tvm.farm.rpc.wire import Address
from rlens_tvm.ir import cpu
from rlens_tvm.ir.gpu import Gpu, GpuState
from rlens_tvm.ir.target import Device, Target
from rlens_tvm.support.process import Message

MIXED = " + "  # between the names of a server's cores, if they differ
_MODALIASES = {"cpu:type:x86": "x86_64", "cpu:type:aarch64": "aarch64"}
_REMEDIES = {
    34: "it is a toolkit's stub, so take the stubs folder out of LD_LIBRARY_PATH",
    801: "let this user open the GPU: on a Jetson, add it to the groups video and render",
    802: "start nvidia-fabricmanager",
    803: "libcuda and the kernel module differ in version, so reboot, or take any other libcuda "
    "out of LD_LIBRARY_PATH",
    804: "this GPU cannot use a compatibility package, so remove cuda-compat or upgrade the driver",
    999: "load nvidia_uvm with `nvidia-modprobe -u -c 0`, and let this user open /dev/nvidia*",
}


@cache
def this_machine() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()


def read_device(facts: Message, key: str, address: Address) -> Device:
    arch, words, cores = facts["arch"], facts["cpu_words"], facts["cores"]
    kernels = facts["kernel_arch"], _MODALIASES.get(facts["modalias"].partition(",")[0])
    emulated = bool(facts["says_qemu"]) or any(kernel not in (None, "", arch) for kernel in kernels)
    name, llvm_names = cpu.brand(arch, words), cpu.llvm_names(arch, words)
    # The words come from whichever core ran the probe, and a board may have two kinds.
    designs = sorted({cpu.arm_core(int(core["midr"], 16)) for core in cores if core["midr"]})
    if designs and not emulated:
        name = MIXED.join(designs)
        llvm_names = cpu.arm_names(name)

    def cache_bytes(level: str, usual: int) -> int:
        if facts[f"{level}_bytes"] > 0:
            return int(facts[f"{level}_bytes"])
        listed = "" if emulated else cores[0][level].removesuffix("K")
        return int(listed) << 10 if listed.isdigit() and int(listed) else usual

    is_here = facts["boot_id"] == this_machine() and arch == platform.machine()
    return Device(
        key=key,
        arch=arch,
        cpu=name,
        llvm_names=llvm_names,
        features=cpu.features(arch, words),
        core_ids=tuple(core["id"] for core in cores),
        millicores=facts.get("millicores"),  # which a stored probe may lack
        memory_bytes=facts["memory_bytes"],
        l1_bytes=cache_bytes("l1", Target.l1_bytes),
        l2_bytes=cache_bytes("l2", Target.l2_bytes),
        emulated=emulated,
        is_this_machine=is_here and not emulated,
        address=str(address),
        machine=facts["boot_id"] or address.host,
        glibc=facts["glibc"],
        runtime=f"TVM FFI {facts['ffi']}, RPC protocol {PROTOCOL}",
        cycle_counter=bool(facts["cycle_counter"]),
        governors=tuple(sorted({core["governor"] for core in cores} - {""})),
        gpu=Gpu(**facts["gpu"]) if "gpu" in facts else None,
        gpu_state=GpuState(**facts["gpu_state"]) if "gpu_state" in facts else None,
        gpu_trouble=gpu_trouble(*facts["gpu_error"]) if "gpu_error" in facts else "",
    )


def gpu_trouble(code: int, name: str) -> str:
    remedy = _REMEDIES.get(code, "see that nvidia-smi works, and what the kernel's log says")
    return f"the CUDA driver fails with {name or 'an error'} ({code}); {remedy}"
