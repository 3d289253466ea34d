"""What a policy expects of finished code, without running it."""

from typing import NamedTuple

import numpy as np

from rlens_tvm.ir.cores import distance, properties_of
from rlens_tvm.ir.report import Report
from rlens_tvm.policy import network
from rlens_tvm.policy.checkpoint import Checkpoint
from rlens_tvm.policy.observation import code_features
from rlens_tvm.policy.time_model import TimeModel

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
            reward, error = map(
                float, network.predict_reward(self._weights, code_features(stock, now))
            )
            return Guess(reward, error, reward - PRICES_CAUTION * error)
        core = properties_of(stock.core)
        model = min(self._times, key=lambda model: distance(model.core, core))
        found = model.predict(np.array([stock.weighted]), np.array([now.weighted]), core)
        reward, error = (float(each[0]) for each in found)
        return Guess(reward, error, reward - error)
