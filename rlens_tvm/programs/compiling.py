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
from rlens_tvm.backends.llc import Emitted, Llc, Look
from rlens_tvm.backends.targets import parse_cpu_target
from rlens_tvm.ir.decisions import STOCK, Advice
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.function import IR_SUFFIXES
from rlens_tvm.policy import one_pass
from rlens_tvm.policy.checkpoint import Checkpoint, find_checkpoint
from rlens_tvm.programs.command_line import CommandLine
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.process import WorkerError

_PATIENCE = 3600.0  # a build would rather wait than fail


def compile_each(line: CommandLine) -> Iterator[dict[str, Any]]:
    """Writes each source's object, and yields what was done to its functions."""
    request = parse_cpu_target(line.target, "compile builds for CPUs; --target cuda is for tune")
    policy = find_checkpoint(line.policy, ["stock"])
    with closing(Llc(_PATIENCE)) as llc:
        target = offline_target(request, llc)
        if policy:
            policy.require_fit(target)
        if not line.sources:
            _clang(line, target, None)  # --version and the like
        for source in line.sources:
            if line.needs_only_clang(source):
                named = ["-o", line.output] if line.output else []
                _clang(line, target, source, "-S" if line.assembly else "-c", *named)
                continue
            output = line.output_for(source)
            try:
                ir, _ = llc.read(_front_end(line, target, source, output), target)
                emitted, facts = _back_end(
                    llc, ir, target, line, policy if line.optimizes else None
                )
            except WorkerError as error:
                raise InputError(f"cannot compile {quote(source)}: {error}") from None
            _write(output, emitted.code)
            names = {"source": str(source), "output": str(output), "target": target.to_json()}
            yield {"schema": SCHEMA, "status": "ok", **names, "measured": False, **facts}


def _front_end(line: CommandLine, target: Target, source: Path, output: Path) -> bytes:
    if source.suffix.lower() in IR_SUFFIXES:
        return read_ir(source)
    with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
        module = Path(folder, "out.bc")
        flags = *line.dependency_flags(output), "-c", "-emit-llvm", "-o", str(module)
        _clang(line, target, source, *flags)
        return read_ir(module)


def _clang(line: CommandLine, target: Target, source: Path | None, *more: str) -> None:
    """Its warnings and errors go to stderr as they are."""
    command = [
        *clang_command(target),
        *line.flags,
        "-fPIC",
        *([str(source)] if source else []),
        *more,
    ]
    if subprocess.run(command, check=False).returncode:
        raise InputError(f"clang failed on {quote(source)}" if source else "clang failed")


def _back_end(
    llc: Llc, ir: str, target: Target, line: CommandLine, policy: Checkpoint | None
) -> tuple[Emitted, dict[str, Any]]:
    spent: dict[str, float] = {}

    def advisor(function: str, size: int, look: Look) -> Advice:
        assert policy is not None
        start = time.monotonic()
        advice = one_pass.advise(policy.weights, function, size, look)
        spent[function] = time.monotonic() - start
        return advice

    form: dict[str, Any] = {
        "assembly": line.assembly,
        "sections": line.has("-ffunction-sections", "-fdata-sections"),
    }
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
