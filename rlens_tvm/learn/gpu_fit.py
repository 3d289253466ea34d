"""The run behind `fit --target cuda`. It needs no GPU: ptxas is the judge of registers."""

import itertools
import platform
import random
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlens_tvm.backends import catalog
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cuda import pressure
from rlens_tvm.backends.pressure import RegisterModel, replace_trees, require_room
from rlens_tvm.ir.gpu import JETSONS, typical_gpu
from rlens_tvm.ir.target import Target
from rlens_tvm.learn.corpus import draw_gpu_workload
from rlens_tvm.views.progress import counted

ARCHITECTURES = (*JETSONS, "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
EACH = 4  # schedules of one workload
FOLDS = 5


def fit_for_gpus(out: Path, compiles: int, workloads: int, seed: int) -> dict[str, Any]:
    """Writes the model to `out`, and returns its scores on workloads that it was not fitted to.

    Nothing is timed, so `workloads` plays no part.
    """
    require_room(out, ("cuda-excess.json", "cuda-spilling.json"))
    draw, templates = random.Random(seed), list[Any]()
    for arch in itertools.islice(itertools.cycle(ARCHITECTURES), compiles // EACH):
        target = Target(platform.machine(), arch, gpu=typical_gpu(arch))
        space = catalog.templates(draw_gpu_workload(draw), target, 1)
        counts = Counter(map(type, space))  # a small family gets as many as a large one
        templates += draw.choices(space, [1 / counts[type(t)] for t in space], k=EACH)
    with closing(Builder()) as builder:
        reports = [
            builder.emit(builder.lower(t.workload, t.target, t.schedule)).registers
            for t in counted(templates, "compiling")
        ]
    loops, limits = pressure.loop_features(templates), [t.register_limit for t in templates]
    excess = np.array([report.hot_pressure for report in reports]) - limits
    spills = np.array([report.hot_spills > 0 for report in reports])
    replace_trees(out, partial(pressure.save, RegisterModel.fit(loops, excess, spills)))

    predicted, folds = np.zeros(len(excess)), np.arange(len(excess)) // EACH % FOLDS
    for held in (folds == fold for fold in range(FOLDS)):
        model = RegisterModel.fit(loops[~held], excess[~held], spills[~held])
        predicted[held] = model.predict(loops[held])[0]
    errors = {"model": predicted - excess, "formula": loops[:, 0] - excess}
    scores = {f"{name} pressure error": float(np.abs(e).mean()) for name, e in errors.items()}
    return {"schedules": len(excess), "spilling": int(spills.sum()), **scores}
