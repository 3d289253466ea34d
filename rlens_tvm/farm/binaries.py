"""What setup.py built for devices, and where TVM's runtime is."""

import ctypes
import importlib.util
import os
import platform
from pathlib import Path

from rlens_tvm import _native

RUNTIME = {"tvm": "lib/libtvm_runtime.so", "tvm_ffi": "lib/libtvm_ffi.so"}  # by package


def harness_library(arch: str) -> bytes:
    return _harness(arch).read_bytes()


def usable_cores() -> int:
    """How many threads this process can keep busy, by its cores and its cgroups' quotas."""
    usable_cpus = ctypes.CDLL(str(_harness(platform.machine()))).rlens_usable_cpus
    usable_cpus.restype = ctypes.c_double
    return max(1, int(usable_cpus()))


def _harness(arch: str) -> Path:
    return Path(_native.__file__).with_name(f"rlens-harness-{arch}.so")


def server_program(arch: str = platform.machine()) -> Path:
    return Path(_native.__file__).with_name(f"rlens-server-{arch}")


def server_environment() -> dict[str, str]:
    """Lets the server use the installed TVM's runtime."""
    folders = [
        str(Path(str(spec.origin)).with_name("lib"))
        for spec in map(importlib.util.find_spec, RUNTIME)
        if spec
    ]
    search = os.pathsep.join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")]))
    return {**os.environ, "LD_LIBRARY_PATH": search}
