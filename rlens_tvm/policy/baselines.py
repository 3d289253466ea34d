"""Policies that do not learn. The searches among them have the learned policy's actions."""

from abc import abstractmethod
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rlens_tvm.ir.decisions import Advice, Hints, RangeHint, Switches
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.policy import actions
from rlens_tvm.policy.base import Hintable, Policy, View
from rlens_tvm.policy.observation import MAX_GROUPS, group_names

# The pair with the highest mean gain on the training families, chosen one switch at a time.
BEST_SWITCHES: Switches = (("sink-insts-to-avoid-spills", "true"), ("split-spill-mode", "default"))


class Fixed(Policy):
    """It has one idea."""

    def __init__(self, name: str, hints: Hints) -> None:
        self.name, self._left = name, [hints]

    def act(self) -> Hints | None:
        return self._left.pop() if self._left else None


def rule(kernel: Hintable) -> Hints:
    """Makes the hot loop's vector temporaries a hundred times as costly to spill."""
    hints = (
        RangeHint(live.id, 100.0)
        for live in kernel.stock.hot.ranges
        if live.bank == "vector" and live.hot_uses and not live.through
    )
    return Hints.of(Advice(kernel.function, regalloc=tuple(hints)))


class Point(NamedTuple):
    switches: Array
    groups: dict[object, Array]  # by name, since other switches may number them differently


class _Search(Policy):
    def __init__(self, kernel: Hintable, seed: int) -> None:
        self._kernel, self._random = kernel, np.random.default_rng(seed)
        self._view = lru_cache(8)(self._look)
        self._origin = Point(np.zeros_like(actions.SWITCH_CHOICES), {})
        self._points: dict[Hints, Point] = {}

    @abstractmethod
    def _rate(self, choices: int) -> float:
        """How likely each of that many choices is to change in this trial."""

    def act(self) -> Hints:
        point, hints = self._step()
        self._points[hints] = point
        return hints

    def _step(self) -> tuple[Point, Hints]:
        plain = self._view(())
        assert plain is not None
        rate = self._rate(len(actions.SWITCHES) + int((plain.legal > 1).sum()))
        switches = self._change(
            self._origin.switches, actions.legal_for_switches(plain.report), rate
        )
        point = Point(switches, dict(self._origin.groups))
        if (view := self._view(actions.to_switches(switches))) is None:
            return point, Hints.of(Advice(self._kernel.function, actions.to_switches(switches)))
        choices = np.zeros_like(view.legal)
        for number, name in enumerate(group_names(view.report)[:MAX_GROUPS]):
            before = point.groups.get(name, choices[number])
            choices[number] = self._change(before, view.legal[number], rate)
            point.groups[name] = choices[number]
        return point, Hints.of(view.hinted(choices))

    def _change(self, choices: Array, legal: Array, rate: float) -> Array:
        other = choices + self._random.integers(1, np.maximum(2, legal))
        return np.asarray(np.where(self._random.random(len(legal)) < rate, other, choices) % legal)

    def _look(self, switches: Switches) -> View | None:
        report = self._kernel.look(advice := Advice(self._kernel.function, switches))
        return View(self._kernel.stock.hot, advice, report) if report else None


class RandomSearch(_Search):
    """Uniform draws would nearly all be disasters, so it changes a random share of the choices."""

    name = "random"

    def _rate(self, choices: int) -> float:
        return self._random.uniform(0.05, 0.5)


class HillClimbing(_Search):
    """Changes about two choices of the best so far."""

    name = "climb"
    _best = 0.0

    def _rate(self, choices: int) -> float:
        return 2.5 / choices

    def reward(self, hints: Hints, log_speedup: float) -> None:
        if log_speedup > self._best:
            self._origin, self._best = self._points[hints], log_speedup
