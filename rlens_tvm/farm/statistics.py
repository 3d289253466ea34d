"""Whether paired timings show a gain, and whether they are too noisy to show anything."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from rlens_tvm.ir.noise import TAKES, TOO_NOISY, is_too_wide
from rlens_tvm.ir.timing import Failure, Fault, Timing, Trial, median_ratio

MIN_ROUNDS = 6  # fewer cannot give a 95% sign-test interval


class Gain(NamedTuple):
    """A speed ratio and its 95% interval. It is exactly 1 unless the interval excludes 1."""

    ratio: float
    interval: tuple[float, float] | None


NO_GAIN = Gain(1.0, (1.0, 1.0))  # of a kernel over its own machine code


def sign_interval(ratios: list[float]) -> tuple[float, float] | None:
    """The 95% interval of the median. It assumes nothing about the shape of the noise."""
    ordered, rank = sorted(ratios), _end_rank(len(ratios))
    return (ordered[rank - 1], ordered[-rank]) if rank else None


@cache
def _end_rank(count: int) -> int:
    below = rank = 0
    while 40 * (below := below + math.comb(count, rank)) <= 2**count:
        rank += 1
    return rank


def gain(ratios: list[float]) -> Gain:
    interval = sign_interval(ratios)
    differs = interval is not None and not interval[0] <= 1 <= interval[1]
    return Gain(median_ratio(ratios) if differs else 1.0, interval)


def is_noisy(ratios: list[float], *, same: bool = False) -> bool:
    """With `same`, both sides ran the same code, so any distance from 1 is noise too."""
    return is_too_wide(*(sign_interval(ratios) or ratios), *[1.0] * same)


def is_steady(trial: Trial) -> bool:
    return not (isinstance(trial.outcome, Timing) and is_noisy(trial.outcome.ratios))


def steadiest(take: Callable[[], Timing | Failure], *, same: bool = False) -> Timing | Failure:
    """The first take that is not noisy. Failing that, all of them as one, which may still be."""
    takes: list[Timing] = []
    for _ in range(TAKES):
        timing = take()
        if isinstance(timing, Failure) or not is_noisy(timing.ratios, same=same):
            return timing
        if timing in takes:  # a pack's record can only repeat itself
            break
        takes.append(timing)
    return replace(takes[-1], rounds=sum((each.rounds for each in takes), ()))


def unless_noisy(timing: Timing | Failure, *, same: bool = False) -> Timing | Failure:
    noisy = isinstance(timing, Timing) and is_noisy(timing.ratios, same=same)
    return Failure(Fault.NOISE, TOO_NOISY) if noisy else timing
