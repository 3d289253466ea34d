"""Shares a model's budget among its layers."""

from collections.abc import Sequence

from rlens_tvm.backends import catalog
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.workload import Workload

FEWEST_SECONDS = 4.0  # with less, the finals would take it all


def share(
    seconds: float, layers: Sequence[tuple[Workload, int]], target: Target, threads: int
) -> list[float]:
    """By the modelled time of each layer with its repeats. The lightest may get nothing."""
    costs = [
        repeats * min(t.estimate(threads) for t in catalog.templates(workload, target, threads))
        for workload, repeats in layers
    ]
    served = sorted(range(len(costs)), key=lambda n: -costs[n])[
        : max(1, int(seconds / FEWEST_SECONDS))
    ]
    floor = min(seconds, FEWEST_SECONDS)
    rate = (seconds - floor * len(served)) / sum(costs[n] for n in served)
    return [floor + rate * cost if n in served else 0.0 for n, cost in enumerate(costs)]
