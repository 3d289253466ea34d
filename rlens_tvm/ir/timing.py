"""The outcomes of a trial."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from rlens_tvm.ir.decisions import Hints, Schedule


class Clock(StrEnum):
    PMU_CYCLES = "pmu_cycles"
    ESTIMATED_CYCLES = "estimated_cycles"
    CUDA_EVENTS = "cuda_events"
    ELAPSED = "elapsed"


class Round(NamedTuple):
    """The mean cost of one call to each kernel in one ABBA round. A GPU counts no cycles."""

    seconds: float
    cycles: float | None
    baseline_seconds: float
    baseline_cycles: float | None


@dataclass(frozen=True)
class Timing:
    rounds: tuple[Round, ...]
    clock: Clock
    device: str = ""  # the server's address

    @property
    def seconds(self) -> float:
        return statistics.median(sample.seconds for sample in self.rounds)

    @property
    def cycles(self) -> float | None:
        counted = [sample.cycles for sample in self.rounds if sample.cycles is not None]
        return statistics.median(counted) if counted else None

    @cached_property
    def ratios(self) -> list[float]:
        """The candidate's speed over the baseline's, round by round."""
        return [d / c if c and d else t / s for s, c, t, d in self.rounds]

    @property
    def typical(self) -> Round:
        """One round with its medians."""
        seconds, cycles, speedup = self.seconds, self.cycles, self.speedup
        return Round(seconds, cycles, seconds * speedup, cycles and cycles * speedup)

    @cached_property
    def speedup(self) -> float:
        return median_ratio(self.ratios)


def median_ratio(ratios: list[float]) -> float:
    """The median in log space, so that swapping the two kernels gives the reciprocal."""
    return float((statistics.median_low(ratios) * statistics.median_high(ratios)) ** 0.5)


@dataclass(frozen=True)
class Tie:
    """The same machine code as the baseline or an earlier trial, so it is not timed again."""

    speedup: float = 1.0


class Fault(StrEnum):
    BUILD = "build_failed"
    WRONG = "wrong_result"
    CRASH = "crashed"
    TIMEOUT = "timed_out"
    NOISE = "too_noisy"  # of a figure that was asked for; no trial ends so


@dataclass(frozen=True)
class Failure:
    """The candidate's own fault. A lost device is a FarmError instead, and is never a trial."""

    fault: Fault
    reason: str


Outcome = Timing | Tie | Failure


class Registers(NamedTuple):
    """Instruction counts in the code, and the vector register demand of its hottest loop."""

    spills: int
    reloads: int
    hot_spills: int
    hot_copies: int
    hot_pressure: int
    # On a GPU:
    per_thread: int | None = None
    shared_bytes: int | None = None
    occupancy: float | None = None

    @property
    def strained(self) -> bool:
        """Whether hints have much to work on. On a GPU there is always occupancy to trade."""
        return bool(self.hot_spills or self.hot_copies or self.per_thread)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


@dataclass(frozen=True)
class Trial:
    """A stock trial is timed against the default schedule, a hinted one against its own stock."""

    schedule: Schedule
    hints: Hints | None  # None in the schedule search; empty when a policy chose to do nothing
    outcome: Outcome
    registers: Registers | None = None
    code_hash: str = ""
    policy: str = "stock"
    wall_seconds: float = 0.0

    @property
    def speedup(self) -> float | None:
        return None if isinstance(self.outcome, Failure) else self.outcome.speedup

    @property
    def status(self) -> str:
        if isinstance(self.outcome, Failure):
            return self.outcome.fault.value
        return "tie" if isinstance(self.outcome, Tie) else "timed"


def stock_speeds(trials: Sequence[Trial]) -> dict[Schedule, float]:
    return {t.schedule: t.speedup for t in trials if t.hints is None and t.speedup}


def over_default(trials: Sequence[Trial]) -> list[float | None]:
    """Each trial's speed over the default schedule, if that is known."""
    stock = stock_speeds(trials)
    return [
        t.speedup * (1 if t.hints is None else stock[t.schedule])
        if t.speedup and t.schedule in stock
        else None
        for t in trials
    ]
