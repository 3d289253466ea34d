"""What a hint policy may do. In every list of choices, the first is what LLVM does unasked."""

from collections.abc import Sequence

import numpy as np

from rlens_tvm.ir.decisions import RangeHint, Switches
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.report import Report
from rlens_tvm.policy.observation import MAX_GROUPS, Observation, visible_ranges

SWITCHES: Sequence[Sequence[str]] = (
    ("", "pre-RA-sched=list-burr", "pre-RA-sched=list-hybrid", "pre-RA-sched=list-ilp"),
    (
        *("", "enable-misched=false", "misched=ilpmin", "misched=ilpmax"),
        *("misched-prera-direction=topdown", "misched-prera-direction=bidirectional"),
    ),
    ("", "misched-regpressure=false"),
    ("", "disable-machine-licm=true"),
    ("", "sink-insts-to-avoid-spills=true"),
    ("", "greedy-reverse-local-assignment=true"),
    (
        *("", "split-spill-mode=default", "split-spill-mode=size"),
        *("next-use-spills=tight", "next-use-spills=clean", "next-use-spills=loose"),
    ),
)
EVICTIONS = (None, 0, 1, 2)
WEIGHT_SCALES = (1.0, 0.01, 100.0)
PRIORITIES = (0, 127, -127)
MAX_REGISTERS = 32  # a preference of n names the nth register that LLVM would try

SWITCH_CHOICES = np.array([len(values) for values in SWITCHES])
RANGE_CHOICES = np.array([len(EVICTIONS), len(WEIGHT_SCALES), len(PRIORITIES), 1 + MAX_REGISTERS])
# A group either has no preference, or gives each member a register of its own.
GROUP_CHOICES = np.array([*RANGE_CHOICES[:3], 2])


def to_switches(choices: Sequence[int] | Array) -> Switches:
    chosen = (values[n].partition("=") for values, n in zip(SWITCHES, choices, strict=True) if n)
    return tuple(sorted((name, value) for name, _, value in chosen))


def from_switches(switches: Switches) -> list[int] | None:
    """None if they are not among the policy's choices."""
    given = {f"{name}={value}" for name, value in switches}
    choices = [next((n for n, each in enumerate(own) if each in given), 0) for own in SWITCHES]
    return choices if to_switches(choices) == switches else None


def legal_for_switches(report: Report) -> Array:
    """How many of each switch's first choices are legal. LLVM's list-ilp crashes on AArch64."""
    legal = SWITCH_CHOICES.copy()
    legal[0] -= report.arch != "x86_64"
    return legal


def legal_for_ranges(report: Report) -> Array:
    """For each visible range and kind of hint, how many of the first choices are legal."""
    ranges = visible_ranges(report)
    legal = np.tile(RANGE_CHOICES, (len(ranges), 1))
    for row, live in zip(legal, ranges, strict=True):
        limit = report.pressure[live.bank].limit
        if live.hot_pressure <= limit - 2 or live.size < 3:
            row[0] = 1  # evicting it would free nothing
        row[3] = 1 + min(MAX_REGISTERS, len(_registers(report, live.register_class)))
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
    turn = np.cumsum(choices[:, 3]) - 1
    choices[:, 3] *= legal[:, 3] - 1 - turn % np.maximum(1, legal[:, 3] - 1)
    return np.asarray(np.where(choices < legal, choices, 0))


def to_range_hints(report: Report, choices: Array) -> tuple[RangeHint, ...]:
    """`choices` has a legal row for each visible range."""
    return tuple(
        RangeHint(
            live.id,
            WEIGHT_SCALES[weight],
            PRIORITIES[priority],
            _registers(report, live.register_class)[prefer - 1] if prefer else "",
            EVICTIONS[evict],
        )
        for live, (evict, weight, priority, prefer) in zip(
            visible_ranges(report), choices.tolist(), strict=True
        )
        if evict or weight or priority or prefer
    )


def from_range_hints(report: Report, hints: Sequence[RangeHint]) -> Array:
    """A row for each visible range. Any preference is 1, and what the policy cannot choose is 0."""
    by_range, rows = {hint.live_range: hint for hint in hints}, []
    for live in visible_ranges(report):
        hint = by_range.get(live.id, RangeHint(live.id))
        kinds = (
            (EVICTIONS, hint.evict),
            (WEIGHT_SCALES, hint.weight_scale),
            (PRIORITIES, hint.priority),
        )
        rows.append([*(own.index(v) if v in own else 0 for own, v in kinds), bool(hint.prefer)])
    return np.array(rows, np.int64).reshape(-1, len(RANGE_CHOICES))


def _registers(report: Report, register_class: str) -> list[str]:
    return list(report.registers[register_class])
