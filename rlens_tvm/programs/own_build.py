"""Runs a program's own build in a copy of its folder, and finds the files that a device needs."""

import contextlib
import glob
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlens_tvm.ops.program import Program
from rlens_tvm.programs.copies import FolderCopy, is_plain
from rlens_tvm.programs.debian import source_package
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.process import python_path
from rlens_tvm.support.toolchain import ZIG

MAX_FILES_BYTES = 256 << 20
_CAUSE = "error:|ERROR:|CMake Error|undefined reference"
_OURS = "RLENS_HINTS", "RLENS_POLICY", "RLENS_RECORD"


def write_compilers(folder: Path, c: list[str], cxx: list[str], last: str = "") -> dict[str, str]:
    """Commands of one word, which any build system takes. `last` follows the build's own flags."""
    folder.mkdir(parents=True)
    scripts = {"rlens-cc": (c, last), "rlens-c++": (cxx, last)}
    scripts |= {f"rlens-llvm-{tool}": ([ZIG, tool], "") for tool in ("ar", "ranlib")}
    for name, (command, end) in scripts.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@" {end}\n')
        (folder / name).chmod(0o755)
    path = f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    start = f"{folder}/" * is_plain(folder)  # builds split $CC into words
    return {"CC": f"{start}rlens-cc", "CXX": f"{start}rlens-c++", "PATH": path}


def our_compilers(folder: Path, last: str = "") -> dict[str, str]:
    """This copy of rlens-cc, whether or not it is installed or on the path."""
    start = "import sys; sys.path[:0] = {!r}; sys.argv[0] = 'rlens-cc'; import {} as cc; cc.{}()"
    path = list(filter(None, python_path().split(os.pathsep)))
    c, cxx = (
        [sys.executable, "-P", "-c", start.format(path, "rlens_tvm.cc.main", main)]
        for main in ("main_c", "main_cxx")
    )
    return write_compilers(folder, c, cxx, last)


def build_copy(program: Program, copy: Path, variables: Mapping[str, str]) -> None:
    own = FolderCopy(program.folder, copy)
    try:
        if program.debian:
            FolderCopy(source_package(program.debian), copy).make()
        own.make()
    except (OSError, RecursionError) as error:
        raise InputError(f"cannot copy {quote(program.folder)}: {quote(error)}") from None
    environment = {name: value for name, value in os.environ.items() if name not in _OURS}
    with (
        subprocess.Popen(
            ["/bin/sh", "-c", own.relocated(program.build)],
            cwd=copy,
            env={**environment, **variables},
            stdin=subprocess.DEVNULL,
            stdout=(log := copy.with_suffix(".log").open("w+", errors="replace")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as build,
        log,
    ):
        try:
            status = build.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(build.pid, signal.SIGKILL)
        log.seek(0)
        lines = log.read().strip().splitlines() or ["it said nothing"]
    if status:
        causes = (line for line in lines if re.search(_CAUSE, line))
        raise InputError(
            f"the build of {quote(program.name)} failed with status {status}: "
            + next(causes, lines[-1])[-400:]
        )


def needed_files(program: Program, copy: Path) -> dict[str, bytes]:
    """By relative path. A folder's ends in a slash."""
    paths = []
    for name in program.files or _named_in(f"{program.run}\n{program.other_run}"):
        if inside := not os.path.normpath(name).startswith(("/", "../")) and name != "..":
            found = [name] if os.path.exists(copy / name) else glob.glob(name, root_dir=copy)
            paths += [copy / each for each in found]
        if program.files and not (inside and found):
            raise InputError(
                f"the build of {quote(program.name)} leaves no {quote(name)} in its folder"
            )
    paths += [inner for path in paths if path.is_dir() for inner in _all_under(path)]
    if sum(path.stat().st_size for path in set(paths) if path.is_file()) > MAX_FILES_BYTES:
        limit = MAX_FILES_BYTES >> 20
        raise InputError(f"the files of {quote(program.name)} are over the limit of {limit} MiB")
    return {
        os.path.relpath(path, copy) + "/" * path.is_dir(): path.read_bytes()
        if path.is_file()
        else b""
        for path in paths
        if path.is_file() or path.is_dir()
    }


def _all_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Through links too, but not round a loop of them."""
    if (real := folder.resolve()) not in above:
        for path in sorted(folder.iterdir()):
            yield path
            if path.is_dir():
                yield from _all_under(path, (*above, real))


def _named_in(command: str) -> list[str]:
    words = shlex.shlex(command, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    try:
        return [part for word in words for part in (word, word.partition("=")[2]) if part]
    except ValueError as error:
        raise InputError(f"cannot read the command {quote(command.strip())}: {error}") from None
