"""The groups of benchmark rows that are summed up apart."""

import statistics
from collections.abc import Sequence
from typing import Any

from rlens_tvm.ir.dtypes import BFLOAT16, INT8
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.ops.workload import Operator


def group_of(w: Operator) -> str:
    if not isinstance(w, WeightedSum):
        return w.kind
    if w.dtype in (INT8, BFLOAT16):
        return str(w.dtype)
    if not isinstance(w, Conv2d):
        return f"{w.dtype} {w.kind}"
    # Winograd does fewer multiplications for these, so they would lift any mean that they joined.
    if (w.R, w.S, w.groups, w.stride, w.dilation) == (3, 3, 1, (1, 1), (1, 1)):
        return "dense 3x3 convolution"
    return "depthwise convolution" if w.groups == w.C > 1 else "other convolutions"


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
