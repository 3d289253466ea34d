"""rlens-tvm COMMAND, and python -m rlens_tvm.COMMAND"""

from rlens_tvm.cli import (
    bench,
    compile,
    devices,
    evaluate,
    export,
    fit,
    merge,
    report,
    study,
    train,
    tune,
)
from rlens_tvm.cli.command import Commands, Group, run

COMMANDS: Commands = {
    "tune": tune.tune,
    "compile": compile.compile,
    "train": train.train,
    "evaluate": evaluate.evaluate,
    "study": study.study,
    "export": export.export,
    "devices": Group("Run and examine a farm.", devices.COMMANDS),
    "merge": merge.merge,
    "bench": bench.bench,
    "report": report.report,
    "fit": fit.fit,
}


def main(name: str | None = None) -> None:
    if name is None:
        run(COMMANDS, "rlens-tvm")
    only = COMMANDS[name]
    run(only.commands if isinstance(only, Group) else {name: only}, f"python -m rlens_tvm.{name}")
