"""Climbs among the orders of a hot block. No count tells them apart, so only timing can."""

from dataclasses import replace

import numpy as np

from rlens_tvm.backends.llc import Look
from rlens_tvm.ir.decisions import Advice
from rlens_tvm.ir.report import Report
from rlens_tvm.policy.actions import FUNCTION_ACTIONS, ORDERS

BATCH = 4  # orders that are compiled, at most, for each that is timed
PARENTS = 3  # the fastest may only have been lucky
_MOVES = "order-moves"
_SCHEDULERS = {choice.partition("=")[0] for choice in FUNCTION_ACTIONS["machine scheduler"]}


def waste(report: Report) -> float:
    return report.hot_loop.stack_traffic + report.hot_loop.copies


class OrderSearch:
    def __init__(self, stock: Advice, look: Look, random: np.random.Generator) -> None:
        self._look, self._random, self._rewards = look, random, {stock: 0.0}

    @property
    def leaders(self) -> list[Advice]:
        return sorted(self._rewards, key=self._rewards.__getitem__, reverse=True)[:PARENTS]

    def reward(self, advice: Advice, log_speedup: float) -> None:
        self._rewards[advice] = log_speedup

    def draw(self) -> Advice:
        """A leader's advice in another order, which if possible wastes no more."""
        parent, batch = self.leaders[self._random.integers(len(self.leaders))], {}
        for _ in range(BATCH):
            child = self._reordered(parent)
            before, after = self._look(parent), self._look(child)
            batch[child] = waste(after) - waste(before) if before and after else np.inf
            if batch[child] <= 0:
                break
        return min(batch, key=batch.__getitem__)

    def _reordered(self, advice: Advice) -> Advice:
        switches = dict(advice.switches)
        if switches.get("misched") not in ORDERS:
            switches = {name: v for name, v in switches.items() if name not in _SCHEDULERS}
            switches["misched"] = str(self._random.choice(ORDERS))
        seeds = [*switches.get(_MOVES, "").split(","), str(self._random.integers(1, 10**6))]
        switches[_MOVES] = ",".join(filter(None, seeds[-100:]))
        return replace(advice, switches=tuple(sorted(switches.items())))
