"""Samples entrants in turn, and says how ours stands against each."""

import statistics
import time
from collections.abc import Callable, Mapping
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


def steady_samples(take: Callable[[], Samples]) -> Samples | None:
    """The first take that is not noisy, or else all of them as one, or None if that is too."""

    def is_steady(samples: Samples) -> bool:
        ours = samples["ours"]
        ratios = ([a / b for a, b in zip(each, ours, strict=True)] for each in samples.values())
        return not any(map(is_noisy, ratios))

    pooled: Samples = {}
    for _ in range(TAKES):
        if is_steady(samples := take()):
            return samples
        pooled = {name: pooled.get(name, []) + each for name, each in samples.items()}
    return pooled if is_steady(pooled) else None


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
