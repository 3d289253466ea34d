"""The files that a linker's command names, and what is in an archive."""

import os
import subprocess
from collections.abc import Iterator
from itertools import pairwise

from rlens_tvm.support.toolchain import ZIG

ARCHIVE, THIN_ARCHIVE, ELF, BITCODE = b"!<arch>\n", b"!<thin>\n", b"\x7fELF", b"BC\xc0\xde"
SYSTEM = "/usr/lib", "/lib"


def is_lto(command: list[str]) -> bool:
    return any(word.startswith("-plugin-opt=") for word in command)


def output_place(command: list[str]) -> int:
    return len(command) - command[::-1].index("-o")


def inputs_of(command: list[str]) -> dict[int, str]:
    """The real path of each word that names a file or a library, by its place."""
    folders = [word[2:] or after for word, after in pairwise(command) if word[:2] == "-L"]
    found, is_static = {}, False
    for place, word in enumerate(command[1:], 1):
        is_static = word in ("-static", "-Bstatic") or (is_static and word != "-Bdynamic")
        paths = [word]
        if word.startswith("-l"):
            kinds = ("a",) if is_static else ("so", "a")
            names = [word[3:]] if word[2:3] == ":" else [f"lib{word[2:]}.{kind}" for kind in kinds]
            paths = [os.path.join(folder, name) for folder in folders for name in names]
        if path := next(filter(os.path.isfile, paths), None):
            found[place] = os.path.realpath(path)
    found.pop(output_place(command), None)
    return found


def files_in(path: str) -> list[bytes]:
    """An archive's members, or else the file itself."""
    content = read_input(path) if os.path.isfile(path) else b""
    return list(members(content)) if content.startswith(ARCHIVE) else [content]


def has_bitcode(command: list[str]) -> bool:
    own = (path for path in inputs_of(command).values() if not path.startswith(SYSTEM))
    return any(content.startswith(BITCODE) for path in own for content in files_in(path))


def read_input(path: str) -> bytes:
    """A thin archive, as meson makes them, only names its members. This takes them in."""
    with open(path, "rb") as file:
        content = file.read()
    if not content.startswith(THIN_ARCHIVE):
        return content
    import tempfile

    with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
        subprocess.run([ZIG, "ar", "qcL", f"{folder}/whole.a", path], check=False)
        return read_input(f"{folder}/whole.a")


def members(content: bytes) -> Iterator[bytes]:
    """An archive's files, without its tables of symbols and of long names."""
    at = len(ARCHIVE)
    while at + 60 <= len(content):
        name, size = content[at : at + 16].rstrip(), int(content[at + 48 : at + 58])
        if name not in (b"/", b"//", b"/SYM64/"):
            yield content[at + 60 : at + 60 + size]
        at += 60 + size + size % 2
