"""Compiles our C and links objects for any device, with the clang and lld in Zig's package."""

import os
import signal
import struct
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

from rlens_tvm.ir.binary import Binary, Layout
from rlens_tvm.support.errors import FarmError, InputError, quote
from rlens_tvm.support.files import write_file
from rlens_tvm.support.toolchain import OLDEST_GLIBC, ZIG

_SYMBOL_TABLE = 2  # ELF's SHT_SYMTAB
LOADED, EXECUTABLE = 2, 4  # its flags for sections


def _zig(folder: Path, *arguments: str) -> None:
    command = [ZIG, *arguments]
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder))
    done = subprocess.run(
        command, cwd=folder, env=os.environ | caches, capture_output=True, text=True, check=False
    )
    if done.returncode == -signal.SIGXFSZ:
        raise InputError(f"zig {arguments[0]} cannot write in {quote(folder)}: File too large")
    if done.returncode:
        raise FarmError(f"zig {arguments[0]} failed in {quote(folder)}: {done.stderr.strip()}")


def compile_c(
    source: str, arch: str, files: Mapping[str, bytes | bytearray] | None = None
) -> bytes:
    """An object from C that may include the files of native/, and embed `files`."""
    with tempfile.TemporaryDirectory(prefix="rlens-") as name:
        folder = Path(name)
        for file, content in {"unit.c": source.encode(), **(files or {})}.items():
            write_file(folder / file, content)
        flags = "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-c", "unit.c", "-o", "unit.o"
        include = f"-I{resources.files('rlens_tvm.native')}"
        _zig(folder, "cc", "-target", f"{arch}-linux-gnu.{OLDEST_GLIBC}", include, *flags)
        return (folder / "unit.o").read_bytes()


def link(objects: Sequence[bytes]) -> bytes:
    """A shared library. Anything that it needs of libc comes from the process that loads it."""
    flags = "-shared", "-z", "now", "-z", "noexecstack", "-Bsymbolic", "--threads=1"
    return _combine(objects, "ld.lld", *flags, "-o")


def archive(objects: Sequence[bytes]) -> bytes:
    """A static library."""
    return _combine(objects, "ar", "--format=gnu", "rcsD")


def sections(code: bytes, flag: int) -> bytes:
    """The content of an ELF file's sections that have that flag."""
    table, count = struct.unpack_from("<40xQ12xH", code)
    headers = (struct.unpack_from("<8xQ8xQQ", code, table + 64 * n) for n in range(count))
    return b"".join(code[at : at + size] for flags, at, size in headers if flags & flag)


def rename(code: bytes, old: str, new: str) -> bytes:
    """Replaces text, with as much, in an ELF object's symbols. Embedded GPU code keeps its own."""
    table, count = struct.unpack_from("<40xQ12xH", code)
    sections = [struct.unpack_from("<4xI16xQQI", code, table + 64 * n) for n in range(count)]
    names = next(linked for kind, _, _, linked in sections if kind == _SYMBOL_TABLE)
    _, start, size, _ = sections[names]
    changed = code[start : start + size].replace(old.encode(), new.encode())
    return code[:start] + changed + code[start + size :]


def _combine(objects: Sequence[bytes], *command: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="rlens-") as name:
        folder = Path(name)
        names = [f"{number}.o" for number in range(len(objects))]
        for file, content in zip(names, objects, strict=True):
            write_file(folder / file, content)
        _zig(folder, *command, "out", *names)
        return (folder / "out").read_bytes()


def binary_from_c(body: str, arch: str) -> Binary:
    """A kernel that packs nothing, from C statements over `float **tensors`."""
    exported = '__attribute__((visibility("default"))) void'
    source = f"{exported} pack(void) {{}}\n{exported} run(float **tensors) {{\n{body}\n}}\n"
    code = compile_c(source, arch)
    return Binary(code, link([code]), Layout("pack", "run", 0, 0))
