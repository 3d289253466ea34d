"""What setup.py built for devices, and where TVM's runtime is."""

import ctypes
import importlib.util
import os
from pathlib import Path

from rlens_tvm.support.toolchain import HOST, LLC

RUNTIME = {"tvm": "lib/libtvm_runtime.so", "tvm_ffi": "lib/libtvm_ffi.so"}  # by package
_BUILT = Path(LLC).parent


def harness_library(arch: str) -> bytes:
    return (_BUILT / f"rlens-harness-{arch}.so").read_bytes()


def usable_cores() -> int:
    """How many threads this process can keep busy, by its cores and its cgroups' quotas."""
    usable_cpus = ctypes.CDLL(f"{_BUILT}/rlens-harness-{HOST}.so").rlens_usable_cpus
    usable_cpus.restype = ctypes.c_double
    return max(1, int(usable_cpus()))


def server_program(arch: str = HOST) -> Path:
    return _BUILT / f"rlens-server-{arch}"


def server_environment() -> dict[str, str]:
    """Lets the server use the installed TVM's runtime."""
    folders = [
        str(Path(str(spec.origin)).with_name("lib"))
        for spec in map(importlib.util.find_spec, RUNTIME)
        if spec
    ]
    search = os.pathsep.join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")]))
    return {**os.environ, "LD_LIBRARY_PATH": search}
