"""Writes that say which file failed."""

from pathlib import Path

from rlens_tvm.support.errors import InputError, quote


def write_file(path: Path, content: bytes | bytearray) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {quote(path)}: {error.strerror}") from None


def replace_files(folder: Path, files: dict[str, bytes]) -> None:
    """In order, and only once all are written. A process that has loaded an old one keeps it."""
    partial = {name: folder / f"{name}.partial" for name in files}
    try:
        for name, content in files.items():
            write_file(partial[name], content)
        for name, path in partial.items():
            path.replace(folder / name)
    finally:
        for path in partial.values():
            path.unlink(missing_ok=True)
