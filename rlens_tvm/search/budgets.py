"""Shares one budget among a model's layers, or a suite's rows."""

import statistics
import time
from collections.abc import Sequence

from rlens_tvm.backends import catalog
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.workload import Workload

FEWEST_SECONDS = 4.0  # for a layer
_FEWEST_FOR_A_ROW = 2.0  # with less, the finals would take it all
_USUAL_OVERRUN = 0.7  # seconds for a row beside its search: the last checks, and the artifact
_MOST_EARLY = 1.0  # a row that ends sooner has run out of schedules, which says nothing of others


def share(
    seconds: float, layers: Sequence[tuple[Workload, int]], target: Target, threads: int
) -> list[float]:
    """By the modelled time of each layer with its repeats. The lightest may get nothing."""
    return _divide(seconds, _costs(layers, target, threads), FEWEST_SECONDS)


class Total:
    """Each row gets its share of what is left, so that the last ends on time."""

    def __init__(
        self, until: float, rows: Sequence[tuple[Workload, int]], target: Target, threads: int
    ) -> None:
        self._until, self._left = until, _costs(rows, target, threads)
        self._due: float | None = None
        self._overruns = [_USUAL_OVERRUN]

    def next_share(self) -> float:
        now = time.monotonic()
        self._overruns += [] if self._due is None else [max(-_MOST_EARLY, now - self._due)]
        seconds = self._until - now - len(self._left) * statistics.mean(self._overruns)
        own = _divide(seconds, self._left, _FEWEST_FOR_A_ROW)[0] if seconds > 0 else 0.0
        self._left, self._due = self._left[1:], now + own
        return own


def _costs(layers: Sequence[tuple[Workload, int]], target: Target, threads: int) -> list[float]:
    return [
        repeats * min(t.estimate(threads) for t in catalog.templates(workload, target, threads))
        for workload, repeats in layers
    ]


def _divide(seconds: float, costs: Sequence[float], fewest: float) -> list[float]:
    served = sorted(range(len(costs)), key=lambda n: -costs[n])[: max(1, int(seconds / fewest))]
    floor = min(seconds, fewest)
    rate = (seconds - floor * len(served)) / sum(costs[n] for n in served)
    return [floor + rate * cost if n in served else 0.0 for n, cost in enumerate(costs)]
