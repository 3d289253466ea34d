"""python -m rlens_tvm.bench"""

from pathlib import Path
from typing import Annotated

import typer

from rlens_tvm.cli import running as flags


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(help="Suites, specs or .onnx models; the shipped suites by default."),
    ] = None,
    budget: flags.Budget = None,
    trials: flags.Trials = None,
    policy: flags.Policy = "learned",
    out: flags.Out = Path("rlens-out"),
    target: flags.Target = "llvm",
    tracker: flags.Tracker = None,
    key: flags.Keys = None,
    db: flags.Db = None,
    threads: flags.Threads = 1,
    seed: flags.Seed = 0,
    timeout: flags.Timeout = 60.0,
    wait: flags.Wait = 60.0,
    winograd: flags.Winograd = True,
    arch: flags.Arch = None,
    fast_math: flags.FastMath = False,
    shape: flags.Shapes = None,
    metaschedule: Annotated[
        bool, typer.Option("--metaschedule", help="Also race TVM's tuner; minutes a row.")
    ] = False,
    as_json: flags.Json = False,
) -> int:
    """Tune kernels, then time them against every installed library, interleaved."""
    given = {
        name: value
        for name, value in locals().items()
        if name not in ("suites", "metaschedule", "as_json")
    }
    from rlens_tvm.backends.targets import parse_target
    from rlens_tvm.bench.kernels import bench_each
    from rlens_tvm.bench.summary import summarise
    from rlens_tvm.tuning.options import ModelOptions, Options
    from rlens_tvm.tuning.running import read_workloads
    from rlens_tvm.tuning.suite import models_among
    from rlens_tvm.views.tables import print_bench, print_model_bench

    if suites and models_among(suites):
        from rlens_tvm.bench.models import bench_models

        for row in bench_models(suites, ModelOptions.checked(**given)):
            (flags.print_json if as_json else print_model_bench)(row)
        return 0
    options, rows = Options.checked(**given), []
    shipped = ["cuda.txt"] if parse_target(target).cuda else ["matmul.txt", "conv2d.txt"]
    entries = read_workloads(suites or [], options, shipped)
    try:
        for row in bench_each(entries, options, metaschedule=metaschedule):
            rows.append(row)
            if as_json:
                flags.print_json(row)
    finally:
        if rows and not as_json:
            print_bench(rows, summarise(rows))
    return 0
