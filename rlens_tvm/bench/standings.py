"""Samples entrants in turn, and says how ours stands against each."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from rlens_tvm.farm.statistics import MIN_ROUNDS, is_noisy
from rlens_tvm.ir.noise import TAKES
from rlens_tvm.search.packs.gpu_race import standing
from rlens_tvm.support.process import Message

Samples = dict[str, list[float]]


class Peer(NamedTuple):
    library: str
    form: str
    call: Callable[[], Any]  # gives the result, or a function that reads it from its own layout
    ranked: bool = True  # False for a yardstick that is no way to compute the workload
    rounds: bool = False  # whether it sums in a narrow type
    unit: float = 0  # if it can only write int8, what one step of that stands for

    def result(self) -> Any:
        return made() if callable(made := self.call()) else made


def interleave(timers: Mapping[str, Callable[[], float]], seconds: float) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in timers}
    order, deadline = list(timers), time.monotonic() + seconds
    while len(samples["ours"]) < MIN_ROUNDS or time.monotonic() < deadline:
        for name in order:
            samples[name].append(timers[name]())
        order.reverse()
    return samples


def steady_samples(take: Callable[[], Samples], libraries: Collection[str] = ()) -> Samples | None:
    """The first take that is not noisy, or else all of them as one, or None if that is too.

    One of the `libraries` that stays noisy is left out, if even its fastest sample is not the best.
    """
    pooled: Samples = {}
    for _ in range(TAKES):
        if not _noisy(samples := take()):
            return samples
        pooled = {name: pooled.get(name, []) + each for name, each in samples.items()}
    noisy = _noisy(pooled)
    best = min((statistics.median(pooled[name]) for name in {*libraries} - noisy), default=math.inf)
    if all(name in libraries and min(pooled[name]) > best for name in noisy):
        return {name: each for name, each in pooled.items() if name not in noisy}
    return None


def _noisy(samples: Samples) -> set[str]:
    def ratios(name: str) -> list[float]:
        return [a / b for a, b in zip(samples[name], samples["ours"], strict=True)]

    return {name for name in samples if is_noisy(ratios(name))}


def standings(samples: Mapping[str, list[float]], peers: Mapping[str, Peer]) -> Message:
    rows: dict[bool, list[Message]] = {True: [], False: []}
    for name in (name for name in samples if name != "ours"):
        row = standing(name, peers[name].form, samples[name], samples["ours"])
        rows[peers[name].ranked].append(row)
    return {
        "seconds": statistics.median(samples["ours"]),
        "peers": sorted(rows[True], key=lambda row: row["ratio"]),
        "others": rows[False],
    }
