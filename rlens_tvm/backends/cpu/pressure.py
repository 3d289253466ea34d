"""The pressure model: what LLVM will make of a schedule, predicted without compiling it.

Three xgboost models ship in backends/model/. `python -m rlens_tvm.fit` rebuilds them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from rlens_tvm.backends.catalog import FAMILIES
from rlens_tvm.backends.template import Template
from rlens_tvm.ops.reference import Array
from rlens_tvm.support.interrupts import uninterrupted

with uninterrupted():
    import xgboost

SHIPPED = Path(__file__).with_name("model")
Templates = Sequence[Template[Any]]
Files = Mapping[str, Sequence[str]]  # the features of the model in each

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
_TREES = {"max_depth": 4, "eta": 0.1, "min_child_weight": 3, "subsample": 0.9, "nthread": 1}
# More excess or a longer chain never helps. Few features at each split make the trees lean on no
# single one, which is what carries over to another family.
_LOOP_TREES = {"max_depth": 6, "colsample_bynode": 0.3, "min_child_weight": 0.3}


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


def modelled_speed(templates: Templates, threads: int) -> Array:
    """Log speed by the templates' own cycle counts, 0 for the fastest."""
    cost = np.log([template.estimate(threads) for template in templates])
    return np.asarray(cost.min() - cost)


class Prediction(NamedTuple):
    excess: Array  # peak live vectors in the hot loop, less the registers
    spilling: Array  # the log-odds that the hot loop spills
    speed: Array  # log speed; only differences within one workload mean anything
    features: Array


class Measured(NamedTuple):
    """Schedules of one workload, with their modelled and their measured log speed."""

    templates: Templates
    modelled: Array
    speed: Array


def boost(
    features: Array, label: Array, margin: Any, rounds: int, **options: Any
) -> xgboost.Booster:
    """Fits trees to what `margin` leaves unexplained. Pass the same margin when predicting."""
    start = np.broadcast_to(margin, len(label))
    data = xgboost.DMatrix(features, label, base_margin=start, nthread=1)
    return xgboost.train({**_TREES, **options}, data, rounds)


def apply(model: xgboost.Booster, features: Array, margin: Array) -> Array:
    return np.asarray(model.inplace_predict(features, base_margin=margin, predict_type="margin"))


@dataclass(frozen=True)
class RegisterModel:
    """Corrects the register-counting formula by what rlens-llc reported."""

    excess: xgboost.Booster
    spilling: xgboost.Booster

    @classmethod
    def fit(cls, loops: Array, excess: Array, spills: Array) -> Self:
        balance = (~spills).sum() / max(1, spills.sum())
        trees = {**_LOOP_TREES, "monotone_constraints": (1, 1) + (0,) * (loops.shape[1] - 2)}
        classify = {"objective": "binary:logistic", "scale_pos_weight": balance, **trees}
        regress = {**trees, "max_depth": 4, "objective": "reg:absoluteerror", "eta": 0.3}
        return cls(
            boost(loops, excess, loops[:, 0], 60, **regress),
            boost(loops, spills, loops[:, 0] - 0.5, 150, **classify),
        )

    def predict(self, loops: Array) -> tuple[Array, Array]:
        return apply(self.excess, loops, loops[:, 0]), apply(
            self.spilling, loops, loops[:, 0] - 0.5
        )


@dataclass(frozen=True)
class PressureModel:
    registers: RegisterModel
    speed: xgboost.Booster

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


def save_trees(models: Sequence[xgboost.Booster], files: Files, folder: Path) -> None:
    for (name, features), model in zip(files.items(), models, strict=True):
        model.set_attr(features=" ".join(features))
        model.save_model(folder / name)


def load_trees(files: Files, folder: Path) -> list[xgboost.Booster]:
    models = [xgboost.Booster({"nthread": 1}, model_file=folder / name) for name in files]
    for model, features in zip(models, files.values(), strict=True):
        if model.attr("features") != " ".join(features):
            raise RuntimeError("the pressure model has other features; run python -m rlens_tvm.fit")
    return models


@cache
def shipped_model() -> PressureModel:
    excess, spilling, speed = load_trees(_FILES, SHIPPED)
    return PressureModel(RegisterModel(excess, spilling), speed)


def _describe(registers: RegisterModel, templates: Templates, modelled: Array) -> Array:
    w, l2 = templates[0].workload, templates[0].target.l2_bytes
    sizes = w.flops, w.reduction, w.tensors[1].nbytes / l2, w.tensors[0].nbytes / l2
    shared = [*(math.log2(size or 1) for size in sizes), w.const, w.dtype == "float16"]
    families = list(FAMILIES)
    rows = [
        [families.index(t.family), *shared, *(getattr(t, knob, np.nan) for knob in _KNOBS)]
        for t in templates
    ]
    loops = loop_features(templates)
    return np.column_stack([modelled, *registers.predict(loops), rows, loops]).astype(np.float32)
