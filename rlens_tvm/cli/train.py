"""python -m rlens_tvm.train"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rlens_tvm.cli import running as flags


def train(
    config: Annotated[list[str], Argument(help="Config files, suites or specs to train on.")],
    n: Annotated[int, Option("-n", "--n_iter", help="Iterations in all.")] = 100,
    b: Annotated[int, Option("-b", "--batch_size", help="Steps in a batch; two a kernel.")] = 256,
    e: Annotated[int, Option("-e", "--n_experiments", help="Runs, each with the next seed.")] = 1,
    rtg: Annotated[
        bool, Option("-rtg", "--reward_to_go", help="Credit a step only with later rewards.")
    ] = False,
    dna: Annotated[
        bool, Option("-dna", "--dont_normalize_advantages", help="Leave advantages unscaled.")
    ] = False,
    exp_name: Annotated[str, Option("--exp_name", help="The run's folder in --out.")] = "policy",
    reward: Annotated[str, Option(help="cycles, spills, ilp, or FILE.py:FUNCTION.")] = "cycles",
    epochs: Annotated[int, Option(help="PPO's passes over a batch.")] = 8,
    imitate: Annotated[bool, Option(help="Also imitate each kernel's best steps so far.")] = True,
    one_target: Annotated[
        bool, Option("--one-target", help="Keep the policy to the CPU that it is trained for.")
    ] = False,
    out: flags.Out = Path("rlens-out"),
    target: flags.Target = "llvm",
    tracker: flags.Tracker = None,
    key: flags.Keys = None,
    db: flags.Db = None,
    threads: flags.Threads = 1,
    seed: flags.Seed = 0,
    timeout: flags.Timeout = 60.0,
    wait: flags.Wait = 60.0,
    as_json: flags.Json = False,
) -> int:
    """Train a hint policy by policy gradient. The same command resumes a stopped run."""
    given = {k: v for k, v in locals().items() if k not in ("config", "reward", "as_json")}
    from rlens_tvm.policy.rewards import find_reward
    from rlens_tvm.tuning.options import TrainingOptions
    from rlens_tvm.tuning.training import POLICY, train_each
    from rlens_tvm.views.progress import print_iteration

    options = TrainingOptions.checked(**given)
    for figures in train_each(config, find_reward(reward), options):
        (flags.print_json if as_json else print_iteration)(figures)
    for folder in () if as_json else options.folders.values():
        print(folder / POLICY)
    return 0
