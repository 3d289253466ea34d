"""The groups of benchmark rows that are summed up apart."""

import statistics
from collections.abc import Sequence
from typing import Any

from rlens_tvm.backends import catalog
from rlens_tvm.ir.dtypes import BFLOAT16, INT8
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.ops.workload import Operator


def group_of(w: Operator, kind: str) -> str:
    """Winograd does fewer multiplications, so its rows would lift any mean that they joined."""
    quicker = any(family.rounds_more for family in catalog.families(w, kind).values())
    if isinstance(w, WeightedSum) and w.dtype in (INT8, BFLOAT16):
        return str(w.dtype)
    if quicker and min(getattr(w, "OH", 0), getattr(w, "OW", 0)) >= 14:
        return "dense 3x3 convolution, 14x14 and up"
    if not isinstance(w, WeightedSum):
        return w.kind
    return f"{w.dtype} {w.kind}" if w.dtype.is_narrow else str(w.dtype)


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
