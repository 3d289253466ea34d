"""From what the user wrote after --target, and what the device reports, to one Target."""

import json
import platform
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources

from rlens_tvm import _native
from rlens_tvm.backends.cpu.llc import Llc
from rlens_tvm.ir import cpu
from rlens_tvm.ir.gpu import (
    DEFAULT_ARCH,
    FAST_MATH,
    GPU_ARCHITECTURES,
    JETSONS,
    generation,
    typical_gpu,
)
from rlens_tvm.ir.spec import MAX_LENGTH
from rlens_tvm.ir.target import ARCHITECTURES, Device, Target
from rlens_tvm.support.errors import InputError, quote, suggest
from rlens_tvm.support.process import WorkerError

_OPTIONS = {"llvm": ("mcpu", "mtriple", "mattr"), "cuda": ("arch", "mtriple", "fast_math")}
_IGNORED: tuple[str, ...] = (
    "kind",
    "keys",
    "tag",
    "num-cores",
    "device",
    "model",
)  # they do not change the code
# The GPU itself is asked for these.
_IGNORED += ("max_num_threads", "max_threads_per_block", "max_shared_memory_per_block")
_IGNORED += ("registers_per_block", "thread_warp_size", "l2_cache_size_bytes")


@dataclass(frozen=True)
class TargetRequest:
    """Whatever is left out comes from the device."""

    arch: str | None = None
    mcpu: str | None = None
    mattr: tuple[str, ...] = ()
    cuda: bool = False  # then `mcpu` is a GPU architecture


class UnfitDevice(InputError):
    """The device cannot run the target's code."""


def parse_target(text: str) -> TargetRequest:
    if len(text) > MAX_LENGTH:
        raise InputError(f"a target is limited to {MAX_LENGTH} characters")
    text = text.strip().lower()
    folder = resources.files("rlens_tvm.rpc_devices")
    profiles = [file.name[:-5] for file in folder.iterdir() if file.name.endswith(".toml")]
    if text in profiles:
        profile = tomllib.loads((folder / f"{text}.toml").read_text("utf-8"))
        return TargetRequest(profile["arch"], profile["mcpu"], tuple(profile.get("mattr", ())))

    options = _read_options(text)
    kind = str(options.get("kind", ""))
    if kind not in _OPTIONS:
        raise InputError(
            f"unknown target {quote(kind)}{suggest(kind, [*_OPTIONS, *sorted(profiles)])}"
        )
    if kind == "cuda" and isinstance(host := options.pop("host", {}), dict):
        options.setdefault("mtriple", host.get("mtriple", ""))
    for name in options.keys() - {*_OPTIONS[kind], *_IGNORED}:
        raise InputError(f"unknown target option {quote(name)}{suggest(name, _OPTIONS[kind])}")
    arch = str(options.get("mtriple", "")).partition("-")[0].replace("arm64", "aarch64")
    if arch and arch not in ARCHITECTURES:
        raise InputError(f"cannot build for {quote(arch)}{suggest(arch, ARCHITECTURES)}")
    if kind == "cuda":
        chip = parse_gpu_arch(str(options["arch"])) if "arch" in options else None
        fast = str(options.get("fast_math", False)).lower() not in ("false", "0")
        return TargetRequest(arch or None, chip, (FAST_MATH,) * fast, cuda=True)
    listed = options.get("mattr", [])
    mattr = [str(item) for item in listed] if isinstance(listed, list) else str(listed).split(",")
    mcpu = str(options.get("mcpu", "native"))
    return TargetRequest(arch or None, None if mcpu == "native" else mcpu, tuple(mattr))


def parse_gpu_arch(text: str) -> str:
    arch = "sm_" + re.sub(r"^(sm|compute)[_-]?|\.", "", text.strip().lower())
    if arch not in GPU_ARCHITECTURES:
        raise InputError(
            f"cannot build for {quote(text)}; choose from {', '.join(GPU_ARCHITECTURES)}"
        )
    return arch


def _read_options(text: str) -> dict[str, object]:
    if text.startswith("{"):
        try:
            return dict(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise InputError(f"the target is not valid JSON: {error}") from None
    kind, *words = text.split() or [""]
    pairs = (word.lstrip("-").partition("=") for word in words)
    return {"kind": kind} | {name: value for name, _, value in pairs}


def choose_target(request: TargetRequest, device: Device, llc: Llc) -> Target:
    """The target for a device. Refuses a request for code that the device could not run."""
    if request.arch not in (None, device.arch):
        raise UnfitDevice(f"the target is {request.arch}, but {quote(device.key)} is {device.arch}")
    if request.cuda:
        return _for_gpu(request, device)
    target = _resolve(request, device.arch, device.llvm_names, device.features, llc)
    if lacking := sorted(set(target.features) - device.features):
        raise UnfitDevice(
            f"the target {target.mcpu} needs {', '.join(lacking)}, "
            f"which {quote(device.key)} ({device.cpu}) lacks"
        )
    return replace(target, l1_bytes=device.l1_bytes, l2_bytes=device.l2_bytes)


def _for_gpu(request: TargetRequest, device: Device) -> Target:
    """A GPU that is newer than any that we build for compiles the newest one's PTX."""
    if device.gpu is None:
        raise UnfitDevice(f"the target is cuda, but {quote(device.key)} has no GPU")
    runs = [arch for arch in GPU_ARCHITECTURES if generation(arch) <= generation(device.gpu.arch)]
    if (arch := request.mcpu or (runs or GPU_ARCHITECTURES[:1])[-1]) not in runs:
        have = f"{quote(device.key)} has {device.gpu.name}, which is {device.gpu.arch}"
        raise UnfitDevice(f"the target is {arch}, but {have}")
    return Target(device.arch, arch, request.mattr, gpu=device.gpu)


def absent_gpu(request: TargetRequest) -> Target:
    """For a GPU that cannot be asked. A Jetson's host is AArch64, and any other is like ours."""
    arch = request.mcpu or DEFAULT_ARCH
    host = request.arch or ("aarch64" if arch in JETSONS else platform.machine())
    return Target(host, arch, request.mattr, gpu=typical_gpu(arch))


def offline_target(request: TargetRequest, llc: Llc) -> Target:
    """With no device, whatever is left out comes from this machine."""
    if request.cuda:
        raise InputError("compile builds for CPUs; --target cuda is for tune")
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
    if not facts["valid"]:
        hint = suggest(target.mcpu, facts["cpus"])
        raise InputError(f"LLVM knows no {target.arch} CPU named {quote(target.mcpu)}{hint}")
    for item in target.mattr:
        if item[:1] not in ("+", "-") or item[1:] not in facts["known_features"]:
            hint = suggest(item, (f"+{name}" for name in facts["known_features"]))
            raise InputError(f"unknown feature {quote(item)} in mattr{hint}")
    enabled = set(facts["features"])
    if target.arch == "x86_64" and not {"64bit", "sse2"} <= enabled:
        raise InputError(f"the target {quote(target.mcpu)} is not a 64-bit CPU with SSE2")
    return replace(target, features=tuple(sorted(cpu.FEATURES[target.arch] & enabled)))
