"""python -m rlens_tvm.study"""

from typing import Annotated

from typer import Argument, Option

from rlens_tvm.cli.command import with_flags
from rlens_tvm.config.options import TRAIN, TrainingOptions


@with_flags(TrainingOptions, f"{TRAIN} trials", e=3, n=12, b=32, trials=8, exp_name="study")
def study(
    config: Annotated[
        list[str] | None, Argument(help="What to train on; the training families by default.")
    ] = None,
    test: Annotated[
        list[str] | None,
        Option(metavar="CONFIG", help="What to score on; the test families by default."),
    ] = None,
    kernels: Annotated[
        int, Option(min=1, metavar="N", help="The most to take of each, evenly spaced.")
    ] = 16,
    reward: Annotated[str, Option(help="cycles, spills, ilp, or FILE.py:FUNCTION.")] = "cycles",
    *,
    options: TrainingOptions,
) -> int:
    """Train several seeds, score them beside stock LLVM and random search, and write a report."""
    from rlens_tvm.api import read_workloads
    from rlens_tvm.config.entries import evenly_spaced
    from rlens_tvm.learn.evaluation import evaluate_each
    from rlens_tvm.learn.experiment import train_all
    from rlens_tvm.policy.rewards import find_reward
    from rlens_tvm.store.report import require_room, write_report
    from rlens_tvm.views.progress import print_iteration
    from rlens_tvm.views.study import labelled, summarise
    from rlens_tvm.views.tables import print_scores

    training, testing = (
        evenly_spaced(read_workloads(given or [], options, [f"corpus/{shipped}.toml"]), kernels)
        for given, shipped in ((config, "train"), (test, "test"))
    )
    require_room(page := options.out / options.exp_name / "report.html")
    policies = map(str, train_all(training, find_reward(reward), options, print_iteration))
    rows = list(evaluate_each(testing, options, [*policies, "random", "stock"], 1))
    write_report(options.store, page)
    groups = list(summarise(labelled(rows)))
    print_scores(group for group in groups if group["group"] == groups[0]["group"])
    print(f"wrote {page}")
    return 0
