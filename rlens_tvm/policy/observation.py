"""What a hint policy sees: rlens-llc's reports as numbers.

Nothing here names a CPU, a vector width or a number of registers, so one policy can serve them all.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.report import Counts, Pressure, Range, Report

MAX_RANGES = 512  # in a larger function, the shortest ranges and those outside the loop go unseen
MAX_GROUPS = 32
BOUND = 4.0  # on every feature's size

_BANKS = ("vector", "general")  # whose pressure is among a function's features
_FILES = {"general": 0.0, "mask": 0.5, "vector": 1.0}  # whose ranges are shown, and by what number
_ROLES = ("carried", "invariant", "passing", "local", "outside")

CODE_FEATURES = Counts._fields.index("cycles") + 1
# The stock code, the code so far, and then the pressure and the hot loop.
FUNCTION_FEATURES = 2 * CODE_FEATURES + 5 * len(_BANKS) + 6
RANGE_FEATURES = len(_ROLES) + 19
GROUP_FEATURES = RANGE_FEATURES + 3


@dataclass(frozen=True)
class Observation:
    function: Array
    ranges: Array  # a row of features for each range that hints can help
    # Ranges that play the same part in the hot loop share a group. Two dozen accumulators hinted
    # one by one at random would cancel out, and no reward could tell them apart.
    group: Array

    @cached_property
    def groups(self) -> Array:
        """Each group's mean features, and its size."""
        members = (self.group == np.arange(MAX_GROUPS)[:, None]).astype(np.float32)
        count = members.sum(1, keepdims=True)
        sizes = [count > 0, np.log1p(count) / 4, np.tanh(count / 8)]
        return np.hstack([members @ self.ranges / count.clip(1), *sizes]).astype(np.float32)


def observe(stock: Report, now: Report) -> Observation:
    """`now` is the report on the function under the advice given so far."""
    ranges = visible_ranges(now)
    rows = np.array([_describe(live, now) for live in ranges], np.float32)
    numbers: dict[object, int] = {}
    group = [numbers.setdefault(_part(live), len(numbers)) for live in ranges]
    return Observation(
        _function_features(stock, now, ranges),
        rows.reshape(-1, RANGE_FEATURES).clip(-BOUND, BOUND),
        np.array(group, np.int64).clip(max=MAX_GROUPS - 1),
    )


def code_features(stock: Report, now: Report) -> Array:
    return count_features(stock.weighted, now.weighted)


def count_features(stock: Counts, now: Counts) -> Array:
    """What one call of each runs, as a share of stock's instructions."""
    counts = [*stock[:CODE_FEATURES], *now[:CODE_FEATURES]]
    return np.array(np.minimum(np.divide(counts, max(counts[0], 1e-9)), BOUND), np.float32)


def _function_features(stock: Report, now: Report, ranges: list[Range]) -> Array:
    features = list(code_features(stock, now))
    for bank in _BANKS:
        pressure = now.pressure.get(bank, Pressure(0, 0, 16))
        limit, own = pressure.limit, [live for live in ranges if live.bank == bank]
        excess = pressure.hot_peak - limit
        features += [math.tanh(excess / 3), math.tanh(excess / limit)]
        features.append(math.tanh((pressure.peak - limit) / 8))
        # Whether the values that outlive a turn of the loop would fit by themselves.
        for count in (sum(live.carried for live in own), sum(live.through for live in own)):
            features.append(math.tanh((count - limit + 0.5) / 2))
    loop = now.hot_loop
    size, cycles = max(1, loop.instructions), max(1, loop.cycles)
    features += [math.log(size) / 2 - 2, 4 * loop.stack_traffic / size]
    features += [4 * loop.copies / size, size / max(1, now.code.instructions)]
    features += [2 * bound / cycles - 1 for bound in (loop.latency, loop.throughput)]
    return np.array(features, np.float32).clip(-BOUND, BOUND)


def visible_ranges(report: Report) -> list[Range]:
    """The ranges of register files that are nearly full, cheapest to spill first."""
    pressure = report.pressure
    full = [b for b in _FILES if b in pressure and pressure[b].peak > pressure[b].limit - 2]
    ranges = report.ranges
    found = [live for live in ranges if live.bank in full and live.weight is not None]
    found.sort(key=lambda live: (not live.hot_pressure, -live.size))
    return sorted(found[:MAX_RANGES], key=lambda live: live.weight or 0)


def group_names(report: Report) -> list[object]:
    """In the order of the groups' numbers."""
    return list(dict.fromkeys(map(_part, visible_ranges(report))))


def _role(live: Range) -> str:
    if not live.through:
        return "local" if live.hot_pressure else "outside"
    return "carried" if live.carried else "invariant" if live.hot_uses else "passing"


def _part(live: Range) -> object:
    role = _role(live)
    busy = (live.hot_uses > 1) + (live.hot_uses > 4)
    length = (live.size > 6) + (live.size > 32) if role == "local" else 0
    return live.bank, role, busy, length, role == "local" and live.loaded


def _describe(live: Range, report: Report) -> list[float]:
    limit, role = report.pressure[live.bank].limit, _role(live)
    loop = max(1, report.hot_loop.instructions)
    counts = [*live.uses, live.hot_uses, live.hot_defs, live.copies]
    return [
        *(float(role == other) for other in _ROLES),
        *(_FILES[live.bank], float(live.remat), float(live.loaded)),
        *(math.log1p(count) / 2 for count in counts),
        math.log1p(live.size) / 4,
        min(2.0, live.size / loop),
        math.log((live.weight or 0) / max(1.0, report.weighted.instructions / loop) + 1e-9) / 8,
        math.log1p(live.interference / limit) / 2,
        math.tanh((live.pressure - limit) / limit),
        math.tanh((live.hot_pressure - limit) / 3),
        math.tanh((live.hot_pressure - limit) / limit),
        math.log(max(1, live.queued)),  # greedy queues a range again when it evicts or splits it
        min(1.0, live.hot_uses / loop * 8),
    ]
