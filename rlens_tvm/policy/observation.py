"""What a hint policy sees: rlens-llc's reports as numbers.

Nothing here names a CPU, a vector width or a number of registers, so one policy can serve them all.
Files know a feature by its key, so one whose meaning changes needs a new key.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.report import Core, Counts, Pressure, Range, Report

MAX_RANGES = 512  # in a larger function, the shortest ranges and those outside the loop go unseen
MAX_GROUPS = 32
BOUND = 4.0  # on every feature's size

_BANKS = ("vector", "general")  # whose pressure is among a function's features
_FILES = {"general": 0.0, "mask": 0.5, "vector": 1.0}  # whose ranges are shown, and by what number
_ROLES = ("carried", "invariant", "passing", "local", "outside")
_DEPTHS = 4  # of loops, by which rlens-llc counts a range's uses

CODE_FEATURES = Counts._fields.index("cycles") + 1  # the first counts, which have prices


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
    rows = np.array([[*_range_features(live, now).values()] for live in ranges], np.float32)
    function = np.array([*_function_features(stock, now, ranges).values()], np.float32)
    numbers: dict[object, int] = {}
    group = [numbers.setdefault(_part(live), len(numbers)) for live in ranges]
    return Observation(
        function.clip(-BOUND, BOUND),
        rows.reshape(-1, len(RANGE_FEATURES)).clip(-BOUND, BOUND),
        np.array(group, np.int64).clip(max=MAX_GROUPS - 1),
    )


def code_features(stock: Report, now: Report) -> Array:
    return count_features(stock.weighted, now.weighted)


def count_features(stock: Counts, now: Counts) -> Array:
    """What one call of each runs, as a share of stock's instructions."""
    counts = [*stock[:CODE_FEATURES], *now[:CODE_FEATURES]]
    return np.array(np.minimum(np.divide(counts, max(counts[0], 1e-9)), BOUND), np.float32)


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


def _function_features(stock: Report, now: Report, ranges: list[Range]) -> dict[str, float]:
    """Training takes the first ones for `code_features`."""
    names = (f"{code}.{n}" for code in ("stock", "now") for n in Counts._fields[:CODE_FEATURES])
    found = dict(zip(names, code_features(stock, now), strict=True))
    for bank in _BANKS:
        peak, hot_peak, limit = now.pressure.get(bank, Pressure(0, 0, 16))
        own = [live for live in ranges if live.bank == bank]
        found |= {
            f"{bank}.hot_excess": math.tanh((hot_peak - limit) / 3),
            f"{bank}.hot_excess_share": math.tanh((hot_peak - limit) / limit),
            f"{bank}.excess": math.tanh((peak - limit) / 8),
            # Whether the values that outlive a turn of the loop would fit by themselves.
            f"{bank}.carried": math.tanh((sum(live.carried for live in own) - limit + 0.5) / 2),
            f"{bank}.through": math.tanh((sum(live.through for live in own) - limit + 0.5) / 2),
        }
    loop = now.hot_loop
    size, cycles = max(1, loop.instructions), max(1, loop.cycles)
    return found | {
        "loop.size": math.log(size) / 2 - 2,
        "loop.stack_traffic": 4 * loop.stack_traffic / size,
        "loop.copies": 4 * loop.copies / size,
        "loop.share": size / max(1, now.code.instructions),
        "loop.latency": 2 * loop.latency / cycles - 1,
        "loop.throughput": 2 * loop.throughput / cycles - 1,
    }


def _range_features(live: Range, report: Report) -> dict[str, float]:
    limit, role = report.pressure[live.bank].limit, _role(live)
    loop = max(1, report.hot_loop.instructions)
    turns = max(1.0, report.weighted.instructions / loop)
    counts = {f"uses.{depth}": count for depth, count in enumerate(live.uses)}
    counts |= {"hot_uses": live.hot_uses, "hot_defs": live.hot_defs, "copies": live.copies}
    return {
        **{other: role == other for other in _ROLES},
        **{"file": _FILES[live.bank], "remat": live.remat, "loaded": live.loaded},
        **{name: math.log1p(count) / 2 for name, count in counts.items()},
        "size": math.log1p(live.size) / 4,
        "size_share": min(2.0, live.size / loop),
        "weight": math.log((live.weight or 0) / turns + 1e-9) / 8,
        "interference": math.log1p(live.interference / limit) / 2,
        "excess_share": math.tanh((live.pressure - limit) / limit),
        "hot_excess": math.tanh((live.hot_pressure - limit) / 3),
        "hot_excess_share": math.tanh((live.hot_pressure - limit) / limit),
        "queued": math.log(max(1, live.queued)),  # greedy does so again when it evicts or splits it
        "hot_use_share": min(1.0, live.hot_uses / loop * 8),
    }


def _feature_names() -> tuple[list[str], list[str]]:
    """Those of an empty function and range, so that each feature is written in one place."""
    nothing = dict.fromkeys(Counts._fields, 0)
    fields: dict[str, Any] = dict.fromkeys(("code", "hot_loop", "weighted"), nothing)
    fields["pressure"] = {"vector": Pressure(0, 0, 16)._asdict()}
    report = Report.from_json(fields | {"core": dict.fromkeys(Core._fields, 0)})
    fields = dict.fromkeys(Range._fields, 0) | {"bank": "vector", "uses": [0] * _DEPTHS}
    return [*_function_features(report, report, [])], [*_range_features(Range(**fields), report)]


FUNCTION_FEATURES, RANGE_FEATURES = _feature_names()
GROUP_FEATURES = [*RANGE_FEATURES, "group.exists", "group.log_size", "group.size"]
