"""What a hint policy may do. In every list of choices, the first is what LLVM does unasked.

Files know an action by its key and a choice by its value, so either may be added, and not renamed.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlens_tvm.ir.decisions import RangeHint, Switches
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.report import Report
from rlens_tvm.policy.observation import MAX_GROUPS, Observation, visible_ranges

ORDERS = "source-order", "tight-order", "early-order"  # rlens-llc's own schedulers
FUNCTION_ACTIONS: Mapping[str, Sequence[str]] = {
    "dag scheduler": ("", *(f"pre-RA-sched=list-{name}" for name in ("burr", "hybrid", "ilp"))),
    "machine scheduler": (
        *("", "enable-misched=false", "misched=ilpmin", "misched=ilpmax"),
        *("misched-prera-direction=topdown", "misched-prera-direction=bidirectional"),
        *(f"misched={order}" for order in ORDERS),
    ),
    "pressure tracking": ("", "misched-regpressure=false"),
    "hoisting": ("", "disable-machine-licm=true"),
    "sinking": ("", "sink-insts-to-avoid-spills=true"),
    "local assignment": ("", "greedy-reverse-local-assignment=true"),
    "spilling": (
        *("", "split-spill-mode=default", "split-spill-mode=size"),
        *("next-use-spills=tight", "next-use-spills=clean", "next-use-spills=loose"),
    ),
}
# Each comes last among its action's choices. LLVM's list-ilp crashes on AArch64.
_X86_ONLY = {"pre-RA-sched=list-ilp"}
_RANGE_ACTIONS: Mapping[str, Sequence[Any]] = {  # by the field of RangeHint that each sets
    "evict": (None, 0, 1, 2),
    "weight_scale": (1.0, 0.01, 100.0),
    "priority": (0, 127, -127),
}
# A range's last choice is a register: n names the nth that LLVM would try. A group either has no
# preference, or gives each member a register of its own.
MAX_REGISTERS = 32
GROUP_ACTIONS = {**_RANGE_ACTIONS, "prefer": (False, True)}
_EVICT, _PREFER = [*GROUP_ACTIONS].index("evict"), -1

SWITCHES = tuple(FUNCTION_ACTIONS.values())
SWITCH_CHOICES = np.array([len(values) for values in SWITCHES])
GROUP_CHOICES = np.array([len(values) for values in GROUP_ACTIONS.values()])
RANGE_CHOICES = np.append(GROUP_CHOICES[:_PREFER], 1 + MAX_REGISTERS)


def to_switches(choices: Sequence[int] | Array) -> Switches:
    chosen = (values[n].partition("=") for values, n in zip(SWITCHES, choices, strict=True) if n)
    return tuple(sorted((name, value) for name, _, value in chosen))


def from_switches(switches: Switches) -> list[int] | None:
    """None if they are not among the policy's choices."""
    given = {f"{name}={value}" for name, value in switches}
    choices = [next((n for n, each in enumerate(own) if each in given), 0) for own in SWITCHES]
    return choices if to_switches(choices) == switches else None


def legal_for_switches(report: Report) -> Array:
    """How many of each switch's first choices are legal."""
    barred = set() if report.arch == "x86_64" else _X86_ONLY
    return np.array([len(set(values) - barred) for values in SWITCHES])


def legal_for_ranges(report: Report) -> Array:
    """For each visible range and kind of hint, how many of the first choices are legal."""
    ranges = visible_ranges(report)
    legal = np.tile(RANGE_CHOICES, (len(ranges), 1))
    for row, live in zip(legal, ranges, strict=True):
        limit = report.pressure[live.bank].limit
        if live.hot_pressure <= limit - 2 or live.size < 3:
            row[_EVICT] = 1  # evicting it would free nothing
        row[_PREFER] = 1 + min(MAX_REGISTERS, len(report.registers[live.register_class]))
    return legal


def legal_for_groups(seen: Observation, legal: Array) -> Array:
    """A group may do what any of its members may."""
    most = np.ones((MAX_GROUPS, len(GROUP_CHOICES)), np.int64)
    np.maximum.at(most, seen.group, legal)
    return np.asarray(np.minimum(most, GROUP_CHOICES))


def spread(seen: Observation, legal: Array, group_choices: Array) -> Array:
    """From each group's choices to each range's."""
    choices = group_choices[seen.group]
    # Preferred registers are handed out from the end of LLVM's order, which it uses least.
    turn, registers = np.cumsum(choices[:, _PREFER]) - 1, legal[:, _PREFER] - 1
    choices[:, _PREFER] *= registers - turn % np.maximum(1, registers)
    return np.asarray(np.where(choices < legal, choices, 0))


def to_range_hints(report: Report, choices: Array) -> tuple[RangeHint, ...]:
    """`choices` has a legal row for each visible range."""
    hints = []
    for live, (*row, prefer) in zip(visible_ranges(report), choices.tolist(), strict=True):
        if prefer or any(row):
            chosen = zip(_RANGE_ACTIONS.items(), row, strict=True)
            fields = {name: values[n] for (name, values), n in chosen}
            register = report.registers[live.register_class][prefer - 1] if prefer else ""
            hints.append(RangeHint(live.id, prefer=register, **fields))
    return tuple(hints)


def from_range_hints(report: Report, hints: Sequence[RangeHint]) -> Array:
    """A row for each visible range. Any preference is 1, and what the policy cannot choose is 0."""
    by_range, rows = {hint.live_range: hint for hint in hints}, []
    for live in visible_ranges(report):
        hint = by_range.get(live.id, RangeHint(live.id))
        given = ((values, getattr(hint, name)) for name, values in _RANGE_ACTIONS.items())
        rows.append([*(own.index(v) if v in own else 0 for own, v in given), bool(hint.prefer)])
    return np.array(rows, np.int64).reshape(-1, len(RANGE_CHOICES))
