"""Copies a program's folder, so that nothing in the copy leads a build back into the original."""

import os
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

from rlens_tvm.cc.link_inputs import ARCHIVE, BITCODE, ELF

# The first slash of an absolute path: one that follows no name or variable, or else a flag.
_START = r"/(?:(?<![\w.+@)}/*-]/)|(?<=-[ILBo]/)|(?<=-isystem/)|(?<=-iquote/)|(?<=-include/))"
_SPACES = " ", "\\ ", "$ "  # as it is, and as make and ninja escape it
_COMPILERS = re.compile(rb"^(//.*\n)*CMAKE_(C|CXX)_COMPILER(_AR|_RANLIB)?:.*\n", re.MULTILINE)


def is_plain(path: str | Path) -> bool:
    """Whether make and the shell take it for one word, with no quoting."""
    return bool(re.fullmatch(r"[\w/.+-]+", str(path)))


def build_folder() -> tempfile.TemporaryDirectory[str]:
    """Many builds fail below a name with a space, so a TMPDIR that has one is passed over."""
    usual = os.path.realpath(tempfile.gettempdir())
    places = (p for p in (usual, "/tmp", "/var/tmp") if is_plain(p) and os.access(p, os.W_OK))
    return tempfile.TemporaryDirectory(prefix="rlens-", dir=next(places, usual))


class FolderCopy:
    """Links and absolute paths that led into the original lead into the copy."""

    def __init__(self, original: str | Path, copy: Path) -> None:
        self._root, self._copy = Path(os.path.realpath(original)), copy.absolute()
        self._places = {self._root: self._copy}  # and each outside folder that a link brings in
        names = sorted({os.path.abspath(original), str(self._root)}, key=len, reverse=True)
        spaced = (name[1:].replace(" ", s) for name in names for s in _SPACES if name != "/")
        own = "|".join(map(re.escape, spaced)) or "(?!)"
        self._paths = re.compile(rf"{_START}(?:({own})(?![\w.+@-])|[\w.+@/-]+)")
        self._through_links = cache(self._follow)

    def make(self) -> None:
        self._folder(self._root, self._copy)

    def relocated(self, text: str) -> str:
        def moved(found: re.Match[str]) -> str:
            return str(self._copy) if found[1] else self._through_links(found[0])

        return self._paths.sub(moved, text)

    def _follow(self, path: str) -> str:
        """A build that was configured through a link to the folder knows it by that name."""
        parts = path.split("/")
        for count in range(2, len(parts) + 1):
            # Where /proc and /dev lead depends on who asks.
            if not os.path.isdir(start := "/".join(parts[:count])) or parts[1] in ("proc", "dev"):
                break
            if (real := Path(os.path.realpath(start))).is_relative_to(self._root):
                return "/".join([str(self._copy / real.relative_to(self._root)), *parts[count:]])
        return path

    def _folder(self, source: Path, to: Path) -> None:
        to.mkdir(exist_ok=True)
        for entry in sorted(source.iterdir()):
            real, new = Path(os.path.realpath(entry)), to / entry.name
            if real == self._copy.parent.resolve():  # TMPDIR is inside the folder
                continue
            if new.is_symlink() or new.is_file():  # from a source package, which this overlays
                new.unlink()
            if (place := self._place_of(real)) and place != new and not new.exists():
                link = os.path.relpath(place, to)
                new.symlink_to(link)
            elif real.is_dir():
                self._places.setdefault(real, new)
                self._folder(real, new)
            elif real.is_file():
                self._file(real, new)
        if (to / "CMakeCache.txt").is_file():
            _forget_compilers(to)

    def _place_of(self, real: Path) -> Path | None:
        known = next((folder for folder in (real, *real.parents) if folder in self._places), None)
        return known and self._places[known] / real.relative_to(known)

    def _file(self, source: Path, to: Path) -> None:
        if source.parent.name == "meson-private" and source.suffix == ".dat":
            return  # its paths are in pickles, which meson makes again
        shutil.copyfile(source, to)
        with to.open("rb") as file:
            start = file.read(8192)
            text = "" if b"\0" in start else os.fsdecode(start + file.read())
        if "\0" not in text and (moved := self.relocated(text)) != text:
            to.write_bytes(os.fsencode(moved))
        shutil.copystat(source, to)
        to.chmod(to.stat().st_mode | 0o600)
        # What an earlier build left is made to look old, so that this one makes it again.
        if start.startswith((ELF, ARCHIVE, BITCODE)):
            os.utime(to, (1, 1))


def _forget_compilers(tree: Path) -> None:
    """CMake then configures the tree again, with the user's settings and our $CC and $CXX."""
    settings = tree / "CMakeCache.txt"
    settings.write_bytes(_COMPILERS.sub(b"", settings.read_bytes()))
    for found in tree.glob("CMakeFiles/*/CMakeC*Compiler.cmake"):
        found.unlink()
