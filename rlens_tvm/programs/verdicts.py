"""Whether one build of a program is faster than another."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import replace

from rlens_tvm.backends.llc_protocol import Compilation
from rlens_tvm.farm.commands import Files
from rlens_tvm.farm.statistics import is_noisy
from rlens_tvm.ir.timing import Clock, Failure, Timing
from rlens_tvm.programs.runner import ProgramRunner

FIRST_SECONDS = 0.35  # most changes gain nothing, and are dropped after this much timing
MAX_DOUBLINGS = 3
FEWEST_PAIRS = 6
SMALLEST_GAIN = 0.006
# Where code lands moves a program by several percent. These shifts meet each place in a cache
# line three times, and spread over a page.
PADDINGS = tuple(336 * n for n in range(12))


def _error_of(timing: Timing) -> float:
    """The standard error of its log, from a measure of spread that a disturbed pair cannot move."""
    logs, middle = [math.log(ratio) for ratio in timing.ratios], math.log(timing.speedup)
    return 1.86 * statistics.median(abs(log - middle) for log in logs) / math.sqrt(len(logs))


def verdict(timing: Timing) -> bool | None:
    """Whether it gains, or None while more pairs are worth their time."""
    pairs, middle = len(timing.rounds), math.log(timing.speedup)
    if is_noisy(timing.ratios):
        return None
    if middle < SMALLEST_GAIN:
        return False
    # As the pairs run out, a likely gain is better kept than lost. The finals check them all.
    needed = 2.5 if pairs < 16 else 2.0 if pairs < 32 else 1.3
    return True if pairs >= FEWEST_PAIRS and middle > needed * _error_of(timing) else None


def race(runner: ProgramRunner, own: Files, baseline: Files) -> Timing | Failure:
    """Doubles the pairs until there is a verdict. A gain must last through one doubling."""
    found = runner.time(own, baseline, 2 * max(1, round(FIRST_SECONDS / (4 * runner.seconds))))
    for doubling in range(MAX_DOUBLINGS):
        if isinstance(found, Failure) or verdict(found) is False or (doubling and verdict(found)):
            break
        if isinstance(more := runner.time(own, baseline, len(found.rounds)), Failure):
            return more
        found = replace(more, rounds=found.rounds + more.rounds)
    return found


def pairs_for_each_placement(runner: ProgramRunner) -> int:
    return 2 * max(1, min(3, round(0.1 / runner.seconds)))


def at_each_placement(
    runner: ProgramRunner, compiled: Mapping[str, Compilation]
) -> Timing | Failure:
    """Against stock, with one round for each placement of the two programs' code."""
    rounds = []
    for padding in PADDINGS:
        own, stock = runner.link(compiled, padding), runner.link({}, padding)
        if isinstance(timing := runner.time(own, stock, pairs_for_each_placement(runner)), Failure):
            return timing
        rounds.append(timing.typical)
    return Timing(tuple(rounds), Clock.ELAPSED)
