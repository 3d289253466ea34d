"""What a policy expects of finished code, without running it."""

from typing import NamedTuple

import numpy as np

from rlens_tvm.ir.cores import Properties, cores_for, distance
from rlens_tvm.ir.report import Counts, Report
from rlens_tvm.policy import network
from rlens_tvm.policy.checkpoint import Checkpoint
from rlens_tvm.policy.observation import code_features
from rlens_tvm.policy.time_model import TimeModel

CAUTION = 0.6  # expected errors, by which a gain must be above 0
CHAIN_CAUTION = 1.5  # the same, for a gain that lies only in a chain of dependences
SHORTER = 0.95  # the share of stock's instructions that such code must be under
HARMLESS = 0.005  # a loss that no timing would show
PRICES_CAUTION = 1.5  # prices know nothing of the CPU, or of code unlike what they have met


class Guess(NamedTuple):
    reward: float
    error: float
    assured: float  # what is left after allowing for the error


class RewardModel:
    """The time model of the likest core. A policy that has none puts a price on each count."""

    def __init__(self, policy: Checkpoint) -> None:
        self._weights = policy.weights
        self._times = [TimeModel.from_json(each) for each in policy.models.get("time", {}).values()]

    def predict(self, stock: Report, now: Report) -> Guess:
        if not self._times:
            code = code_features(stock, now)
            reward, error = map(float, network.predict_reward(self._weights, code))
            return Guess(reward, error, reward - PRICES_CAUTION * error)
        # Advice for several cores must gain on one of them, and lose on none.
        guesses = [self._on(core, stock, now) for core in cores_for(stock.core)]
        worst = min(guesses)
        return worst if worst.reward < -HARMLESS else max(guesses, key=lambda g: (g.assured, g))

    def _on(self, core: Properties, stock: Report, now: Report) -> Guess:
        model = min(self._times, key=lambda model: distance(model.core, core))
        codes = np.array([now.weighted, _no_shorter(now.weighted, stock.weighted)])
        (reward, plain), (error, _) = model.predict(np.array([stock.weighted] * 2), codes, core)
        # Cores shorten chains in ways that LLVM's model lacks. A gain that lies only in a chain is
        # believed if instructions were taken out of it, and not if they were just moved.
        if plain > CAUTION / 2 * error:
            assured = reward - CAUTION * error
        elif now.weighted.instructions < SHORTER * stock.weighted.instructions:
            assured = reward - CHAIN_CAUTION * error
        else:
            assured = 0
        return Guess(float(reward), float(error), float(assured))


def _no_shorter(now: Counts, stock: Counts) -> Counts:
    """As if its longest chain of dependences were at least stock's."""
    latency = max(now.latency, stock.latency)
    longer = max(latency, now.throughput) - max(now.latency, now.throughput)
    return now._replace(latency=latency, cycles=now.cycles + longer)
