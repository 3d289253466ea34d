"""Writes that say which file failed."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rlens_tvm.support.errors import InputError, quote


@contextmanager
def writing(path: Path, mode: str = "wb") -> Iterator[BinaryIO]:
    try:
        with path.open(mode) as file:
            yield file  # type: ignore[misc]
    except OSError as error:
        raise InputError(f"cannot write {quote(path)}: {error.strerror}") from None


def write_file(path: Path, content: bytes | bytearray) -> None:
    with writing(path) as file:
        file.write(content)


def copy_file(source: Path, to: Path, before: bytes = b"") -> None:
    with source.open("rb") as old, writing(to) as new:
        new.write(before)
        shutil.copyfileobj(old, new)


def replace_files(folder: Path, files: Mapping[str, bytes | Callable[[Path], None]]) -> None:
    """In order, and only once all are written. A process that has loaded an old one keeps it.

    Each is given by its content, or by a function that writes it.
    """
    partial = {name: folder / f"{name}.partial" for name in files}
    try:
        for name, content in files.items():
            content(partial[name]) if callable(content) else write_file(partial[name], content)
        for name, path in partial.items():
            path.replace(folder / name)
    finally:
        for path in partial.values():
            path.unlink(missing_ok=True)
