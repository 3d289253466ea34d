"""Whether paired timings show a gain."""

import math
from typing import NamedTuple

from rlens_tvm.ir.timing import median_ratio

MIN_ROUNDS = 6  # fewer cannot give a 95% sign-test interval


class Gain(NamedTuple):
    """A speed ratio and its 95% interval. It is exactly 1 unless the interval excludes 1."""

    ratio: float
    interval: tuple[float, float] | None


NO_GAIN = Gain(1.0, (1.0, 1.0))  # of a kernel over its own machine code


def sign_interval(ratios: list[float]) -> tuple[float, float] | None:
    """The 95% interval of the median. It assumes nothing about the shape of the noise."""
    count, below, outside = len(ratios), 0, 0
    while 40 * (below := below + math.comb(count, outside)) <= 2**count:
        outside += 1
    ordered = sorted(ratios)
    return (ordered[outside - 1], ordered[-outside]) if outside else None


def gain(ratios: list[float]) -> Gain:
    interval = sign_interval(ratios)
    differs = interval is not None and not interval[0] <= 1 <= interval[1]
    return Gain(median_ratio(ratios) if differs else 1.0, interval)
