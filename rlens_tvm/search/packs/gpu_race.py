"""What bench/cuda.py is told of a workload, and what its samples come to."""

import statistics
from collections.abc import Mapping
from dataclasses import asdict

from rlens_tvm.farm.statistics import sign_interval
from rlens_tvm.ir.binary import WITH_SCRATCH, Layout
from rlens_tvm.ir.timing import median_ratio
from rlens_tvm.ops.reference import expect
from rlens_tvm.ops.workload import Operator
from rlens_tvm.support.process import Message

# Libraries sum in other orders, and their paths for narrow types round on the way.
SLACK, NARROW_SLACK = 8.0, 2000.0
_LIBRARIES = {"matmul": "cuBLAS", "conv2d": "cuDNN"}


def race_task(w: Operator, kernels: Mapping[str, tuple[str, Layout]]) -> Message:
    """`kernels` has the path of each one's shared library."""
    tolerance = float(expect(w, seed=1).tolerance.max())
    return {
        "workload": {"kind": w.kind, **asdict(w)},
        "tensors": [(tensor.shape, tensor.dtype) for tensor in w.tensors],
        "library": _LIBRARIES.get(w.kind, "torch"),
        "tolerance": SLACK * tolerance,
        "library_tolerance": (NARROW_SLACK if w.is_narrow else SLACK) * tolerance,
        "kernels": {
            name: {"library": path, "layout": asdict(layout), "run": layout.run + WITH_SCRATCH}
            for name, (path, layout) in kernels.items()
        },
    }


def standing(name: str, form: str, theirs: list[float], ours: list[float]) -> Message:
    """Of a library, from the seconds that it and we took in each round."""
    ratios = [t / own for t, own in zip(theirs, ours, strict=True)]
    row = {"name": name, "form": form, "seconds": statistics.median(theirs)}
    return row | {"ratio": median_ratio(ratios), "interval": sign_interval(ratios)}
