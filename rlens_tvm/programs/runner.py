"""One trial of a whole program: compile what changed, link, and run it in pairs on a device."""

import json
import os
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

from rlens_tvm.backends.llc_protocol import Compilation, compile_once
from rlens_tvm.cc.hints_file import ProgramHints
from rlens_tvm.farm.binaries import usable_cores
from rlens_tvm.farm.bundle import ARM_LIBRARIES
from rlens_tvm.farm.commands import Files, Runs, run_command
from rlens_tvm.farm.pool import Pool
from rlens_tvm.ir.timing import Clock, Failure, Fault, Round, Timing
from rlens_tvm.ops.program import Program
from rlens_tvm.programs.project import LIBRARIES, Project
from rlens_tvm.support.errors import InputError, WorkerError, quote

CORES = usable_cores()
SHORTEST_SECONDS = 0.004  # starting a shell and a program takes one or two milliseconds
REQUEST_SECONDS = 2.0  # of runs in one request, unless a single pair takes longer
_UNDER_QEMU = f"""#!/bin/sh
command -v qemu-aarch64 >/dev/null && exec qemu-aarch64 -L {ARM_LIBRARIES} "$0.elf" "$@"
exec "$0.elf" "$@"
""".encode()


class ProgramRunner:
    """Every run's exit status and stdout must be those of the program as its build left it."""

    def __init__(
        self, program: Program, project: Project, pool: Pool, threads: int, timeout: float
    ) -> None:
        self.program, self.project, self.pool = program, project, pool
        self._threads, self._timeout = threads, timeout
        self._compile = lru_cache(4 * len(project.units) + 8 * CORES)(self._compile_once)
        self.stock, self.seconds = self.files(project.as_built), 0.0
        self._expected = {
            run: self._examine(run) for run in (program.other_run, program.run) if run
        }
        began = time.monotonic()
        try:
            relinked, self.link_seconds = self.link({}), time.monotonic() - began
            if isinstance(again := self.run([relinked]), Failure):
                raise WorkerError(again.reason)
        except WorkerError as error:
            raise InputError(
                f"{quote(program.name)} cannot be linked again as it was: {error}"
            ) from None

    def compile(self, fields: Mapping[str, Mapping[str, Any]]) -> dict[str, Compilation]:
        """Each of those units with more fields in its request. Raises WorkerError."""
        done = self.compile_all([fields])[0]
        for each in done.values():
            if isinstance(each, WorkerError):
                raise each
        return done  # type: ignore[return-value]

    def compile_all(
        self, batch: Iterable[Mapping[str, Mapping[str, Any]]]
    ) -> list[dict[str, Compilation | WorkerError]]:
        """On all cores, and over before it returns, so that nothing is compiled beside a timing."""
        keys = [{unit: (unit, json.dumps(own)) for unit, own in each.items()} for each in batch]
        distinct = sorted({key for each in keys for key in each.values()}, key=lambda k: -len(k[1]))
        threads = ThreadPoolExecutor(CORES)
        try:
            done = dict(zip(distinct, threads.map(self._compile, distinct), strict=True))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return [{unit: done[key] for unit, key in each.items()} for each in keys]

    def requests(
        self, hints: ProgramHints, only: Mapping[str, list[str]] | None = None
    ) -> dict[str, dict[str, Any]]:
        """With `only`, a draft: each unit's other functions are left as traps, to save time."""
        advice = {
            name: hints.request_for(unit.file, {(s.file, s.name) for s in unit.sources})
            for name, unit in self.project.units.items()
        }
        return {
            name: own | {"optimize": True} | ({"only": only[name]} if only else {})
            for name, own in advice.items()
            if own and (not only or name in only)
        }

    def link(self, compiled: Mapping[str, Compilation], padding: int = 0) -> Files:
        objects = {unit: each.code for unit, each in compiled.items()}
        return self.files(self.project.link(objects, padding))

    def files(self, products: Mapping[str, bytes]) -> Files:
        """An emulated device is a single process, which cannot start another of its kind."""
        contents = dict(products)
        for name in products if self.pool.device.emulated else ():
            if ".so" not in os.path.basename(name):
                contents |= {name: _UNDER_QEMU, f"{name}.elf": products[name]}
        return Files(contents)

    def time(
        self,
        own: Files,
        baseline: Files,
        pairs: int,
        command: str = "",
        *,
        any_output: bool = False,
    ) -> Timing | Failure:
        rounds, device = list[Round](), ""
        while len(rounds) < pairs:
            count = max(1, min(pairs - len(rounds), int(REQUEST_SECONDS / (2 * self.seconds))))
            # A single pair has no second half to reverse its order in.
            sides = [baseline, own] if count == 1 and len(rounds) % 2 else [own, baseline]
            if isinstance(done := self.run(sides, count, command, any_output=any_output), Failure):
                return done
            times = [[r.nanoseconds / 1e9 for r in done.runs if r.side == side] for side in (0, 1)]
            device = done.device
            ours, theirs = times if sides[0] is own else times[::-1]
            rounds += (Round(a, None, b, None) for a, b in zip(ours, theirs, strict=True))
        return Timing(tuple(rounds), Clock.ELAPSED, device)

    def run(
        self,
        sides: Sequence[Files],
        rounds: int = 1,
        command: str = "",
        counters: int = 0,
        *,
        any_output: bool = False,
    ) -> Runs | Failure:
        command = command or self.program.run
        if isinstance(done := self._run(command, sides, rounds, counters), Failure):
            return done
        status, digest = self._expected[command]
        for run in done.runs:
            if run.status != status:
                return Failure(Fault.WRONG, f"it {_ending(run.status)}, unlike the stock build")
            if run.digest != digest and not any_output:
                return Failure(Fault.WRONG, "its output differs from the stock build's")
        return done

    def _run(
        self, command: str, sides: Sequence[Files], rounds: int, counters: int = 0
    ) -> Runs | Failure:
        if any(name.startswith(LIBRARIES) for name in self.project.as_built):
            path = f'"$PWD/{LIBRARIES}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'
            command = f"export LD_LIBRARY_PATH={path}\n{command}"
        timeout = self._timeout * (10 if counters else 1) + REQUEST_SECONDS * (rounds > 1)
        both = [(self.project.data, side) for side in sides]
        limits: dict[str, Any] = {"threads": self._threads, "timeout": timeout}
        return run_command(self.pool, command, both, rounds=rounds, counters=counters, **limits)

    def _examine(self, command: str) -> tuple[int, int]:
        """The stock build's exit status and output, if they are fit to tune by."""
        what, runs = f"{quote(command)} of {quote(self.program.name)}", []
        for _ in range(3):
            if isinstance(done := self._run(command, [self.stock], 1), Failure):
                raise InputError(f"{what} failed: {done.reason}")
            runs += done.runs
            said, status = f": {done.said}" * bool(done.said), runs[-1].status
            if status < 0 or status >= 126:  # the shell's own ways to say that
                raise InputError(f"{what} {_ending(status)}{said}")
        if len({(run.status, run.digest) for run in runs}) > 1:
            raise InputError(
                f"the output of {what} differs from run to run, so no build can be checked; "
                "keep times, addresses and unseeded random numbers off its stdout"
            )
        self.seconds = min(run.nanoseconds for run in runs) / 1e9
        if self.seconds < SHORTEST_SECONDS:
            raise InputError(
                f"{what} is too short to time: it {_ending(status)} in {self.seconds * 1e3:.1f} ms"
                f"{said}; give it work for 20 ms or more"
            )
        return status, runs[0].digest

    def _compile_once(self, key: tuple[str, str]) -> Compilation | WorkerError:
        unit, fields = key
        request = self.project.units[unit].request | json.loads(fields)
        try:
            return compile_once(request, self._timeout)
        except WorkerError as error:
            return error


def _ending(status: int) -> str:
    if status < 0 or 128 < status < 128 + signal.NSIG:
        return f"crashed ({signal.strsignal(abs(status) % 128)})"
    return f"ended with status {status}"
