"""The learned policy inside one compile, with no device and no timing.

It proposes advice, has LLVM allocate the function under it, and keeps the result only if the
reward model is sure of a gain.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlens_tvm.backends.llc import Look
from rlens_tvm.ir.decisions import Advice
from rlens_tvm.ir.report import Report
from rlens_tvm.policy import actions, network
from rlens_tvm.policy.base import View
from rlens_tvm.policy.choosing import Step, choose
from rlens_tvm.policy.observation import code_features

# A function may cost this many instructions' worth of looks, and a look costs its size and a bit.
# The limit is not in seconds, so that the same input always gives the same bytes.
ALLOWANCE, LOOK_OVERHEAD = 3000, 200
TOO_SMALL = 16  # IR instructions
MAX_DRAWS = 8
CAUTION = 1.5  # the expected gain must exceed this many times the reward model's own expected error


class Proposal(NamedTuple):
    advice: Advice
    report: Report
    steps: tuple[Step, ...]


class Proposer:
    """Draws advice for one function, and never looks twice at the same."""

    def __init__(self, weights: network.Weights, function: str, stock: Report, look: Look) -> None:
        self.weights, self.stock, self._look = weights, stock, look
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
            steps = (choose(self.weights, self._plain.seen, legal, random, temperature),)
            advice = Advice(self._plain.advice.function, actions.to_switches(steps[0].switches))
            if advice not in self._views:
                report = self._look(advice)
                self._views[advice] = View(self.stock, advice, report) if report else None
                yield Proposal(advice, report, steps) if report else None
            view = self._views[advice]
        if view is None:
            return
        steps += (choose(self.weights, view.seen, view.legal, random, temperature),)
        if (advice := view.hinted(steps[-1].hints)).regalloc and advice not in self._hinted:
            self._hinted.add(advice)
            report = self._look(advice)
            yield Proposal(advice, report, steps) if report else None

    def predict_reward(self, report: Report) -> tuple[float, float]:
        """The reward to expect, and the error to expect of that."""
        gain, doubt = network.predict_reward(self.weights, code_features(self.stock, report))
        return float(gain), float(doubt)


def advise(weights: network.Weights, function: str, size: int, look: Look) -> Advice:
    best, best_gain = Advice(function), 0.0
    if size < TOO_SMALL or 2 * (size + LOOK_OVERHEAD) > ALLOWANCE:
        return best
    stock = look(best)
    if stock is None or not stock.hot_spills:
        return best
    proposer, random = Proposer(weights, function, stock, look), np.random.default_rng(0)

    def proposals() -> Iterator[Proposal | None]:
        yield from proposer.draw(None)
        yield from proposer.draw(None, switches=False)
        for _ in range(MAX_DRAWS):
            yield from proposer.draw(random)

    looks = ALLOWANCE // (max(size, int(stock.code.instructions)) + LOOK_OVERHEAD) - 1
    for _, proposal in zip(range(looks), proposals(), strict=False):
        if proposal is None:
            continue
        gain, error = proposer.predict_reward(proposal.report)
        if gain - CAUTION * error > best_gain:
            best, best_gain = proposal.advice, gain - CAUTION * error
    return best
