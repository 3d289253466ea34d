"""The names of actions and features, by which a file's columns are matched with this release's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.report import Counts
from rlens_tvm.policy.actions import FUNCTION_ACTIONS, GROUP_ACTIONS
from rlens_tvm.policy.observation import FUNCTION_FEATURES, GROUP_FEATURES

Actions = Mapping[str, list[Any]]  # each one's choices
Place = tuple[int, int]  # the numbers of an action and of one of its choices


class Names(NamedTuple):
    switches: Actions
    hints: Actions
    function: list[str]
    group: list[str]
    counts: list[str]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Raises KeyError, TypeError or ValueError."""
        switches, hints = (
            {name: list(own) for name, own in dict(data[part]).items()}
            for part in ("switches", "hints")
        )
        return cls(switches, hints, *(list(data[part]) for part in cls._fields[2:]))

    @property
    def options(self) -> int:
        """No action has more choices."""
        return max(map(len, (*self.switches.values(), *self.hints.values())))

    @property
    def priced(self) -> list[str]:
        return self.counts[: self.counts.index("cycles") + 1]

    @property
    def spelled(self) -> set[tuple[Any, ...]]:
        """Every choice, feature and count."""
        actions = {**self.switches, **self.hints}
        choices = {(action, choice) for action, own in actions.items() for choice in own}
        return choices | {(part, name) for part in self._fields[2:] for name in getattr(self, part)}

    def is_same(self, other: "Names") -> bool:
        """In their order too, which dictionaries leave out of a comparison."""
        return repr(self) == repr(other)


CURRENT = Names.from_json(
    {"switches": FUNCTION_ACTIONS, "hints": GROUP_ACTIONS}
    | {"function": FUNCTION_FEATURES, "group": GROUP_FEATURES, "counts": Counts._fields}
)


def rearranged(rows: Any, theirs: Sequence[str], ours: Sequence[str], blank: float = 0) -> Array:
    """From a row for each of their names to one for each of ours. Raises ValueError."""
    by_name = dict(zip(theirs, rows := np.asarray(rows), strict=True))
    missing = np.full_like(rows[0], blank)
    return np.array([by_name.get(name, missing) for name in ours])


def shared_choices(theirs: Actions, ours: Actions) -> Iterator[tuple[Place, Place]]:
    """Their place and ours of each choice that both have."""
    for action, (name, choices) in enumerate(ours.items()):
        for choice, value in enumerate(choices):
            if value in theirs.get(name, ()):
                yield ([*theirs].index(name), theirs[name].index(value)), (action, choice)


# What policy formats 1 and 2 and measurement format 1 hold, and do not name. It never changes.
_PRICED = [
    *("instructions", "spills", "reloads", "copies", "loads", "stores", "vector", "vector_moves"),
    *("latency", "throughput", "cycles"),
]
_OF_A_BANK = "hot_excess", "hot_excess_share", "excess", "carried", "through"
UNNAMED = Names(
    switches={
        "dag scheduler": ["", *(f"pre-RA-sched=list-{name}" for name in ("burr", "hybrid", "ilp"))],
        "machine scheduler": [
            *("", "enable-misched=false", "misched=ilpmin", "misched=ilpmax"),
            *("misched-prera-direction=topdown", "misched-prera-direction=bidirectional"),
        ],
        "pressure tracking": ["", "misched-regpressure=false"],
        "hoisting": ["", "disable-machine-licm=true"],
        "sinking": ["", "sink-insts-to-avoid-spills=true"],
        "local assignment": ["", "greedy-reverse-local-assignment=true"],
        "spilling": [
            *("", "split-spill-mode=default", "split-spill-mode=size"),
            *("next-use-spills=tight", "next-use-spills=clean", "next-use-spills=loose"),
        ],
    },
    hints={
        "evict": [None, 0, 1, 2],
        "weight_scale": [1.0, 0.01, 100.0],
        "priority": [0, 127, -127],
        "prefer": [False, True],
    },
    function=[
        *(f"{code}.{count}" for code in ("stock", "now") for count in _PRICED),
        *(f"{bank}.{name}" for bank in ("vector", "general") for name in _OF_A_BANK),
        *("loop.size", "loop.stack_traffic", "loop.copies", "loop.share"),
        *("loop.latency", "loop.throughput"),
    ],
    group=[
        *("carried", "invariant", "passing", "local", "outside", "file", "remat", "loaded"),
        *("uses.0", "uses.1", "uses.2", "uses.3", "hot_uses", "hot_defs", "copies", "size"),
        *("size_share", "weight", "interference", "excess_share", "hot_excess", "hot_excess_share"),
        *("queued", "hot_use_share", "group.exists", "group.log_size", "group.size"),
    ],
    counts=[
        *_PRICED,
        *("work", "wide", "vector_copies", "vector_loads", "vector_stores", "branches", "calls"),
    ],
)
