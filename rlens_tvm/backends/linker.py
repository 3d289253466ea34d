"""Compiles our C and links objects for any device, with the clang and lld in Zig's package."""

import os
import signal
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from rlens_tvm.ir.binary import Binary, Layout
from rlens_tvm.support.errors import FarmError, InputError, quote
from rlens_tvm.support.files import copy_file, write_file
from rlens_tvm.support.toolchain import OLDEST_GLIBC, ZIG

_SYMBOL_TABLE = 2  # ELF's SHT_SYMTAB
LOADED, EXECUTABLE = 2, 4  # its flags for sections
_ARCHIVE = "ar", "--format=gnu", "rcsD"
_MACHINES = {"x86_64": 62, "aarch64": 183}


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


def compile_c(source: str, arch: str, files: Mapping[str, bytes] | None = None) -> bytes:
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
    with _combined(objects, "ld.lld", *flags, "-o") as made:
        return made.read_bytes()


def archive(objects: Sequence[bytes]) -> bytes:
    """A static library."""
    with _combined(objects, *_ARCHIVE) as made:
        return made.read_bytes()


def write_archive(objects: Sequence[bytes | Path], to: Path) -> None:
    """The same, for one that is too large to hold."""
    with _combined(objects, *_ARCHIVE) as made:
        copy_file(made, to)


def write_data_object(to: Path, arch: str, symbol: str, data: Path) -> None:
    """An object with a file's bytes as read-only data. An assembler would hold them three times."""
    names = b"\0.rodata\0.symtab\0.strtab\0.note.GNU-stack\0"
    text, size = names + symbol.encode() + b"\0", data.stat().st_size
    symbols = bytes(24) + struct.pack("<IBBHQQ", len(names), 0x11, 2, 1, 0, size)  # a hidden array
    at = 64 + 5 * 64  # after the file's header and the sections'
    start = -(-(at + len(symbols) + len(text)) // 64) * 64
    rows = [  # name, type, flags, address, offset, size, link, info, alignment, entry's size
        (0,) * 10,
        (1, 1, LOADED, 0, start, size, 0, 0, 64, 0),
        (9, _SYMBOL_TABLE, 0, 0, at, len(symbols), 3, 1, 8, 24),
        (17, 3, 0, 0, at + len(symbols), len(text), 0, 0, 1, 0),
        (25, 1, 0, 0, at, 0, 0, 0, 1, 0),
    ]
    fields = 1, _MACHINES[arch], 1, 0, 0, 64, 0, 64, 0, 0, 64, len(rows), 3
    head = struct.pack("<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", *fields)
    head += b"".join(struct.pack("<IIQQQQIIQQ", *row) for row in rows) + symbols + text
    copy_file(data, to, head.ljust(start, b"\0"))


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


@contextmanager
def _combined(objects: Sequence[bytes | Path], *command: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="rlens-") as name:
        folder, names = Path(name), []
        for number, content in enumerate(objects):
            names.append(str(content.absolute()) if isinstance(content, Path) else f"{number}.o")
            if isinstance(content, bytes):
                write_file(folder / names[-1], content)
        _zig(folder, *command, "out", *names)
        yield folder / "out"


def binary_from_c(body: str, arch: str) -> Binary:
    """A kernel that packs nothing, from C statements over `float **tensors`."""
    exported = '__attribute__((visibility("default"))) void'
    source = f"{exported} pack(void) {{}}\n{exported} run(float **tensors) {{\n{body}\n}}\n"
    code = compile_c(source, arch)
    return Binary(code, link([code]), Layout("pack", "run", 0, 0))
