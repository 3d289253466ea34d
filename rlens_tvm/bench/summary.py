"""The groups of benchmark rows that are summed up apart."""

import statistics
from collections.abc import Sequence
from typing import Any

from rlens_tvm.backends.cpu.templates.winograd import Winograd
from rlens_tvm.ops.workload import Conv2d, Softmax, Workload


def group_of(workload: Workload, on_gpu: bool) -> str:
    """Winograd does fewer multiplications, so its rows would lift any mean that they joined."""
    large = isinstance(workload, Conv2d) and min(workload.OH, workload.OW) >= 14
    if large and not on_gpu and Winograd.applies(workload):
        return "dense 3x3 convolution, 14x14 and up"
    if isinstance(workload, Softmax):
        return "softmax"
    return "float32" if workload.dtype == "float32" else f"float16 {workload.kind}"


def summarise(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each group and for all rows, the geometric mean and the worst ratio to the best peer."""
    groups: dict[str, list[float]] = {}
    for row in rows:
        groups.setdefault(row["group"], []).append(row["peers"][0]["ratio"])
    groups["all"] = [row["peers"][0]["ratio"] for row in rows]
    return [
        {"group": name, "rows": len(r), "mean": statistics.geometric_mean(r), "worst": min(r)}
        for name, r in groups.items()
    ]
