"""The `compile` command: rlens-cc's steps, for a command line that may be llc's.

Unlike rlens-cc it lets clang optimise, so that it can hint IR, and C under -ffast-math or -Os.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from rlens_tvm.backends.cpu.clang import clang_command, read_ir
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.backends.llc import BUILD_TIMEOUT, Llc, Look
from rlens_tvm.backends.llc_protocol import Compilation
from rlens_tvm.backends.targets import parse_cpu_target
from rlens_tvm.cc.clang_jobs import back_end_flags, known_flags, list_jobs
from rlens_tvm.cc.command_line import CommandLine
from rlens_tvm.cc.driver import run_front_end, write_output
from rlens_tvm.cc.overwrites import overwritten_input
from rlens_tvm.ir.decisions import STOCK, Advice
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.function import IR_SUFFIXES
from rlens_tvm.policy import one_pass
from rlens_tvm.policy.checkpoint import Checkpoint, find_checkpoint
from rlens_tvm.support.errors import InputError, WorkerError, as_bad_input, quote

_Hinted = tuple[Compilation, dict[str, Any]]  # with its part of a line of --json
# clang's optimiser runs here, so these have done their work before rlens-llc starts.
_FOR_THE_OPTIMISER = (
    *("-O", "-ffast-math", "-ffp-contract=", "-ffinite-math", "-menable-no-", "-fapprox-func"),
    *("-funsafe-math", "-fno-signed-zeros", "-mreassociate", "-freciprocal", "-complex-range"),
    *("-fdenormal", "-fsanitize", "-fno-sanitize", "-fno-assume-sane", "-fopenmp", "-v"),
)


def compile_each(line: CommandLine) -> Iterator[dict[str, Any]]:
    """Writes each source's object, and yields what was done to its functions."""
    request = parse_cpu_target(line.target, "compile builds for CPUs; --target cuda is for tune")
    policy = find_checkpoint(line.policy, ["stock"])
    with closing(Llc(BUILD_TIMEOUT)) as llc:
        target = offline_target(request, llc)
        if policy:
            policy.require_fit(target)
        clang = [*clang_command(target), "-fPIC", *line.flags]
        if not line.sources and subprocess.call(clang):  # --version and the like
            raise InputError("clang failed")
        action, named = "-S" if line.assembly else "-c", ["-o", line.output] if line.output else []
        if lost := overwritten_input([*clang, *map(str, line.sources), action, *named]):
            raise InputError(f"the output would overwrite the source {quote(lost)}")
        back_end = partial(_back_end, llc, target, policy if line.optimizes else None)
        for source in line.sources:
            command, output = [*clang, str(source)], line.output_for(source)
            if line.needs_only_clang(source):
                _by_clang(source, [*command, action, *named])
                continue
            if not (facts := _with_hints(line, source, command, back_end)):
                _by_clang(source, [*command, action, "-o", str(output)])
                facts = {"policy": "clang", "functions": [], "hints": STOCK.to_json()}
            names = {"source": str(source), "output": str(output), "target": target.to_json()}
            yield {"schema": SCHEMA, "status": "ok", **names, "measured": False, **facts}


def _by_clang(source: Path, command: list[str]) -> None:
    if subprocess.call(command):
        raise InputError(f"clang failed on {quote(source)}")


def _with_hints(
    line: CommandLine, source: Path, command: list[str], back_end: Callable[..., _Hinted]
) -> dict[str, Any] | None:
    """Writes the object, unless a flag or a warning needs clang's own back end."""
    jobs, _ = list_jobs([*command, "-c"])
    if len(jobs) != 1 or not (known := known_flags(jobs[0], _FOR_THE_OPTIMISER)):
        return None
    # GNU's assembler does not know the table that clang adds unasked.
    flags = back_end_flags(known) | {"addrsig": "-faddrsig" in known and "-faddrsig" in line.flags}
    output, module, warnings = line.output_for(source), source, b""
    with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
        if source.suffix.lower() not in IR_SUFFIXES:
            module = Path(folder, "out.bc")
            to_ir = *line.dependency_flags(output), "-c", "-emit-llvm", "-o", str(module)
            if not (front := run_front_end([*command, *to_ir])):
                raise InputError(f"clang failed on {quote(source)}")
            warnings = front.stderr
            print(os.fsdecode(front.stdout), end="")  # as with -MF -
        with as_bad_input(f"cannot compile {quote(source)}", WorkerError):
            compiled, facts = back_end(read_ir(module), assembly=line.assembly, flags=flags)
    if compiled.warned and source.is_file():
        return None
    write_output(str(output), compiled.code, warnings)
    return facts


def _back_end(
    llc: Llc, target: Target, policy: Checkpoint | None, module: bytes, **fields: Any
) -> _Hinted:
    (ir, _), spent = llc.read(module, target), dict[str, float]()

    def advisor(function: str, size: int, look: Look) -> Advice:
        assert policy is not None
        start = time.monotonic()
        advice = one_pass.advise(policy, function, size, look)
        spent[function] = time.monotonic() - start
        return advice

    if policy:
        compiled, hints = llc.converse(ir, target, advisor, **fields)
    else:
        compiled, hints = llc.emit(ir, target, **fields), STOCK
    hinted = {advice.function for advice in hints.functions}
    functions = [
        {
            "name": name,
            "hinted": name in hinted,
            "spills": report.code.spills,
            "reloads": report.code.reloads,
            "hot_spills": report.hot_spills,
            "policy_seconds": spent.get(name, 0.0),
        }
        for name, report in sorted(compiled.functions.items())
    ]
    name = f"learned:{policy.fingerprint}" if policy else "stock"
    return compiled, {"policy": name, "functions": functions, "hints": hints.to_json()}
