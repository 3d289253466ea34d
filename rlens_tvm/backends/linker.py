"""Compiles our C and links objects for any device, with the clang and lld in Zig's package."""

import hashlib
import io
import re
import struct
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from importlib import resources
from pathlib import Path
from typing import Any

from rlens_tvm.ir import cpu
from rlens_tvm.ir.binary import Binary, Layout
from rlens_tvm.ir.target import Target
from rlens_tvm.runtime.artifact import Manifest
from rlens_tvm.support.errors import FarmError, InputError, quote
from rlens_tvm.support.files import copy_file
from rlens_tvm.support.toolchain import ZIG, zig_cc
from rlens_tvm.support.zig import OUT, made_by

LOADED, EXECUTABLE = 2, 4  # ELF's flags for sections
_ARCHIVE = "ar", "--format=gnu", "rcsD"
_HIDDEN = 2
_MACHINES = {"x86_64": 62, "aarch64": 183}


def literal(text: str) -> str:
    """A name of the user's appears only as this: a string in which no character means anything."""
    plain = re.compile(rb"[A-Za-z0-9_. :-]")
    each = (bytes([byte]) for byte in text.encode())
    return '"' + "".join(c.decode() if plain.match(c) else f"\\{c[0]:03o}" for c in each) + '"'


def requirements(target: Target) -> str:
    """In C: for each feature, its word and bits in native/cpu.h, and what to say without it."""
    rows = (
        f'{{{word}, {bits}u, "this CPU lacks {name}, which the library was built to use"}}, '
        for name in target.features
        for word, bits in cpu.evidence(target.arch, name)
    )
    return f"{{{''.join(rows)}{{0}}}}"


def compile_c(source: str, arch: str, files: Mapping[str, bytes] | None = None) -> bytes:
    """An object from C that may include the files of native/, and embed `files`."""
    flags = "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-c", "unit.c", "-o", OUT
    command = [*zig_cc(arch), f"-I{resources.files('rlens_tvm.native')}", *flags]
    with made_by(command, {"unit.c": source.encode(), **(files or {})}) as made:
        return made.read_bytes()


def link(objects: Sequence[bytes]) -> bytes:
    """A shared library. Anything that it needs of libc comes from the process that loads it."""
    flags = "-shared", "-z", "now", "-z", "noexecstack", "-Bsymbolic", "--threads=1"
    with _combined(objects, "ld.lld", *flags, "-o") as made:
        return made.read_bytes()


def merge(objects: Sequence[bytes]) -> bytes:
    """One object."""
    with _combined(objects, "ld.lld", "-r", "--threads=1", "-o") as made:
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
        (9, 2, 0, 0, at, len(symbols), 3, 1, 8, 24),
        (17, 3, 0, 0, at + len(symbols), len(text), 0, 0, 1, 0),
        (25, 1, 0, 0, at, 0, 0, 0, 1, 0),
    ]
    fields = 1, _MACHINES[arch], 1, 0, 0, 64, 0, 64, 0, 0, 64, len(rows), 3
    head = struct.pack("<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", *fields)
    head += b"".join(struct.pack("<IIQQQQIIQQ", *row) for row in rows) + symbols + text
    copy_file(data, to, head.ljust(start, b"\0"))


def sections(code: bytes, flag: int) -> bytes:
    """The content of an ELF file's sections that have that flag."""
    found = _elf(code).iter_sections()
    return b"".join(section.data() for section in found if section["sh_flags"] & flag)


def rename(code: bytes, old: str, new: str) -> bytes:
    """Replaces text, with as much, in an ELF object's symbols. Embedded GPU code keeps its own."""
    names = next(_elf(code).iter_sections("SHT_SYMTAB")).stringtable
    start, text = int(names["sh_offset"]), bytes(names.data())
    return code[:start] + text.replace(old.encode(), new.encode()) + code[start + len(text) :]


def hidden(code: bytes) -> bytes:
    """An object whose symbols no shared library will show."""
    table, changed = next(_elf(code).iter_sections("SHT_SYMTAB")), bytearray(code)
    for number, symbol in enumerate(table.iter_symbols()):
        if symbol["st_info"]["bind"] != "STB_LOCAL" and symbol["st_shndx"] != "SHN_UNDEF":
            changed[table["sh_offset"] + number * table["sh_entsize"] + 5] = _HIDDEN  # st_other
    return bytes(changed)


def _elf(code: bytes) -> Any:
    from elftools.elf.elffile import ELFFile  # slow to load, and few runs need it

    return ELFFile(io.BytesIO(code))


def _combined(objects: Sequence[bytes | Path], *command: str) -> AbstractContextManager[Path]:
    named = {
        str(x.absolute()) if isinstance(x, Path) else f"{n}.o": x for n, x in enumerate(objects)
    }
    files = {name: content for name, content in named.items() if isinstance(content, bytes)}
    return made_by([ZIG, *command, OUT, *named], files)


def binary_from_c(body: str, arch: str) -> Binary:
    """A kernel that packs nothing, from C statements over `float **tensors`."""
    exported = '__attribute__((visibility("default"))) void'
    source = f"{exported} pack(void) {{}}\n{exported} run(float **tensors) {{\n{body}\n}}\n"
    return Binary(link([compile_c(source, arch)]), Layout("pack", "run", 0, 0))


def read_object(manifest: Manifest, shared: Path) -> bytes:
    """An artifact's, which lies beside its library."""
    try:
        code = (path := shared.with_suffix(".o")).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {quote(error.filename)}: {error.strerror}") from None
    intact = hashlib.sha256(code).hexdigest() == manifest.object_sha256
    if manifest.object_sha256 is None:  # then it must link to the library, which has a hash
        with suppress(FarmError):
            intact = sections(link([code]), LOADED) == sections(shared.read_bytes(), LOADED)
    if not intact:
        raise InputError(f"{quote(path)} is damaged; tune again to rewrite it")
    return code
