"""Writes that replace only our own files, leave them whole, and say which file failed.

A command calls `require_ours` before any work. When the work is done, it calls `replace_file`, or
for several files, `require_ours` again and `replace_files` while it holds the folder `locked`.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from io import BufferedWriter
from pathlib import Path

from rlens_tvm.support.errors import InputError, as_bad_input, quote

Content = bytes | Callable[[Path], None]  # or a function that writes it
IsOurs = Callable[[Path], object]  # may raise OSError or ValueError for "no"
_SCRATCH = ".rlens-partial-"


def as_path(given: object, name: str) -> Path:
    """For the argument `name` of a public function."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or "\0" in text:
        raise InputError(f"{name} must be a path, not the {type(given).__name__} {quote(given)}")
    return Path(text)


def require_ours(path: Path, is_ours: IsOurs) -> None:
    """Refuses a path that holds anything but an empty file or one that `is_ours`: links too."""
    if os.path.lexists(path) and not may_replace(path, is_ours):
        raise InputError(
            f"{quote(path)} is in the way: this command did not write it, or it has changed since; "
            "move it, or choose another --out"
        )


def may_replace(path: Path, is_ours: IsOurs) -> bool:
    with suppress(OSError, ValueError):
        is_plain = path.is_file() and not path.is_symlink()
        return is_plain and bool(not path.stat().st_size or is_ours(path))
    return False


def marked(mark: bytes, within: int = 0) -> IsOurs:
    """Knows our files by a mark at their start, or at most `within` bytes after it."""

    def has_mark(path: Path) -> bool:
        with path.open("rb") as file:
            return mark in file.read(within + len(mark))

    return has_mark


@contextmanager
def locked(
    folder: Path, *, shared: bool = False, on_wait: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Waits for the folder's writer, or for its readers unless `shared`. It does not nest.

    The lock is on the folder itself, so it leaves no file, and is freed however its holder ends.
    """
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(descriptor, mode)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile would keep it
        os.close(descriptor)


def replace_file(path: Path, content: Content, is_ours: IsOurs) -> None:
    """Makes its folder if need be. Readers see the old file or the new one."""
    with _naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.parent):
            require_ours(path, is_ours)
            replace_files(path.parent, {path.name: content})


def replace_files(folder: Path, files: Mapping[str, Content], remove: Iterable[str] = ()) -> None:
    """In order, and only once all are written. A process that has loaded an old one keeps it.

    A name may have folders in it. The files to `remove` go just before the first new one comes.
    """
    with _naming(folder), tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder) as scratch:
        new = {folder / name: Path(scratch, name.replace("/", "%")) for name in files}
        for (path, partial), content in zip(new.items(), files.values(), strict=True):
            with _naming(path):
                content(partial) if callable(content) else partial.write_bytes(content)
                with partial.open("rb") as file:  # or a power cut could leave it empty
                    os.fsync(file.fileno())
                path.parent.mkdir(parents=True, exist_ok=True)
        for name in remove:
            (folder / name).unlink(missing_ok=True)
        for path, partial in new.items():
            with _naming(path):
                partial.replace(path)


def _naming(path: Path) -> AbstractContextManager[None]:
    return as_bad_input(f"cannot write {quote(path)}")


# These write in place, and are for files in a private folder.


@contextmanager
def writing(path: Path, mode: str = "wb") -> Iterator[BufferedWriter]:
    with _naming(path), path.open(mode) as file:
        yield file  # type: ignore[misc]


def write_file(path: Path, content: bytes | bytearray) -> None:
    with writing(path) as file:
        file.write(content)


def copy_file(source: Path, to: Path, before: bytes = b"") -> None:
    with source.open("rb") as old, writing(to) as new:
        new.write(before)
        shutil.copyfileobj(old, new)
