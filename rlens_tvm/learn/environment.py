"""The gymnasium environment: choose a function's switches, look again, then hint its ranges."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlens_tvm.ir.decisions import Advice, Hints
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.measurement import Measurement
from rlens_tvm.ir.timing import Failure, Timing
from rlens_tvm.policy import actions, observation
from rlens_tvm.policy.base import Hintable
from rlens_tvm.policy.observation import MAX_RANGES, Observation
from rlens_tvm.policy.rewards import Reward
from rlens_tvm.support.errors import quote

FAILURE = -1.0  # the reward of a step whose code is wrong, crashes or cannot be built
_SWITCHES = len(actions.SWITCHES)
_CHOICES = np.append(actions.SWITCH_CHOICES, np.tile(actions.RANGE_CHOICES, MAX_RANGES))

Arrays = dict[str, Array]
Timer = Callable[[Any, Hints], Timing | Failure]


class HintEnv(gymnasium.Env[Arrays, Array]):
    """An episode is two steps on one kernel. Each step's reward is the change in its score.

    An action holds a choice for each switch, and then one of each kind of hint for each range, as
    policy/actions.py lists them. A choice that is not below the observation's `legal` is 0.
    """

    feature_names: Mapping[str, Sequence[str]] = {
        "function": tuple(observation.FUNCTION_FEATURES),
        "ranges": tuple(observation.RANGE_FEATURES),
    }

    def __init__(
        self, kernels: Sequence[Hintable], reward: Reward, time: Timer, close: Callable[[], None]
    ) -> None:
        self.kernels = kernels
        self._reward, self._time, self._close = reward, time, close
        self._legal = np.ones_like(_CHOICES)
        self._turn = 2
        bound = observation.BOUND
        self.action_space = spaces.MultiDiscrete(_CHOICES)
        self.observation_space: spaces.Space[Any] = spaces.Dict(
            function=spaces.Box(-bound, bound, (len(observation.FUNCTION_FEATURES),)),
            ranges=spaces.Box(-bound, bound, (MAX_RANGES, len(observation.RANGE_FEATURES))),
            group=spaces.Box(-1, observation.MAX_GROUPS - 1, (MAX_RANGES,), np.int64),
            legal=spaces.Box(0, _CHOICES, dtype=np.int64),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, dict[str, Any]]:
        """Draws a kernel, or takes the one that `options["kernel"]` numbers."""
        super().reset(seed=seed)
        number = int((options or {}).get("kernel", self.np_random.integers(len(self.kernels))))
        self._kernel = self.kernels[number]
        self._advice, self._turn, self._score = Advice(self._kernel.function), 0, 0.0
        self._report = self._kernel.stock.hot
        return self._observe(), {"kernel": number}

    def step(self, action: Array) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        if self._turn == 2:
            raise gymnasium.error.ResetNeeded("call reset() to begin an episode")
        action = np.asarray(action)
        if action.shape != _CHOICES.shape or action.dtype.kind not in "iu":
            raise ValueError(f"an action is {len(_CHOICES)} integers, not {quote(action)}")
        action = np.where((action >= 0) & (action < self._legal), action, 0)
        if self._turn == 0:
            self._advice = Advice(self._advice.function, actions.to_switches(action[:_SWITCHES]))
        else:
            count = len(observation.visible_ranges(self._report))
            hints = actions.to_range_hints(self._report, range_part(action)[:count])
            self._advice = Advice(self._advice.function, self._advice.switches, hints)

        trial = self._try(Hints.of(self._advice))
        if trial.reason is not None:
            self._turn = 2
            return self._observe(), FAILURE, True, False, {"trial": trial}
        before, self._score = self._score, self._reward.of(trial)
        self._report = self._kernel.look(self._advice) or self._report
        self._turn += 1
        return self._observe(), self._score - before, self._turn == 2, False, {"trial": trial}

    def action_masks(self) -> Array:
        """`legal` as one flag for each option, the form that masked agents take."""
        options = np.arange(_CHOICES.max())
        return np.asarray((options < self._legal[:, None])[options < _CHOICES[:, None]])

    def close(self) -> None:
        self._close()

    def _try(self, hints: Hints) -> Measurement:
        outcome = self._time(self._kernel, hints) if self._reward.timed else None
        return self._kernel.describe(hints, outcome)

    def _observe(self) -> Arrays:
        seen = observation.observe(self._kernel.stock.hot, self._report)
        count = len(seen.group)
        self._legal = np.ones_like(_CHOICES)
        if self._turn == 0:
            self._legal[:_SWITCHES] = actions.legal_for_switches(self._report)
        elif self._turn == 1:
            range_part(self._legal)[:count] = actions.legal_for_ranges(self._report)
        return {
            "function": seen.function,
            "ranges": np.pad(seen.ranges, ((0, MAX_RANGES - count), (0, 0))),
            "group": np.pad(seen.group, (0, MAX_RANGES - count), constant_values=-1),
            "legal": self._legal.copy(),
        }


def range_part(action: Array) -> Array:
    """A view of an action, or of `legal`, with a row for each range."""
    return action[_SWITCHES:].reshape(MAX_RANGES, -1)


def unpadded(arrays: Arrays) -> Observation:
    real = arrays["group"] >= 0
    return Observation(arrays["function"], arrays["ranges"][real], arrays["group"][real])
