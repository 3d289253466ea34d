"""python -m rlens_tvm.evaluate"""

from typing import Annotated

from typer import Argument, Option

from rlens_tvm.cli import running as flags


def evaluate(
    config: Annotated[
        list[str] | None, Argument(help="Config files or suites; the test families by default.")
    ] = None,
    policy: Annotated[
        list[str] | None, Option(metavar="NAME", help="A policy to score; repeat for more.")
    ] = None,
    trials: Annotated[int, Option(metavar="N", help="Measured trials; 1 is one compile.")] = 1,
    e: Annotated[int, Option("-e", min=1, max=1000, help="Runs, each with the next seed.")] = 1,
    target: flags.Target = "llvm",
    tracker: flags.Tracker = None,
    key: flags.Keys = None,
    threads: flags.Threads = 1,
    seed: flags.Seed = 0,
    timeout: flags.Timeout = 60.0,
    wait: flags.Wait = 60.0,
    as_json: flags.Json = False,
) -> int:
    """Score hint policies against stock LLVM, with each kernel's schedule fixed."""
    given = {k: v for k, v in locals().items() if k not in ("config", "policy", "e", "as_json")}
    from rlens_tvm.bench.evaluation import evaluate_each, summarise
    from rlens_tvm.tuning.options import Options
    from rlens_tvm.tuning.running import read_workloads
    from rlens_tvm.views.tables import print_scores

    options, rows = Options.checked(**given), []
    entries = read_workloads(config or [], options, ["corpus/test.toml"])
    for row in evaluate_each(entries, options, policy or ["learned"], e):
        rows.append(row)
        if as_json:
            flags.print_json(row)
    if as_json:
        for group in summarise(rows):
            flags.print_json(group)
    else:
        print_scores(summarise(rows))
    return 0
