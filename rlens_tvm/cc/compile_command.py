"""The `compile` command: a front to rlens-cc's driver, which also takes IR and says what it did."""

import subprocess
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from rlens_tvm.backends.cpu.clang import clang_command, read_ir
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.backends.llc import Llc
from rlens_tvm.backends.llc_protocol import Compilation, encode
from rlens_tvm.backends.targets import parse_cpu_target
from rlens_tvm.cc.clang_jobs import as_ours, list_jobs
from rlens_tvm.cc.command_line import CommandLine
from rlens_tvm.cc.driver import Driver, write_output
from rlens_tvm.cc.main import is_clangs
from rlens_tvm.cc.objects import Objects
from rlens_tvm.cc.one_compile import Advised, compile_with_policy
from rlens_tvm.cc.overwrites import overwritten_input
from rlens_tvm.ir.decisions import STOCK
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.ops.function import IR_SUFFIXES
from rlens_tvm.policy.checkpoint import find_checkpoint
from rlens_tvm.support.errors import InputError, WorkerError, as_bad_input, quote


def compile_each(line: CommandLine) -> Iterator[dict[str, Any]]:
    """Writes each source's object, and yields what was done to its functions."""
    request = parse_cpu_target(line.target, "compile builds for CPUs; --target cuda is for tune")
    with closing(Llc()) as llc:
        target = offline_target(request, llc)
    policy = name = "stock"
    if (checkpoint := find_checkpoint(line.policy, ["stock"])) and line.optimizes:
        checkpoint.require_fit(target)
        policy, name = line.policy, f"learned:{checkpoint.fingerprint}"
    # GNU's assembler does not know the table that clang adds unasked.
    clang = [*clang_command(target), "-fPIC", *["-fno-addrsig"] * line.assembly, *line.flags]
    if not line.sources and subprocess.call(clang):  # --version and the like
        raise InputError("clang failed")
    clang += ["-S" if line.assembly else "-c", *(["-o", line.output] if line.output else [])]
    if lost := overwritten_input([*clang, *map(str, line.sources)]):
        raise InputError(f"the output would overwrite the source {quote(lost)}")
    for source in line.sources:
        advised = _compile(source, [*clang, str(source)], policy)
        if not line.needs_only_clang(source):
            paths = {"source": str(source), "output": str(line.output_for(source))}
            row = {"schema": SCHEMA, "status": "ok", **paths, "target": target.to_json()}
            yield row | {"measured": False} | _described(advised, name)


def _compile(source: Path, command: list[str], policy: str) -> Advised | None:
    """None if clang's own back end made the output."""
    done: list[Advised] = []

    def back_end(request: dict[str, Any]) -> Compilation:
        done.append(compile_with_policy(policy, request, thorough=True))
        return done[-1].compiled

    status = None
    if source.suffix.lower() not in IR_SUFFIXES:
        status = None if is_clangs(command) else Driver(Objects(back_end)).run(command)
    # IR meets no front end and no optimiser, so the level is only the back end's.
    elif (jobs := list_jobs([*command, "-O3"])[0]) and (own := as_ours(jobs[0], ("ir",))):
        with as_bad_input(f"cannot compile {quote(source)}", WorkerError):
            compiled = back_end(own.request | {"bitcode": encode(read_ir(source))})
        if not compiled.warned:
            write_output(own.output, compiled.code)
            status = 0
    if subprocess.call(command) if status is None else status:
        raise InputError(f"clang failed on {quote(source)}")
    return next((each for each in done if not each.compiled.warned), None)


def _described(advised: Advised | None, policy: str) -> dict[str, Any]:
    if advised is None:
        return {"policy": "clang", "functions": [], "hints": STOCK.to_json()}
    hints = advised.hints or STOCK
    functions = [
        {
            "name": name,
            "hinted": any(advice.function == name for advice in hints.functions),
            "spills": report.code.spills,
            "reloads": report.code.reloads,
            "hot_spills": report.hot_spills,
            "policy_seconds": advised.seconds.get(name, 0.0),
        }
        for name, report in sorted(advised.compiled.functions.items())
    ]
    return {"policy": policy, "functions": functions, "hints": hints.to_json()}
