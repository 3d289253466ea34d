"""Hint policies for CUDA, where the choice is between registers and resident blocks."""

from typing import NamedTuple

import numpy as np

from rlens_tvm.backends.cuda.candidate import HINTED, BuiltForGpu
from rlens_tvm.ir.decisions import Advice, Hints
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.gpu import MIN_BLOCKS, REGISTER_CAP
from rlens_tvm.policy.base import Policy

_FEWEST = 24  # registers; and never under half of what ptxas takes unasked
_MORE_BLOCKS, _FEWER_BLOCKS = 4, 2  # how many steps of occupancy are tried each way
# Set by hand, for the features below: more blocks are good, unless they cost many registers.
_FIRST_WEIGHTS = (0.0, 3.0, -1.0, -30.0, 2.0)
_LEARNING_RATE = 0.7
_NOTABLE = 0.05  # the log speed-up that counts as one unit of reward


class Action(NamedTuple):
    hints: Hints
    features: tuple[float, ...]


def first_weights() -> Array:
    return np.array(_FIRST_WEIGHTS)


def actions(stock: BuiltForGpu) -> list[Action]:
    """For each step of occupancy near stock's, both ways of asking ptxas for it."""
    gpu, launch, used = stock.gpu, stock.lowered.launches[1], stock.registers
    have = used.per_thread or 0
    resident = max(1, gpu.resident(launch, have))
    steps = {gpu.register_limit(launch, n): n for n in range(1, gpu.resident(launch) + 1)}
    tighter = [limit for limit in steps if max(_FEWEST, have / 2) <= limit < have]
    looser = [limit for limit in steps if limit >= have]
    found = []
    for limit in looser[-1 - _FEWER_BLOCKS :] + tighter[:_MORE_BLOCKS]:
        blocks, squeeze = steps[limit], max(0.0, 1 - limit / have)
        relief = bool(used.hot_spills) and limit > have
        for switch in ((REGISTER_CAP, str(limit)), (MIN_BLOCKS, str(blocks))):
            is_cap, gain = switch[0] == REGISTER_CAP, float(np.log2(blocks / resident))
            features = is_cap, gain, squeeze, squeeze**2, relief
            found.append(Action(Hints.of(Advice(HINTED, (switch,))), features))
    return found


class OccupancyPolicy(Policy):
    """Draws untried actions from a softmax, and learns by REINFORCE with stock as its baseline.

    It updates `weights` in place, so what one kernel teaches serves the next. With none, it draws
    uniformly.
    """

    def __init__(self, name: str, stock: BuiltForGpu, seed: int, weights: Array | None) -> None:
        self.name, self._weights = name, weights
        self._untried, self._random = actions(stock), np.random.default_rng(seed)
        self._gradients: dict[Hints, Array] = {}

    def act(self) -> Hints | None:
        if not self._untried:
            return None
        features = np.array([action.features for action in self._untried])
        logits = np.zeros(len(features)) if self._weights is None else features @ self._weights
        odds = np.exp(logits - logits.max())
        chosen = self._random.choice(len(odds), p=odds / odds.sum())
        hints = self._untried.pop(chosen).hints
        self._gradients[hints] = features[chosen] - odds @ features / odds.sum()
        return hints

    def reward(self, hints: Hints, log_speedup: float) -> None:
        if self._weights is not None:
            advantage = np.clip(log_speedup / _NOTABLE, -2, 2)
            self._weights += _LEARNING_RATE * advantage * self._gradients.pop(hints)
