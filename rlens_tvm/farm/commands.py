"""The host's side of native/harness/program.c: run a shell command among some files."""

import hashlib
import io
import tarfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from rlens_tvm.farm.harness import run_request
from rlens_tvm.farm.pool import Pool
from rlens_tvm.farm.request import Mode, Request, without_kernels
from rlens_tvm.ir.timing import Failure
from rlens_tvm.support.errors import FarmError, quote


class Files:
    """Contents by relative path. A device is sent them once."""

    def __init__(self, contents: Mapping[str, bytes]) -> None:
        self.contents = contents

    @cached_property
    def packed(self) -> bytes:
        with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
            for path, content in self.contents.items():
                entry = tarfile.TarInfo(path.rstrip("/"))
                entry.size, entry.mode = len(content), 0o755
                entry.type = tarfile.DIRTYPE if path.endswith("/") else tarfile.REGTYPE
                archive.addfile(entry, io.BytesIO(content))
        return stream.getvalue()

    @cached_property
    def name(self) -> str:
        return hashlib.sha256(self.packed).hexdigest()[:24]


class Run(NamedTuple):
    side: int
    nanoseconds: int
    status: int  # minus the signal that ended it, if one did
    digest: int  # of its stdout


class Runs(NamedTuple):
    runs: list[Run]
    said: str  # the last line of the last run's stderr
    counts: list[int]
    device: str


def run_command(
    pool: Pool,
    command: str,
    sides: Sequence[Sequence[Files]],
    *,
    rounds: int,
    threads: int,
    timeout: float,
    counters: int = 0,
) -> Runs | Failure:
    """One side, or two in ABBA order. Every run meets a fresh copy of its side's files."""
    clear = "rm -rf program && mkdir program"
    set_up = [
        " && ".join([clear, *(f"tar -xmf {files.name}.tar -C program" for files in side)])
        for side in sides
    ]
    uploads = {f"{files.name}.tar": files.packed for side in sides for files in side}
    content = without_kernels(Mode.PROGRAM, timeout, threads, rounds, counters)
    content += "\0".join([command, *set_up, "", ""]).encode()
    answer = run_request(
        pool, Request(content, uploads, timeout, command * (len(sides) > 1)), timeout
    )
    if isinstance(answer, Failure):
        return answer
    reply = answer.reply
    said = (bytes.fromhex(reply["said"]).decode(errors="replace").strip().splitlines() or [""])[-1]
    if not reply["prepared"]:
        raise FarmError(f"{quote(pool.key)} cannot unpack the program's files: {said}")
    return Runs([Run(*run) for run in reply["runs"]], said, reply["counts"], str(answer.address))
