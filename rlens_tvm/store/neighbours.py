"""Finds the store's winners for workloads like a new one, so that its search can open with them."""

import json
import math
from collections.abc import Collection, Iterator
from dataclasses import fields

from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.records import RunKey
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.workload import Operator, Workload
from rlens_tvm.store.database import Store
from rlens_tvm.support.errors import InputError

FARTHEST = 4.0  # doublings or halvings, over all the sizes together
_OTHER_CPU = 2.0
_EPILOGUE = "bias", "residual", "act", "out", "zero_a", "zero_out", "cold"  # they change little


def nearby_winners(
    store: Store, key: RunKey, workload: Workload, running: Collection[str] = ()
) -> Iterator[Schedule]:
    """Those of other workloads or CPUs with the same vectors and threads, the nearest first.

    The other keys that are `running` are left out, as chance decides what they have finished.
    """
    if not isinstance(workload, Operator):
        return
    distances = {
        run: _distance(workload, other.workload)
        + _OTHER_CPU * ((other.target, other.cpu) != (key.target, key.cpu))
        for run, other in store.keys(None, key.threads).items()
        if _vectors(other) == _vectors(key)
        and (other.device_key == key.device_key or other.device_key not in running)
        and other.workload.startswith(f"{workload.kind}:")
        and not json.loads(other.options).get("schedule")
    }
    for run in sorted(distances, key=distances.__getitem__):
        result = store.last_result(run) if 0 < distances[run] <= FARTHEST else None
        if result and result.measured and result.schedule:
            yield Schedule.from_canonical(result.schedule)


def _vectors(key: RunKey) -> str:
    return Target.from_fields(json.loads(key.target)).isa


def _distance(workload: Operator, spec: str) -> float:
    try:
        other = parse_workload(spec)
    except InputError:  # of a later release
        return math.inf
    total = 0.0
    for name in (field.name for field in fields(workload)):
        own, theirs = getattr(workload, name), getattr(other, name)
        if type(own) is int:
            total += abs(math.log2(max(1, own) / max(1, theirs)))
        elif own != theirs:
            total += 0.1 if name in _EPILOGUE else math.inf if name == "dtype" else 1
    return total
