"""`train_policy` and `make_env`, and the run behind the `train` command."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rlens_tvm.backends.built import short_hash
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import DEVICE, TRAIN, Options, TrainingOptions, takes
from rlens_tvm.config.suites import Source, as_sources, read_entries
from rlens_tvm.ir.records import ITERATION
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.ir.timing import Failure
from rlens_tvm.learn import run_folder
from rlens_tvm.learn.data_set import from_store, gather
from rlens_tvm.learn.environment import HintEnv
from rlens_tvm.learn.trial_cache import TrialCache
from rlens_tvm.policy.checkpoint import Checkpoint, find_checkpoint, read_checkpoint
from rlens_tvm.policy.measurements import SUFFIX, joined, read_own
from rlens_tvm.policy.rewards import Reward, Score, find_reward
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.runner import Candidate, Runner
from rlens_tvm.search.tasks import open_kernels, require_llvm_hints, require_real
from rlens_tvm.store.database import Store
from rlens_tvm.support.errors import InputError
from rlens_tvm.support.files import require_ours
from rlens_tvm.support.interrupts import interruptible
from rlens_tvm.views.progress import print_iteration

Show = Callable[[dict[str, Any]], None]


@takes(Options, f"{DEVICE} db schedule")
def make_env(
    workloads: Source | Sequence[Source], reward: str | Score = "cycles", *, options: Options
) -> HintEnv:
    """A gymnasium environment over the workloads' hints. Close it to end its helpers.

    `reward` is "cycles", "spills", "ilp", or a function from a `Measurement` to a number.
    """
    entries = read_entries(as_sources(workloads))
    return _open_env(entries, find_reward(reward), options, options.db)[0]


def registered_env(workload: Source | Sequence[Source], **keywords: Any) -> HintEnv:
    """What `gymnasium.make` calls."""
    return make_env(workload, **keywords)


def _open_env(
    entries: Sequence[Entry], reward: Reward, options: Options, db: Path | None
) -> tuple[HintEnv, TrialCache]:
    """Each kernel is there once for each key."""
    if not entries:
        raise InputError("give at least one workload")
    require_llvm_hints(entries, options)
    with ExitStack() as stack:
        kernels: list[FixedKernel[Runner]] = []
        for keys in [[key] for key in dict.fromkeys(options.key)] or [[]]:
            on_key = options.model_copy(update={"key": keys})
            device, own = stack.enter_context(open_kernels(entries, on_key))
            kernels += own
            if reward.timed:
                require_real(device, "rewards")
        for kernel in kernels:
            built = kernel.runner.checked(Candidate(kernel.schedule))
            if isinstance(built, Failure):
                raise InputError(f"no kernel for {kernel.runner.workload}: {built.reason}")
        trial_cache = TrialCache(stack.enter_context(closing(Store(db))) if db else None, options)
        return HintEnv(kernels, reward, trial_cache.time, stack.pop_all().close), trial_cache


@takes(TrainingOptions, TRAIN)
def train_policy(
    config: Source | Sequence[Source] = (),
    *,
    reward: str | Score = "cycles",
    quiet: bool = False,
    options: TrainingOptions,
) -> list[Path]:
    """The `train` command as a function. Returns the policy file of each experiment.

    After Ctrl-C, the same call goes on from the last finished iteration.
    """
    show: Show = (lambda _: None) if quiet else print_iteration
    with interruptible():
        entries = read_entries(as_sources(config))
        return train_all(entries, find_reward(reward), options, show, quiet=quiet)


def train_all(
    entries: Sequence[Entry],
    reward: Reward,
    options: TrainingOptions,
    show: Show,
    *,
    quiet: bool = False,
) -> list[Path]:
    """Shows the figures of every iteration that was still to do, and gives the policy files."""
    start = _starting_policy(reward, options)
    plays = bool(options.n and entries)
    own_file = options.out / options.exp_name / f"measurements{SUFFIX}"
    for folder in options.folders.values():
        run_folder.require_room(folder, plays=plays)
    if plays:
        require_ours(own_file, read_own)
    known = earlier = gather(options.learn_from, entries, options.timeout, quiet)
    if not (plays or earlier.kernels):
        cause = "-n should be 1 or more" if entries else "give a workload to train on"
        raise InputError(f"{cause}, unless --from has measurements of kernels")
    settings = {"reward": reward.name, "start": start and start.fingerprint}
    settings["earlier_measurements"] = earlier.fingerprint if earlier.kernels else None

    def first(seed: int) -> Checkpoint:
        from rlens_tvm.learn.offline import imitate

        return imitate(start, earlier.kernels, reward, seed)

    if plays:
        _play(entries, reward, options, settings, first, show)
    if plays and reward.timed:
        (own := from_store(options.store, entries, options.timeout, quiet)).add_to(own_file)
        known = joined([earlier, own])
    paths = []
    for seed, folder in options.folders.items():
        with run_folder.held(folder):
            if plays:
                policy = replace(read_checkpoint(folder / run_folder.CHECKPOINT), state={})
            else:
                policy = replace(first(seed), about=settings)
            if reward.is_time:
                from rlens_tvm.learn.offline import with_time_models

                policy = with_time_models(policy, known.kernels, seed)
            paths.append(run_folder.save_policy(folder, policy))
    return paths


def _starting_policy(reward: Reward, options: TrainingOptions) -> Checkpoint | None:
    if options.one_target and not options.n:
        raise InputError("--one-target needs iterations on that CPU, and -n is 0")
    start = options.start and find_checkpoint(options.start, [], "--start")
    # A model of time would overrule what the policy learns of any other reward.
    return replace(start, models=start.models if reward.is_time else {}) if start else None


def _play(
    entries: Sequence[Entry],
    reward: Reward,
    options: TrainingOptions,
    settings: dict[str, Any],
    first: Callable[[int], Checkpoint],
    show: Show,
) -> None:
    env, trial_cache = _open_env(entries, reward, options, options.store if reward.timed else None)
    with closing(env), closing(Store(options.store)) as store:
        from rlens_tvm.learn.policy_gradient import Method, train

        method = Method(options.b, options.epochs, options.rtg, not options.dna, options.imitate)
        cpus = {kernel.stock.lowered.target.mcpu for kernel in env.kernels}
        if options.one_target and len(cpus) > 1:
            raise InputError(f"--one-target needs one CPU, but the kernels are for {len(cpus)}")
        codes = "".join(kernel.stock.code_hash for kernel in env.kernels)
        settings = {
            **asdict(method),
            **settings,
            "kernels": hashlib.sha256(codes.encode()).hexdigest()[:12],
            "mcpu": cpus.pop() if options.one_target else None,
        }
        for seed, folder in options.folders.items():
            with run_folder.held(folder):
                resumed = run_folder.resume(folder, settings)
                checkpoint = resumed or replace(first(seed), about=settings)
                iterations = train(env, checkpoint, method, seed)
                while checkpoint.about.get("iteration", 0) < options.n:
                    trial_cache.policy = f"learned:{checkpoint.fingerprint}"
                    figures, checkpoint = next(iterations)
                    row = {"schema": SCHEMA, "exp_name": options.exp_name, "seed": seed, **figures}
                    run = short_hash(f"{settings} {folder.parent.absolute()}")
                    facts = {**row, "reward": reward.name, "settings": run}
                    store.note(ITERATION, [run, seed, row["iteration"]], facts)
                    run_folder.save_iteration(folder, checkpoint, row)
                    show({**row, "policy": str(folder / run_folder.POLICY)})
