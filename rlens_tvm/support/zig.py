"""Runs one of the tools in Zig's package, such as clang or lld, for the file that it makes."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rlens_tvm.support.errors import FarmError, InputError, quote
from rlens_tvm.support.files import write_file

OUT = "<out>"  # in a command, stands for that file


class ToolFailed(FarmError):
    def __init__(self, tool: str, folder: Path, said: str) -> None:
        super().__init__(f"zig {tool} failed in {quote(folder)}: {said}")
        self.said = said


@contextmanager
def made_by(
    command: Sequence[str],
    files: Mapping[str, bytes],
    cwd: Path | None = None,
    timeout: float | None = None,
) -> Iterator[Path]:
    """The tool writes in a private folder with those files, and starts there or in `cwd`."""
    with tempfile.TemporaryDirectory(prefix="rlens-") as name:
        folder, out = Path(name), Path(name, "out.o")
        for file, content in files.items():
            write_file(folder / file, content)
        words = [out if word == OUT else word for word in command]
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), name)
        done = subprocess.run(
            words,
            cwd=cwd or folder,
            env=os.environ | caches,
            input=b"",
            capture_output=True,
            timeout=timeout,
        )
        if done.returncode == -signal.SIGXFSZ:
            raise InputError(f"zig {command[1]} cannot write in {quote(folder)}: File too large")
        if done.returncode or not out.exists():
            ending = signal.strsignal(-done.returncode) if done.returncode < 0 else None
            said = done.stderr.decode(errors="replace").strip() or ending or "it wrote nothing"
            raise ToolFailed(command[1], folder, said)
        yield out
