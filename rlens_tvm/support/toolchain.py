"""Where clang is, and how it is set for a machine.

rlens-cc starts once for each file of a build, so it and all that it imports must load quickly.
"""

import importlib.util
import os

OLDEST_GLIBC = "2.27"  # that of TVM's own wheels
HOST = os.uname().machine


def _beside(module: str, name: str) -> str:
    found = importlib.util.find_spec(module)
    assert found and found.origin  # noqa: PT018
    return os.path.join(os.path.dirname(found.origin), name)


ZIG, LIBRARY = _beside("ziglang", "zig"), _beside("ziglang", "lib")
LLC = _beside("rlens_tvm._native", "rlens-llc")


def clang(arch: str) -> list[str]:
    """Zig's clang would otherwise build for musl."""
    return [ZIG, "clang", f"--target={arch}-linux-gnu", f"-resource-dir={LIBRARY}"]


def zig_cc(arch: str) -> list[str]:
    """That clang behind Zig's own driver, which can link for any architecture."""
    return [ZIG, "cc", "-target", f"{arch}-linux-gnu.{OLDEST_GLIBC}"]


def foreign_headers(arch: str) -> list[str]:
    """Flags that give clang Zig's copy of glibc's headers for another architecture."""
    family = "x86" if arch == "x86_64" else arch
    kinds = f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any"
    flags = ["-nostdlibinc", f"-D__GLIBC_MINOR__={OLDEST_GLIBC.partition('.')[2]}"]
    return flags + [f"-idirafter{LIBRARY}/libc/include/{kind}" for kind in kinds]
