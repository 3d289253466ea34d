"""python -m rlens_tvm.bench"""

from functools import partial
from typing import Annotated

from typer import Argument, Option

from rlens_tvm.cli.command import Json, print_json, with_flags
from rlens_tvm.config.options import SEARCH, Options, TuneOptions
from rlens_tvm.support.errors import InputError


@with_flags(TuneOptions, f"{SEARCH} trials out arch fast_math shape dim precision")
def bench(
    suites: Annotated[
        list[str] | None,
        Argument(help="Suites, specs, programs or .onnx models; the shipped suites by default."),
    ] = None,
    *,
    metaschedule: Annotated[
        bool, Option("--metaschedule", help="Also race TVM's tuner; minutes a row.")
    ] = False,
    at: Annotated[
        list[str] | None,
        Option(metavar="NAME=N,…", help="Time a model at these sizes; repeat for more rows."),
    ] = None,
    as_json: Json = False,
    options: Options,
) -> int:
    """Tune kernels, then time them against every installed library, interleaved."""
    from rlens_tvm.api import read_workloads
    from rlens_tvm.backends.catalog import backend_of
    from rlens_tvm.backends.targets import parse_target
    from rlens_tvm.bench.kernels import bench_each
    from rlens_tvm.bench.programs import bench_programs, means
    from rlens_tvm.bench.summary import summarise
    from rlens_tvm.config.entries import split_programs
    from rlens_tvm.config.suites import models_among
    from rlens_tvm.views.tables import print_bench, print_model_bench, print_program_bench

    if suites and models_among(suites):
        from rlens_tvm.bench.models import bench_models

        for row in bench_models(suites, options, at or [""]):
            (print_json if as_json else print_model_bench)(row)
        return 0
    if at:
        raise InputError("--at is for models")
    options, rows = Options.checked(**options.model_dump()), []  # only a model takes --budget 0
    entries = read_workloads(suites or [], options, backend_of(parse_target(options.target)).suites)
    programs, kernels = split_programs(entries)
    if programs and metaschedule:
        raise InputError("--metaschedule is for kernels")
    if programs and kernels:
        raise InputError("give programs and kernels to bench in two runs")
    bench_all = bench_programs if programs else partial(bench_each, metaschedule=metaschedule)
    try:
        for row in bench_all(entries, options):
            rows.append(row)
            if as_json:
                print_json(row)
    finally:
        if rows and programs:
            print_json(means(rows)) if as_json else print_program_bench([*rows, means(rows)])
        elif rows and not as_json:
            print_bench(rows, summarise(rows))
    return 0
