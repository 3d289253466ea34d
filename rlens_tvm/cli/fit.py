"""python -m rlens_tvm.fit"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rlens_tvm.cli import running as flags


def fit(
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write it; over the shipped model by default."),
    ] = None,
    compiles: Annotated[int, typer.Option(min=36, help="Schedules to compile.")] = 2400,
    workloads: Annotated[int, typer.Option(min=2, help="Workloads to time schedules of.")] = 30,
    seed: flags.Seed = 0,
    target: Annotated[
        Literal["llvm", "cuda"], typer.Option(case_sensitive=False, help="Whose model.")
    ] = "llvm",
) -> int:
    """Rebuild the pressure model on this machine, and print its scores as JSON."""
    from rlens_tvm.backends.cpu.pressure import SHIPPED
    from rlens_tvm.tuning.fitting import fit
    from rlens_tvm.tuning.gpu_fitting import fit_for_gpus
    from rlens_tvm.tuning.options import prepare_folder

    prepare_folder(out := out or SHIPPED)
    on_gpu = target == "cuda"
    flags.print_json(
        fit_for_gpus(out, compiles, seed) if on_gpu else fit(out, compiles, workloads, seed)
    )
    return 0
