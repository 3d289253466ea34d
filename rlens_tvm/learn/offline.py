"""Learning from measurements that were taken before, on any CPU, with no device."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.measurement import Measurement
from rlens_tvm.learn.examples import CLUTTER, KEPT, worth_of
from rlens_tvm.learn.time_fit import fit_time_model
from rlens_tvm.policy import move_fitting
from rlens_tvm.policy.checkpoint import Checkpoint
from rlens_tvm.policy.choices import Step, unchosen
from rlens_tvm.policy.learner import Learner
from rlens_tvm.policy.measurements import HintTrial, KernelRecord, Measurements, Sight
from rlens_tvm.policy.observation import GROUP_FEATURES, MAX_GROUPS, count_features
from rlens_tvm.policy.rewards import Reward

ROUNDS, BATCH, PRICING_EPOCHS = 100, 128, 300


def imitate(
    start: Checkpoint, records: Sequence[KernelRecord], reward: Reward, seed: int
) -> Checkpoint:
    """The policy learns each kernel's best trials, and the prices learn all of them."""
    if not records:
        return start
    random, learner = np.random.default_rng(seed), Learner(start.weights, {})
    scores = [[_score(record, trial, reward) for trial in record.trials] for record in records]
    examples = [each for pair in zip(records, scores, strict=True) for each in _best(*pair)]
    worths = np.array([worth for worth, _ in examples])
    for _ in range(min(ROUNDS, 4 * len(examples))):
        drawn = random.choice(len(examples), BATCH, p=worths / worths.sum())
        learner.imitate([examples[number][1] for number in drawn])
    code = np.stack([count_features(r.stock, trial.counts) for r in records for trial in r.trials])
    learner.fit_reward_model(code, np.concatenate(scores, dtype=np.float32), epochs=PRICING_EPOCHS)
    return replace(start, weights=learner.weights)


def with_models(policy: Checkpoint, known: Measurements, seed: int) -> Checkpoint:
    """Fits the models of time. Those of a core that `known` does not hold stay as they were."""
    by_core, models = defaultdict(list), dict(policy.models)
    for record in known.kernels:
        by_core[record.core.name].append(record)
    if times := {core: fit_time_model(own, seed).to_json() for core, own in by_core.items()}:
        models["time"] = models.get("time", {}) | times
    if known.programs:
        models["moves"] = move_fitting.fit_move_model(known.programs, seed)._asdict()
    return replace(policy, models=models)


def _score(record: KernelRecord, trial: HintTrial, reward: Reward) -> float:
    counts = {"code": trial.counts._asdict(), "stock_code": record.stock._asdict()}
    names = {"workload": record.name, "schedule": "", "hints": {}, "status": "timed"}
    return reward.of(Measurement(**names, **counts, speedup=math.exp(trial.gain)))  # type: ignore[arg-type]


def _best(record: KernelRecord, scores: Sequence[float]) -> Iterator[tuple[float, Step]]:
    def net(pair: tuple[float, HintTrial]) -> float:
        score, trial = pair
        choices = np.count_nonzero(record.sights[trial.sight].switches) + np.count_nonzero(
            trial.hints
        )
        return float(worth_of(np.array(score))) - 4 * CLUTTER * choices

    for pair in sorted(zip(scores, record.trials, strict=True), key=net)[-KEPT:]:
        if (worth := net(pair)) > 0:
            sight = record.sights[pair[1].sight]
            first = _step(record.sights[0], np.array(record.legal_switches))
            first.switches[:] = sight.switches
            second = _step(sight, _padded(sight.legal, 1))
            second.hints[:] = _padded(pair[1].hints, 0)
            yield from ((worth, first), (worth, second))


def _step(sight: Sight, legal: Array) -> Step:
    groups = np.zeros((MAX_GROUPS, GROUP_FEATURES), np.float32)
    groups[: len(sight.groups)] = np.reshape(sight.groups, (-1, GROUP_FEATURES))
    return unchosen(np.array(sight.function, np.float32), groups, legal)


def _padded(rows: list[list[int]], blank: int) -> Array:
    return np.array([*rows, *[[blank] * 4] * (MAX_GROUPS - len(rows))], np.int64)
