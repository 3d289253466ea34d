"""Fits the move model to surveys of programs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize, special, stats

from rlens_tvm.ir.cores import names_like, properties_of
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.policy.measurements import MoveTrial, ProgramRecord
from rlens_tvm.policy.move_model import (
    ALIGN_BRANCHES,
    EFFECTS,
    Change,
    Features,
    MoveModel,
    features_of,
    options_in,
)

PLACEMENT = 0.008  # what moving the code does to a program's time, which no error shows
PULL, SMOOTHING = 0.2, 0.3  # on each weight; on the difference between neighbouring effects'
SURE, FEWEST_PROGRAMS = 1.5, 8  # standard errors above 0, for a move that is made untimed


def fit_move_model(programs: Sequence[ProgramRecord], seed: int) -> MoveModel:
    """The seed draws the programs afresh, with replacement; 0 takes each once."""
    if seed:
        drawn = np.random.default_rng(seed).integers(len(programs), size=len(programs))
        programs = [programs[number] for number in drawn]
    rows = [
        (features_of(Change(t.kind, t.functions, t.size, t.trips, t.function), core), t)
        for program in programs
        for core in [properties_of(program.core)]
        for t in program.trials
    ]
    return MoveModel(_fit(rows), _for_whole_files(programs))


def _likelihoods(trial: MoveTrial) -> Array:
    """Of what was measured, under each effect. A timing's error has long tails."""
    if trial.tie:
        return np.asarray(np.equal(EFFECTS, 0) + 1e-6)
    gains = trial.share * np.array(EFFECTS)
    spread = np.sqrt(trial.error**2 + PLACEMENT**2 + (0.4 * gains) ** 2)
    return np.asarray(stats.t.pdf(trial.gain, 3, gains, spread))


def _fit(rows: Sequence[tuple[Features, MoveTrial]]) -> dict[str, list[float]]:
    """Multinomial regression, in which each trial's true effect is hidden by its noise."""
    if not (names := sorted({name for features, _ in rows for name in features})):
        return {}
    x = np.array([[features.get(name, 0.0) for name in names] for features, _ in rows])
    likelihoods = np.array([_likelihoods(trial) for _, trial in rows])
    steps = np.diff(np.eye(len(EFFECTS)))
    penalty = PULL * np.eye(len(EFFECTS)) + SMOOTHING * steps @ steps.T
    held = np.array([[1.0 if name else 0.05] for name in names])  # the common odds are left free

    def loss(flat: Array) -> tuple[float, Array]:
        prior = special.softmax(x @ (w := flat.reshape(len(names), -1)), axis=1)
        evidence = (prior * likelihoods).sum(1, keepdims=True)
        pull = held * w @ penalty
        gradient = x.T @ (prior - prior * likelihoods / evidence) + pull
        return float((w * pull).sum() / 2 - np.log(evidence).sum()), gradient.ravel()

    found = optimize.minimize(
        loss, np.zeros(len(names) * len(EFFECTS)), jac=True, method="L-BFGS-B"
    )
    return dict(zip(names, found.x.reshape(len(names), -1).round(2).tolist(), strict=True))


def _for_whole_files(programs: Sequence[ProgramRecord]) -> dict[str, dict[str, Any]]:
    """Nothing will time these, so they must have gained over all programs, on cores like it."""
    gains = defaultdict[tuple[str, ...], dict[str, list[float]]](lambda: defaultdict(list))
    for program in programs:
        for trial in (trial for trial in program.trials if not trial.functions):
            gains[names_like(program.core)][trial.kind].append(trial.gain)
    chosen: dict[str, dict[str, Any]] = {}
    for names, by_kind in gains.items():
        tried = {kind: own for kind, own in by_kind.items() if len(own) >= FEWEST_PROGRAMS}
        assured = {kind: np.mean(own) - SURE * stats.sem(own) for kind, own in tried.items()}
        fields: dict[str, Any] = {}
        if assured.pop(ALIGN_BRANCHES, 0) > 0:
            fields["align_branches"] = True
        # Two sets of options were never timed together.
        if assured and assured[best := max(assured, key=assured.__getitem__)] > 0:
            fields["options"] = options_in(best)
        chosen |= dict.fromkeys(names, fields)
    return chosen
