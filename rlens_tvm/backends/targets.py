"""Reads what the user wrote after --target."""

import json
import re
import tomllib
from contextlib import closing
from importlib import resources

from rlens_tvm.backends.base import TargetRequest, UnfitDevice
from rlens_tvm.backends.catalog import BACKENDS
from rlens_tvm.backends.llc import Llc
from rlens_tvm.backends.tools import Tools
from rlens_tvm.ir.spec import MAX_LENGTH
from rlens_tvm.ir.target import ARCHITECTURES, Device, Target, host_first_architectures
from rlens_tvm.support.errors import InputError, quote, suggest

NO_WHOLE_MODELS = "a whole model cannot be built for --target cuda yet; single kernels can"
# They do not change the code, or the GPU itself is asked for them.
_IGNORED = (
    *("kind", "keys", "tag", "num-cores", "device", "model"),
    *("max_num_threads", "max_threads_per_block", "max_shared_memory_per_block"),
    *("registers_per_block", "thread_warp_size", "l2_cache_size_bytes"),
)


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
    if kind not in BACKENDS and (arch := _architecture_of(kind)):  # as results name a CPU
        options, kind = {"mcpu": kind, "mtriple": arch} | options, "llvm"
    if kind not in BACKENDS:
        raise InputError(
            f"unknown target {quote(kind)}{suggest(kind, [*BACKENDS, *sorted(profiles)])}"
        )
    backend, known = BACKENDS[kind], BACKENDS[kind].target_options
    if "host" in known and isinstance(host := options.pop("host", {}), dict):
        options.setdefault("mtriple", host.get("mtriple", ""))
    for name in options.keys() - {*known, *_IGNORED}:
        if not name.startswith("feature."):  # TVM derives these from mcpu and mattr
            raise InputError(f"unknown target option {quote(name)}{suggest(name, known)}")
    arch = str(options.get("mtriple", "")).partition("-")[0].replace("arm64", "aarch64")
    if arch and arch not in ARCHITECTURES:
        raise InputError(f"cannot build for {quote(arch)}{suggest(arch, ARCHITECTURES)}")
    return backend.read_request(arch or None, options)


def _architecture_of(cpu: str) -> str | None:
    if not re.fullmatch(r"[a-z][\w.-]{1,40}", cpu, re.ASCII):
        return None
    with closing(Llc()) as llc:
        known = (
            arch for arch in host_first_architectures() if llc.describe(Target(arch, cpu)).valid
        )
        return next(known, None)


def parse_cpu_target(text: str, complaint: str) -> TargetRequest:
    """For what only LLVM's CPUs offer."""
    if (request := parse_target(text)).kind != "llvm":
        raise InputError(complaint)
    return request


def _read_options(text: str) -> dict[str, object]:
    if text.startswith("{"):
        try:
            return dict(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise InputError(f"the target is not valid JSON: {error}") from None
    kind, *words = text.split() or [""]
    pairs = (word.lstrip("-").partition("=") for word in words)
    return {"kind": kind} | {name: value for name, _, value in pairs}


def choose_target(request: TargetRequest, device: Device, tools: Tools) -> Target:
    """The target for a device. Refuses a request for code that the device could not run."""
    if request.arch not in (None, device.arch):
        raise UnfitDevice(f"the target is {request.arch}, but {quote(device.key)} is {device.arch}")
    return BACKENDS[request.kind].target_for(request, device, tools)
