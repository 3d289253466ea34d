"""python -m rlens_tvm.evaluate"""

from typing import Annotated

from typer import Argument, Option

from rlens_tvm.cli.command import Json, print_json, with_flags
from rlens_tvm.config.options import DEVICE, Options


@with_flags(Options, f"{DEVICE} trials db", trials=1)
def evaluate(
    config: Annotated[
        list[str] | None, Argument(help="Config files or suites; the test families by default.")
    ] = None,
    policy: Annotated[
        list[str] | None, Option(metavar="NAME", help="A policy to score; repeat for more.")
    ] = None,
    e: Annotated[int, Option("-e", min=1, max=1000, help="Runs, each with the next seed.")] = 1,
    as_json: Json = False,
    *,
    options: Options,
) -> int:
    """Score hint policies against stock LLVM, with each schedule fixed. 1 trial is one compile."""
    from rlens_tvm.api import read_workloads
    from rlens_tvm.learn.evaluation import evaluate_each
    from rlens_tvm.views.study import summarise
    from rlens_tvm.views.tables import print_scores

    rows = []
    entries = read_workloads(config or [], options, ["corpus/test.toml"])
    for row in evaluate_each(entries, options, policy or ["learned"], e):
        rows.append(row)
        if as_json:
            print_json(row)
    if as_json:
        for group in summarise(rows):
            print_json(group)
    else:
        print_scores(summarise(rows, distinct=True))
    return 0
