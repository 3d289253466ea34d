"""The pressure model for CUDA: what ptxas will make of a schedule, and so its occupancy.

Its trees are fitted to ptxas's reports. Speed has no trees until a run has trials to fit them to.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from rlens_tvm.backends.base import Prediction
from rlens_tvm.backends.cuda.template import GpuTemplate
from rlens_tvm.backends.pressure import RegisterModel
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.gpu import generation

GpuTemplates = Sequence[GpuTemplate[Any]]
_FEATURES = (
    *("excess", "chain", "accumulators", "held", "streamed", "limit", "threads", "shared"),
    *("generation", "family", "conv", "half"),
)
# The shipped trees know a family by this number, and to them any other is missing.
_NUMBERS = {"tiled": 9, "tensor": 10, "lanes": 11, "skinny": 12, "strips": 13}


def loop_features(templates: GpuTemplates) -> Array:
    rows = []
    for t in templates:
        loop, limit, w = t.hot_loop, t.register_limit, t.workload
        counts = loop.chain, loop.accumulators, loop.held, loop.streamed, limit, *t.launch[1:]
        kind = _NUMBERS.get(t.family, np.nan), w.kind == "conv2d", w.tensors[0].dtype.nbytes < 4
        rows.append([loop.registers - limit, *counts, generation(t.target.mcpu), *kind])
    return np.array(rows, np.float32)


def predict(templates: GpuTemplates) -> Prediction:
    loops = loop_features(templates)
    excess, spilling = _shipped_model().predict(loops)
    pairs = zip(templates, excess, strict=True)
    speed = np.array([t.log_speed(t.register_limit + over) for t, over in pairs])
    speed -= speed.max()
    return Prediction(excess, spilling, speed, np.column_stack([speed, excess, spilling, loops]))


def save(model: RegisterModel, folder: Path) -> None:
    model.save(folder, _FEATURES, "cuda-")


@cache
def _shipped_model() -> RegisterModel:
    return RegisterModel.shipped(_FEATURES, "cuda-")
