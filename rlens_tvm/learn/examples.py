"""The best steps that training has met on each kernel, for the policy to imitate.

The largest gains need several choices to be right at once. Policy gradient meets such a step too
seldom to learn from it before it is forgotten.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.policy.choices import Step

KEPT = 3  # for each turn on each kernel
CLUTTER = 0.01  # the worth that each departure from LLVM's own choice has to earn
SMALL_GAIN, LOSS_SHARE = 0.1, 0.1


def worth_of(scores: Array) -> Array:
    """What a score is worth to a policy whose proposals are judged or timed before one is kept.

    A loss is thrown away, so it counts for little, and bold choices pay. Large gains are damped, or
    they would drown all that can be learned from kernels with a few percent to give.
    """
    return np.asarray(np.arcsinh(scores / SMALL_GAIN) * np.where(scores < 0, LOSS_SHARE, 1))


class _Example(NamedTuple):
    worth: float
    step: Step


class Examples:
    def __init__(self, state: Mapping[str, Array]) -> None:
        self._best: dict[tuple[int, int], list[_Example]] = defaultdict(list)
        columns = (state.get(f"examples.{name}", ()) for name in ("place", "worth", *Step._fields))
        for place, worth, *fields in zip(*columns, strict=True):
            self._best[tuple(place.tolist())].append(_Example(float(worth), Step(*fields)))

    def offer(self, kernel: int, turn: int, step: Step, worth: float) -> None:
        worth -= CLUTTER * np.count_nonzero(step.choices)
        kept = self._best[kernel, turn]
        if worth > 0 and not any(np.array_equal(step.choices, e.step.choices) for e in kept):
            kept[:] = sorted([*kept, _Example(float(worth), step)], key=lambda e: -e.worth)[:KEPT]

    def draw(self, count: int, random: np.random.Generator) -> list[Step]:
        """Each in proportion to its worth."""
        if not (found := [e for _, kept in sorted(self._best.items()) for e in kept]):
            return []
        worths = np.array([example.worth for example in found])
        return [found[n].step for n in random.choice(len(found), count, p=worths / worths.sum())]

    @property
    def state(self) -> dict[str, Array]:
        rows = [(place, e.worth, *e.step) for place, kept in self._best.items() for e in kept]
        columns = zip(("place", "worth", *Step._fields), zip(*rows, strict=True), strict=False)
        return {f"examples.{name}": np.array(column) for name, column in columns}
