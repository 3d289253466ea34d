"""The pressure model for CPUs: what LLVM will make of a schedule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from rlens_tvm.backends.cpu.templates import FAMILIES
from rlens_tvm.backends.pressure import (
    SHIPPED,
    Prediction,
    RegisterModel,
    Templates,
    apply,
    boost,
    load_trees,
    save_trees,
)
from rlens_tvm.ir.dtypes import Array

if TYPE_CHECKING:
    import xgboost

# The first is the register-counting formula. None names a family, so they carry over to new ones.
LOOP_FEATURES = (
    *("excess", "chain", "accumulators", "held", "streamed", "reuse"),
    *("registers", "lanes", "arm", "zen"),
)
_KNOBS = ("unroll", "prefetch", "copy_a", "pack_b", "stage", "m", "kc", "mc", "band")
_SPEED_FEATURES = (
    *("modelled", "predicted_excess", "predicted_spilling", "family", "flops", "reduction"),
    *("weights_in_l2", "data_in_l2", "fixed", "half", *_KNOBS, *LOOP_FEATURES),
)


def loop_features(templates: Templates) -> Array:
    rows = []
    for template in templates:
        loop, target = template.hot_loop, template.target
        counts = loop.chain, loop.accumulators, loop.held, loop.streamed
        reuse = loop.accumulators / max(1, loop.streamed)
        # Each CPU's scheduling model moves loads differently.
        machine = target.lanes, target.arch == "aarch64", target.mcpu.startswith("znver")
        rows.append([loop.registers - target.registers, *counts, reuse, target.registers, *machine])
    return np.array(rows, np.float32)


class Measured(NamedTuple):
    """Schedules of one workload, with their modelled and their measured log speed."""

    templates: Templates
    modelled: Array
    speed: Array


@dataclass(frozen=True)
class PressureModel:
    registers: RegisterModel
    speed: "xgboost.Booster"

    @classmethod
    def fit(cls, registers: RegisterModel, workloads: Sequence[Measured]) -> Self:
        features = np.concatenate(
            [_describe(registers, w.templates, w.modelled) for w in workloads]
        )
        # Each workload has a baseline of its own, and how bad the bad schedules are is of no use.
        speeds = [np.maximum(w.speed - w.speed.max(), -0.5) for w in workloads]
        label = [s - np.median(s - w.modelled) for s, w in zip(speeds, workloads, strict=True)]
        return cls(registers, boost(features, np.concatenate(label), features[:, 0], 120))

    def predict(self, templates: Templates, modelled: Array) -> Prediction:
        features = _describe(self.registers, templates, modelled)
        speed = apply(self.speed, features, features[:, 0])
        return Prediction(features[:, 1], features[:, 2], speed, features)

    def save(self, folder: Path) -> None:
        save_trees((self.registers.excess, self.registers.spilling, self.speed), _FILES, folder)


_FILES = {
    "excess.json": LOOP_FEATURES,
    "spilling.json": LOOP_FEATURES,
    "speed.json": _SPEED_FEATURES,
}


@cache
def shipped_model() -> PressureModel:
    excess, spilling, speed = load_trees(_FILES, SHIPPED)
    return PressureModel(RegisterModel(excess, spilling), speed)


def _describe(registers: RegisterModel, templates: Templates, modelled: Array) -> Array:
    w, l2 = templates[0].workload, templates[0].target.l2_bytes
    sizes = w.flops, w.reduction, w.tensors[1].nbytes / l2, w.tensors[0].nbytes / l2
    shared = [*(math.log2(size or 1) for size in sizes), w.const, w.tensors[0].dtype.is_narrow]
    families = [family.family for family in FAMILIES]
    rows = [
        [families.index(t.family), *shared, *(getattr(t, knob, np.nan) for knob in _KNOBS)]
        for t in templates
    ]
    loops = loop_features(templates)
    return np.column_stack([modelled, *registers.predict(loops), rows, loops]).astype(np.float32)
