"""python -m rlens_tvm.tune"""

from typing import Annotated

from typer import Argument

from rlens_tvm.cli.command import Json, show_results, with_flags
from rlens_tvm.config.options import TUNE, Options, TuneOptions


@with_flags(TuneOptions, TUNE)
def tune(
    workloads: Annotated[
        list[str] | None,
        Argument(
            help="Specs such as matmul:M=128,N=768,K=768, suites, models, or MetaSchedule folders."
        ),
    ] = None,
    *,
    as_json: Json = False,
    options: Options,
) -> int:
    """Tune kernels, or a small default set, and write each as an artifact."""
    from rlens_tvm.api import read_workloads
    from rlens_tvm.search.tuner import tune_each

    return show_results(tune_each(read_workloads(workloads or [], options), options), as_json)
