"""Rewards by name. Each scores hinted code against stock, which scores 0."""

import math
import runpy
from collections.abc import Callable
from typing import NamedTuple

from rlens_tvm.ir.measurement import Measurement
from rlens_tvm.support.errors import InputError, quote, suggest

Score = Callable[[Measurement], float]


class Reward(NamedTuple):
    name: str
    score: Score
    timed: bool

    def of(self, trial: Measurement) -> float:
        try:
            score = float(self.score(trial))
        except Exception as error:
            raise InputError(f"the reward {self.name} failed: {error!r}") from error
        if not math.isfinite(score):
            raise InputError(f"the reward {self.name} gave {score}, not a finite number")
        return score

    @property
    def is_time(self) -> bool:
        return self.score is _cycles


def _cycles(trial: Measurement) -> float:
    return math.log(trial.speedup or 1)


def _spills(trial: Measurement) -> float:
    """Spills and reloads saved, as a share of the stock instructions run."""
    saved = sum(trial.stock_code[name] - trial.code[name] for name in ("spills", "reloads"))
    return saved / max(1, trial.stock_code["instructions"])


def _ilp(trial: Measurement) -> float:
    """Stock's instructions a modelled cycle. The code's own count would reward it for spilling."""
    return math.log(max(1, trial.stock_code["cycles"]) / max(1, trial.code["cycles"]))


_NAMED = [
    Reward("cycles", _cycles, True),
    Reward("spills", _spills, False),
    Reward("ilp", _ilp, False),
]


def find_reward(given: str | Score) -> Reward:
    """By name, as FILE.py:FUNCTION, or as a function."""
    if callable(given):
        return Reward(getattr(given, "__name__", type(given).__name__), given, True)
    named = {reward.name: reward for reward in _NAMED}
    if (name := str(given).strip().lower()) in named:
        return named[name]
    path, _, function = str(given).strip().rpartition(":")
    if not path:
        raise InputError(f"unknown reward {quote(name)}{suggest(name, [*named, 'FILE.py:NAME'])}")
    try:
        score = runpy.run_path(path).get(function)
    except Exception as error:
        raise InputError(f"cannot run {quote(path)}: {error}") from error
    if not callable(score):
        raise InputError(f"{quote(path)} defines no function {quote(function)}")
    return Reward(function, score, True)
