"""python -m rlens_tvm.tune"""

from pathlib import Path
from typing import Annotated

import typer

from rlens_tvm.cli import running as flags


def tune(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(help="Specs such as matmul:M=128,N=768,K=768, suites, or models."),
    ] = None,
    budget: flags.Budget = None,
    trials: flags.Trials = None,
    policy: flags.Policy = "learned",
    schedule: flags.Schedule = None,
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
    require_gpu: Annotated[
        bool, typer.Option("--require-gpu", help="With no GPU, exit 3 instead of only compiling.")
    ] = False,
    fast_math: flags.FastMath = False,
    input: flags.Inputs = None,
    output: flags.Outputs = None,
    shape: flags.Shapes = None,
    as_json: flags.Json = False,
) -> int:
    """Tune kernels, or a small default set, and write each as an artifact."""
    given = {
        name: value for name, value in locals().items() if name not in ("workloads", "as_json")
    }
    from rlens_tvm.tuning.options import Options
    from rlens_tvm.tuning.running import read_workloads, tune_each

    options = Options.checked(**given)
    return flags.show_results(tune_each(read_workloads(workloads or [], options), options), as_json)
