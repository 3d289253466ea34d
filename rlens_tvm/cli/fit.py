"""python -m rlens_tvm.fit"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rlens_tvm.cli.command import print_json, with_flags
from rlens_tvm.config.options import Options, prepare_folder


@with_flags(Options, "seed")
def fit(
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write it; over the shipped model by default."),
    ] = None,
    compiles: Annotated[int, typer.Option(min=36, help="Schedules to compile.")] = 2400,
    workloads: Annotated[int, typer.Option(min=2, help="Workloads to time schedules of.")] = 30,
    target: Annotated[
        Literal["llvm", "cuda"], typer.Option(case_sensitive=False, help="Whose model.")
    ] = "llvm",
    *,
    options: Options,
) -> int:
    """Rebuild the pressure model on this machine, and print its scores as JSON."""
    from rlens_tvm.backends.pressure import SHIPPED
    from rlens_tvm.learn.cpu_fit import fit_for_cpus
    from rlens_tvm.learn.gpu_fit import fit_for_gpus

    prepare_folder(out := out or SHIPPED)
    fitter = {"llvm": fit_for_cpus, "cuda": fit_for_gpus}[target]
    print_json(fitter(out, compiles, workloads, options.seed))
    return 0
