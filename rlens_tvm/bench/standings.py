"""Samples entrants in turn, and says how ours stands against each."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rlens_tvm.farm.statistics import MIN_ROUNDS
from rlens_tvm.support.process import Message
from rlens_tvm.tuning.gpu_race import standing

SAMPLE_SECONDS = 2e-3


class Peer(NamedTuple):
    library: str
    form: str
    call: Callable[[], Any]
    ranked: bool = True  # False for a yardstick that is no way to compute the workload
    rounds: bool = False  # whether it sums in a narrow type
    unit: float = 0  # if it can only write int8, what one step of that stands for


def interleave(timers: Mapping[str, Callable[[], float]], seconds: float) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in timers}
    order, deadline = list(timers), time.monotonic() + seconds
    while len(samples["ours"]) < MIN_ROUNDS or time.monotonic() < deadline:
        for name in order:
            samples[name].append(timers[name]())
        order.reverse()
    return samples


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
