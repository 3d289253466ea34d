"""Chooses among the search's leaders, and measures the winner afresh.

The best of many noisy timings is flattered by its luck, so no figure that made a choice is
published: the run-off picks a winner, and only new samples say what it gained.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from rlens_tvm.farm.request import Effort
from rlens_tvm.farm.statistics import (
    MIN_ROUNDS,
    NO_GAIN,
    Gain,
    gain,
    is_noisy,
    steadiest,
    unless_noisy,
)
from rlens_tvm.ir.timing import Clock, Failure, Timing
from rlens_tvm.search.runner import Candidate

FINALISTS = 4
RUN_OFF = Effort(rounds=1, seconds=0.15)
# Where arrays and code land in memory favours one kernel for as long as a process lives, so each
# process counts as one sample. The 95% interval of eight is their range, which also holds the
# median of a new eight 19 times in 20.
PROCESSES = 8
RETIMING = Effort(rounds=1, seconds=0.045, fresh=True)

Timer = Callable[[Candidate, Candidate, Effort], Timing | Failure]


class NoFigure(NamedTuple):
    ratio: None = None
    interval: None = None


class Verdict(NamedTuple):
    """It has only a winner if the timings stayed too noisy."""

    winner: Candidate
    timing: Timing | None = None
    schedule: Gain | NoFigure = NoFigure()
    hints: Gain | NoFigure = NoFigure()


def seconds_needed(call_seconds: float) -> float:
    """About how long `decide` takes when one call of the kernel takes `call_seconds`."""

    def cost(effort: Effort) -> float:
        return max(effort.seconds, 4 * effort.rounds * call_seconds) + 2 * call_seconds + 0.02

    return FINALISTS * cost(RUN_OFF) + PROCESSES * cost(RETIMING)


def decide(
    finalists: Sequence[Candidate], default: Candidate, time: Timer, count: int = PROCESSES
) -> Verdict | Failure:
    """At least one of `finalists` must be stock: hints have to beat it to be kept."""
    others = (candidate for candidate in finalists if candidate != default)
    outcomes = {c: steadiest(partial(time, c, default, RUN_OFF)) for c in others}
    speeds = {default: 1.0} if default in finalists else {}
    speeds |= {c: own.speedup for c, own in outcomes.items() if isinstance(own, Timing)}
    ranked = sorted(speeds, key=speeds.__getitem__, reverse=True)
    best_stock = next((candidate for candidate in ranked if not candidate.hints), None)
    if best_stock is None:
        return next(outcome for outcome in outcomes.values() if isinstance(outcome, Failure))

    winner, hinted, hints, noisy = best_stock, None, NO_GAIN, False
    if ranked[0].hints and isinstance(
        fresh := _retimed(ranked[0], ranked[0].stock, time, count), Timing
    ):
        found, noisy = gain(fresh.ratios), is_noisy(fresh.ratios)
        if found.ratio > 1:
            winner, hinted, hints = ranked[0], fresh, found
        elif found.ratio == 1 and ranked[0].stock == best_stock:
            hints = found

    # Against itself, the default has no gain to give an interval for.
    stock = _retimed(winner.stock, default, time, min(count, 2) if winner == default else count)
    if isinstance(stock, Failure):
        return stock
    schedule = NO_GAIN if winner.stock == default else gain(stock.ratios)
    if noisy or is_noisy(stock.ratios, same=winner.stock == default):
        # Noise may have chosen it, so it stays only if even these samples show its gain.
        return Verdict(
            default if default in speeds and schedule.ratio * hints.ratio <= 1 else winner
        )
    # The run-off can err too. A winner that proves slower than the default gives way to it.
    if default in speeds and schedule.ratio * hints.ratio < 1:
        return decide([default], default, time, count)
    return Verdict(winner, hinted or stock, schedule, hints)


def retime(
    candidate: Candidate, baseline: Candidate, time: Timer, count: int = PROCESSES
) -> Timing | Failure:
    """Fresh samples that are fit to publish."""
    return unless_noisy(_retimed(candidate, baseline, time, count), same=candidate == baseline)


def _retimed(
    candidate: Candidate, baseline: Candidate, time: Timer, count: int
) -> Timing | Failure:
    return steadiest(partial(_take, candidate, baseline, time, count), same=candidate == baseline)


def _take(candidate: Candidate, baseline: Candidate, time: Timer, count: int) -> Timing | Failure:
    timings = []
    for _ in range(count):
        if isinstance(timing := time(candidate, baseline, RETIMING), Failure):
            return timing
        timings.append(timing)
    # The processes may meet different devices, and not every one need have a counter.
    clock = min((timing.clock for timing in timings), key=lambda c: c == Clock.PMU_CYCLES)
    if count < MIN_ROUNDS:  # too few for an interval, as from an early pack's runner
        return Timing(sum((timing.rounds for timing in timings), ()), clock)
    return Timing(tuple(timing.typical for timing in timings), clock)
