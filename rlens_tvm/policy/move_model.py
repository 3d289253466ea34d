"""Predicts what a change to a program's hints will do to the time of the code that it reaches.

Most changes do nothing and a few do much, so it gives odds on a range of effects, not one guess.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlens_tvm.ir.cores import Properties
from rlens_tvm.ir.report import Counts

EFFECTS = -0.3, -0.1, -0.03, 0.0, 0.03, 0.1, 0.3  # logs of speed-ups
Features = dict[str, float]
ALIGN_BRANCHES = "align branches"
_ABOUT_JUMPS = ALIGN_BRANCHES, "x86-pad"


class Change(NamedTuple):
    """What is known of a move before it is compiled."""

    kind: str
    functions: int  # that it changes; 0 for whole files
    size: int = 0  # of its loop or callee
    trips: float = 0.0
    function: Counts | None = None  # of one call, if it changes one


def options_in(kind: str) -> dict[str, str]:
    """A move that sets LLVM's options for whole files is named by them."""
    return dict(word.split("=", 1) for word in kind.split() if "=" in word)


def features_of(change: Change, core: Properties) -> Features:
    kind = change.kind
    if kind.startswith(_ABOUT_JUMPS) and not core.slow_jumps:
        kind += " on a core with no slow jumps"
    family = kind if kind.startswith("skip") else kind.split()[0].partition("=")[0]
    found = {"": 1.0, kind: 1.0, f"any {family}": 1.0, "many": float(change.functions != 1)}
    facts = {"size": math.log(change.size / 30) / 2} if change.size else {}
    facts |= {"trips": math.log(change.trips / 16) / 3} if change.trips else {}
    if (own := change.function) and own.instructions:
        shares = {
            "vector": 2 * own.vector,
            "stack": 6 * own.stack_traffic,
            "branches": 6 * own.branches,
        }
        facts |= {name: min(1.5, count / own.instructions) - 0.5 for name, count in shares.items()}
    return found | facts | {f"{family}: {name}": value for name, value in facts.items()}


class Odds(NamedTuple):
    chances: Sequence[float]  # of each of EFFECTS

    @property
    def mean(self) -> float:
        return sum(chance * effect for chance, effect in zip(self.chances, EFFECTS, strict=True))

    @property
    def upside(self) -> float:
        """The gain to expect when a loss can be thrown away."""
        return sum(c * max(0.0, effect) for c, effect in zip(self.chances, EFFECTS, strict=True))


class MoveModel(NamedTuple):
    weights: Mapping[str, Sequence[float]]  # for each feature, one for each effect
    whole_files: Mapping[str, Any]  # by core, what one compile adds to its request

    def odds(self, change: Change, core: Properties) -> Odds:
        known = (item for item in features_of(change, core).items() if item[0] in self.weights)
        rows = [[value * weight for weight in self.weights[name]] for name, value in known]
        raw = [math.exp(sum(column)) for column in zip([0.0] * len(EFFECTS), *rows, strict=True)]
        return Odds([each / sum(raw) for each in raw])
