"""python -m rlens_tvm.train"""

from typing import Annotated

from typer import Argument, Option

from rlens_tvm.cli.command import Json, print_json, with_flags
from rlens_tvm.config.options import TRAIN, TrainingOptions


@with_flags(TrainingOptions, TRAIN)
def train(
    config: Annotated[
        list[str] | None, Argument(help="Config files, suites or specs to train on.")
    ] = None,
    reward: Annotated[str, Option(help="cycles, spills, ilp, or FILE.py:FUNCTION.")] = "cycles",
    as_json: Json = False,
    *,
    options: TrainingOptions,
) -> int:
    """Train a hint policy by policy gradient. The same command resumes a stopped run."""
    from rlens_tvm.config.suites import read_entries
    from rlens_tvm.learn.experiment import train_all
    from rlens_tvm.policy.rewards import find_reward
    from rlens_tvm.views.progress import print_iteration

    show = print_json if as_json else print_iteration
    paths = train_all(read_entries(config or []), find_reward(reward), options, show)
    for path in () if as_json else paths:
        print(path)
    return 0
