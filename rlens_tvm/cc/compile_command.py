"""The run behind the `compile` command."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from rlens_tvm.backends.cpu.clang import clang_command, read_ir
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.backends.llc import BUILD_TIMEOUT, Emitted, Llc, Look
from rlens_tvm.backends.targets import parse_cpu_target
from rlens_tvm.cc.clang_jobs import back_end_flags, known_flags, list_jobs
from rlens_tvm.cc.command_line import CommandLine
from rlens_tvm.cc.overwrites import overwritten_input
from rlens_tvm.ir.decisions import STOCK, Advice
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.function import IR_SUFFIXES
from rlens_tvm.policy import one_pass
from rlens_tvm.policy.checkpoint import Checkpoint, find_checkpoint
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.process import WorkerError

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
        if not line.sources:
            _clang(line, target, None)  # --version and the like
        action, named = "-S" if line.assembly else "-c", ["-o", line.output] if line.output else []
        whole = _command(line, target, None, *map(str, line.sources), action, *named)
        if lost := overwritten_input(whole):
            raise InputError(f"the output would overwrite the source {quote(lost)}")
        for source in line.sources:
            if line.needs_only_clang(source):
                _clang(line, target, source, action, *named)
                continue
            output = line.output_for(source)
            if not (facts := _with_hints(llc, line, target, source, policy)):
                _clang(line, target, source, action, "-o", str(output))
                facts = {"policy": "clang", "functions": [], "hints": STOCK.to_json()}
            names = {"source": str(source), "output": str(output), "target": target.to_json()}
            yield {"schema": SCHEMA, "status": "ok", **names, "measured": False, **facts}


def _with_hints(
    llc: Llc, line: CommandLine, target: Target, source: Path, policy: Checkpoint | None
) -> dict[str, Any] | None:
    """Writes the object, unless a flag or a warning needs clang's own back end."""
    output, said, is_ir = line.output_for(source), b"", source.suffix.lower() in IR_SUFFIXES
    jobs, _ = list_jobs(_command(line, target, source, "-c")) or ([], "")
    if len(jobs) != 1 or not (known := known_flags(jobs[0], _FOR_THE_OPTIMISER)):
        return None
    # GNU's assembler does not know the table that clang adds unasked.
    given = back_end_flags(known) | {"addrsig": "-faddrsig" in known and line.has("-faddrsig")}
    form = {"assembly": line.assembly, "flags": given}
    with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
        module = source
        if not is_ir:
            module = Path(folder, "out.bc")
            flags = *line.dependency_flags(output), "-c", "-emit-llvm", "-o", str(module)
            said = _clang(line, target, source, *flags, hold_warnings=True)
        try:
            ir, _ = llc.read(read_ir(module), target)
            emitted, facts = _back_end(llc, ir, target, form, policy if line.optimizes else None)
        except WorkerError as error:
            raise InputError(f"cannot compile {quote(source)}: {error}") from None
    if emitted.warned and source.is_file():
        return None
    sys.stderr.buffer.write(said)
    _write(output, emitted.code)
    return facts


def _command(line: CommandLine, target: Target, source: Path | None, *more: str) -> list[str]:
    return [*clang_command(target), "-fPIC", *line.flags, *([str(source)] if source else []), *more]


def _clang(
    line: CommandLine, target: Target, source: Path | None, *more: str, hold_warnings: bool = False
) -> bytes:
    """Its errors go to stderr as they are, and so do its warnings unless they are returned."""
    stderr = subprocess.PIPE if hold_warnings else None
    done = subprocess.run(_command(line, target, source, *more), stderr=stderr, check=False)
    if done.returncode:
        sys.stderr.buffer.write(done.stderr or b"")
        raise InputError(f"clang failed on {quote(source)}" if source else "clang failed")
    return done.stderr


def _back_end(
    llc: Llc, ir: str, target: Target, form: dict[str, Any], policy: Checkpoint | None
) -> tuple[Emitted, dict[str, Any]]:
    spent: dict[str, float] = {}

    def advisor(function: str, size: int, look: Look) -> Advice:
        assert policy is not None
        start = time.monotonic()
        advice = one_pass.advise(policy, function, size, look)
        spent[function] = time.monotonic() - start
        return advice

    if policy:
        emitted, hints = llc.converse(ir, target, advisor, **form)
    else:
        emitted, hints = llc.emit(ir, target, **form), STOCK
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
        for name, report in sorted(emitted.functions.items())
    ]
    name = f"learned:{policy.fingerprint}" if policy else "stock"
    return emitted, {"policy": name, "functions": functions, "hints": hints.to_json()}


def _write(output: Path, code: bytes) -> None:
    try:
        if str(output) == "-":
            sys.stdout.buffer.write(code)
        else:
            output.write_bytes(code)
    except OSError as error:
        raise InputError(f"cannot write {quote(output)}: {error.strerror}") from None
