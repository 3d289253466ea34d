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
from rlens_tvm.policy.actions import GROUP_CHOICES
from rlens_tvm.policy.checkpoint import Checkpoint
from rlens_tvm.policy.choices import Step, unchosen
from rlens_tvm.policy.learner import Learner
from rlens_tvm.policy.measurements import HintTrial, KernelRecord, Sight
from rlens_tvm.policy.network import initial_weights
from rlens_tvm.policy.observation import GROUP_FEATURES, MAX_GROUPS, count_features
from rlens_tvm.policy.rewards import Reward

ROUNDS, BATCH, PRICING_EPOCHS = 100, 128, 300


def imitate(
    start: Checkpoint | None, records: Sequence[KernelRecord], reward: Reward, seed: int
) -> Checkpoint:
    """The policy learns each kernel's best trials, and the prices learn all of them."""
    start = replace(start, state={}) if start else Checkpoint(_blank(records, seed))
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


def _blank(records: Sequence[KernelRecord], seed: int) -> dict[str, Array]:
    """A feature that the records lack must not keep a random weight, which they cannot correct."""
    weights, sights = initial_weights(seed), [sight for r in records for sight in r.sights]
    groups = [row for sight in sights for row in sight.groups]
    for name, rows in (("function", [sight.function for sight in sights]), ("group", groups)):
        if rows:
            weights[f"policy.{name}.weight"][~np.any(rows, axis=0)] = 0
    return weights


def with_time_models(policy: Checkpoint, records: Sequence[KernelRecord], seed: int) -> Checkpoint:
    """That of a core with no records stays as it was."""
    by_core = defaultdict(list)
    for record in records:
        by_core[record.core.name].append(record)
    fitted = {core: fit_time_model(own, seed).to_json() for core, own in by_core.items()}
    times = policy.models.get("time", {}) | fitted
    return replace(policy, models={"time": times} if times else {})


def _score(record: KernelRecord, trial: HintTrial, reward: Reward) -> float:
    counts = {"code": trial.counts._asdict(), "stock_code": record.stock._asdict()}
    names = {"workload": record.name, "schedule": "", "hints": {}, "status": "timed"}
    return reward.of(Measurement(**names, **counts, speedup=math.exp(trial.gain)))  # type: ignore[arg-type]


def _best(record: KernelRecord, scores: Sequence[float]) -> Iterator[tuple[float, Step]]:
    def net(pair: tuple[float, HintTrial]) -> float:
        score, trial = pair
        switches = record.sights[trial.sight].switches
        choices = np.count_nonzero(switches) + np.count_nonzero(trial.hints)
        return float(worth_of(np.array(score))) - 4 * CLUTTER * choices

    for pair in sorted(zip(scores, record.trials, strict=True), key=net)[-KEPT:]:
        if (worth := net(pair)) > 0:
            sight = record.sights[pair[1].sight]
            first = _step(record.sights[0], np.array(record.legal_switches))
            first.switches[:] = sight.switches
            second = _step(sight, _padded(sight.legal, [1] * len(GROUP_CHOICES)))
            second.hints[:] = _padded(pair[1].hints, [0] * len(GROUP_CHOICES))
            yield from ((worth, first), (worth, second))


def _step(sight: Sight, legal: Array) -> Step:
    groups = _padded(sight.groups, [0.0] * len(GROUP_FEATURES)).astype(np.float32)
    return unchosen(np.array(sight.function, np.float32), groups, legal)


def _padded(rows: Sequence[Sequence[float]], blank: Sequence[float]) -> Array:
    return np.array([*rows, *[blank] * (MAX_GROUPS - len(rows))])
