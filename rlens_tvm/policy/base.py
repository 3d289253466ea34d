"""What every hint policy provides, and the steps that they share."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Protocol

import numpy as np

from rlens_tvm.backends.built import Built
from rlens_tvm.backends.llc import Advisor
from rlens_tvm.ir.decisions import Advice, Hints
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.measurement import Measurement
from rlens_tvm.ir.report import Report
from rlens_tvm.ir.timing import Failure, Timing
from rlens_tvm.policy import actions
from rlens_tvm.policy.observation import Observation, observe


class Hintable(Protocol):
    """A kernel whose schedule is fixed. search/fixed_kernel.py says what each of these gives."""

    @property
    def stock(self) -> Built: ...

    @property
    def function(self) -> str: ...

    def look(self, advice: Advice) -> Report | None: ...

    def consult(self, advisor: Advisor) -> Hints: ...

    def describe(self, hints: Hints, outcome: Timing | Failure | None) -> Measurement: ...


class Policy(ABC):
    """Searches the hints of one kernel."""

    name: str  # stored with each trial; it tells apart policies that would act differently

    @abstractmethod
    def act(self) -> Hints | None:
        """The hints to try next, or None when it has no more."""

    def reward(self, hints: Hints, log_speedup: float) -> None:  # noqa: B027
        """The measured outcome of an action, in any order. One that failed gets none."""


class View:
    """A function under some switches, with its ranges still to be hinted."""

    def __init__(self, stock: Report, advice: Advice, report: Report) -> None:
        self.advice, self.report = advice, report
        self.seen: Observation = observe(stock, report)

    @cached_property
    def _legal(self) -> Array:
        return actions.legal_for_ranges(self.report)

    @cached_property
    def legal(self) -> Array:
        """By group."""
        return actions.legal_for_groups(self.seen, self._legal)

    def hinted(self, group_choices: Array) -> Advice:
        choices = actions.spread(self.seen, self._legal, group_choices)
        hints = actions.to_range_hints(self.report, choices)
        return Advice(self.advice.function, self.advice.switches, hints)

    def choices_of(self, advice: Advice) -> Array:
        """The group choices that come nearest to that advice."""
        choices = np.zeros_like(self.legal)
        np.maximum.at(
            choices, self.seen.group, actions.from_range_hints(self.report, advice.regalloc)
        )
        return np.asarray(np.where(choices < self.legal, choices, 0))
