"""The learned policy inside one compile, with no device and no timing.

It proposes advice, has LLVM allocate the function under it, and keeps the result only if the
reward model is sure of a gain.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from rlens_tvm.backends.llc import Look
from rlens_tvm.ir.decisions import Advice
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.report import Report
from rlens_tvm.policy import actions
from rlens_tvm.policy.base import View
from rlens_tvm.policy.checkpoint import Checkpoint
from rlens_tvm.policy.choices import EVERYTHING, Step, choose, offered
from rlens_tvm.policy.network import Weights
from rlens_tvm.policy.reward_model import RewardModel

# A small function may cost this many instructions' worth of looks, and a look costs its size and a
# bit. The limit is not in seconds, so that the same input always gives the same bytes.
ALLOWANCE, LOOK_OVERHEAD = 4000, 200
FEWEST_LOOKS = 5  # however long the function, so the cost of advice is in proportion to it
TOO_SMALL = 16  # IR instructions
MAX_DRAWS, TEMPERATURE = 16, 1.0


class Proposal(NamedTuple):
    advice: Advice
    report: Report
    steps: tuple[Step, ...]


class Proposer:
    """Draws advice for one function, and never looks twice at the same."""

    def __init__(
        self, weights: Weights, function: str, stock: Report, look: Look, among: Array = EVERYTHING
    ) -> None:
        self.stock, self._look = stock, look
        self._choose = partial(choose, weights, among=among)
        self._plain = View(stock, Advice(function), stock)
        self._views: dict[Advice, View | None] = {self._plain.advice: self._plain}
        self._hinted: set[Advice] = set()

    def draw(
        self, random: np.random.Generator | None, temperature: float = 1.0, *, switches: bool = True
    ) -> Iterator[Proposal | None]:
        """One item for each look that it takes: the switches alone, and then with range hints."""
        view: View | None = self._plain
        steps: tuple[Step, ...] = ()
        if switches:
            legal = actions.legal_for_switches(self.stock)
            steps = (self._choose(self._plain.seen, legal, random, temperature),)
            advice = Advice(self._plain.advice.function, actions.to_switches(steps[0].switches))
            if advice not in self._views:
                report = self._look(advice)
                self._views[advice] = View(self.stock, advice, report) if report else None
                yield Proposal(advice, report, steps) if report else None
            view = self._views[advice]
        if view is None:
            return
        steps += (self._choose(view.seen, view.legal, random, temperature),)
        if (advice := view.hinted(steps[-1].hints)).regalloc and advice not in self._hinted:
            self._hinted.add(advice)
            report = self._look(advice)
            yield Proposal(advice, report, steps) if report else None


def advise(policy: Checkpoint, function: str, size: int, look: Look) -> Advice:
    best, best_gain = Advice(function), 0.0
    if size < TOO_SMALL or (stock := look(best)) is None or not stock.is_spilling:
        return best
    # Nothing will time it, so an action that the policy was not trained with is left to LLVM.
    proposer = Proposer(policy.weights, function, stock, look, offered(policy.names))
    random = np.random.default_rng(0)

    def proposals() -> Iterator[Proposal | None]:
        yield from proposer.draw(None)
        yield from proposer.draw(None, switches=False)
        for _ in range(MAX_DRAWS):
            yield from proposer.draw(random, TEMPERATURE)

    reward_model = RewardModel(policy)
    looks = ALLOWANCE // (max(size, int(stock.code.instructions)) + LOOK_OVERHEAD) - 1
    for _, proposal in zip(range(max(looks, FEWEST_LOOKS)), proposals(), strict=False):
        if proposal and (gain := reward_model.predict(stock, proposal.report).assured) > best_gain:
            best, best_gain = proposal.advice, gain
    return best
