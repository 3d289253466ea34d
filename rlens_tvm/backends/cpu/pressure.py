"""The pressure model for CPUs: what LLVM will make of a schedule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from rlens_tvm.backends.base import Prediction
from rlens_tvm.backends.pressure import SHIPPED, RegisterModel, Templates, apply, boost, read_trees
from rlens_tvm.ir.dtypes import Array

if TYPE_CHECKING:
    import xgboost

# The first is the register-counting formula. None names a family, so they carry over to new ones.
LOOP_FEATURES = (
    *("excess", "chain", "accumulators", "held", "streamed", "reuse"),
    *("registers", "lanes", "arm", "zen"),
    *("steps", "spare", "in_order", "converts", "operations", "loads", "free", "prefetches"),
    *("excess_if_all_held", "excess_if_all_streamed", "excess_if_all_loaded"),
)
_KNOBS = ("unroll", "prefetch", "copy_a", "pack_b", "stage", "m", "kc", "mc", "band", "skip")
_SPEED_FEATURES = (
    *("modelled", "predicted_excess", "predicted_spilling", "family", "flops", "reduction"),
    *("weights_in_l2", "data_in_l2", "fixed", "half", "quantized", *_KNOBS, *LOOP_FEATURES),
)
_FAMILY = _SPEED_FEATURES.index("family")
_SAME_VECTORS = 3  # how much more the measurements of a CPU with the target's vectors count


def loop_features(templates: Templates) -> Array:
    rows = []
    for template in templates:
        loop, target = template.hot_loop, template.target
        counts = loop.chain, loop.accumulators, loop.held, loop.streamed
        reuse = loop.accumulators / max(1, loop.streamed)
        # Each CPU's scheduling model moves loads differently.
        machine = target.lanes, target.arch == "aarch64", target.mcpu.startswith("znver")
        free, loads = target.registers - loop.accumulators, loop.held + loop.streamed
        rows.append(
            [
                *(loop.registers - target.registers, *counts, reuse, target.registers, *machine),
                *(loop.unroll, loop.spare, target.mcpu == "generic"),
                *(template.workload.tensors[0].dtype.nbytes < 4, loop.accumulators * loop.chain),
                *(loads * loop.unroll, free, getattr(template, "prefetch", 0) > 0),
                # LLVM's scheduler may move a turn's loads to its start.
                *(loop.held * loop.unroll - free, loop.streamed + 1 - free),
                loads * loop.unroll - free,
            ]
        )
    return np.array(rows, np.float32)


def predict_registers(model: RegisterModel, templates: Templates, loops: Array) -> Array:
    """The excess and the log-odds of spilling. The trees know only reordered loops."""
    counted = [template.hot_loop.in_order for template in templates]
    return np.where(counted, [loops[:, 0], 4 * loops[:, 0] - 2], model.predict(loops))


class Measured(NamedTuple):
    """Schedules of one workload, with their modelled and their measured log speed."""

    templates: Templates
    modelled: Array
    speed: Array


@dataclass(frozen=True)
class PressureModel:
    """`speeds` has trees for each CPU that was timed, by LLVM's name for it."""

    registers: RegisterModel
    speeds: Mapping[str, "xgboost.Booster"]

    @classmethod
    def fit(cls, registers: RegisterModel, workloads: Sequence[Measured]) -> Self:
        """The workloads were all timed on one CPU."""
        features = np.concatenate(
            [_describe(registers, w.templates, w.modelled) for w in workloads]
        )
        templates = [template for w in workloads for template in w.templates]
        families = " ".join(dict.fromkeys(template.family for template in templates))
        features[:, _FAMILY] = _numbers(templates, families)
        # Each workload has a baseline of its own, and how bad the bad schedules are is of no use.
        speeds = [np.maximum(w.speed - w.speed.max(), -0.5) for w in workloads]
        label = [s - np.median(s - w.modelled) for s, w in zip(speeds, workloads, strict=True)]
        trees = boost(features, np.concatenate(label), features[:, 0], 120)
        target = templates[0].target
        trees.set_attr(features=" ".join(_SPEED_FEATURES), families=families, isa=target.isa)
        return cls(registers, {target.mcpu: trees})

    def predict(self, templates: Templates, modelled: Array) -> Prediction:
        features, isa = _describe(self.registers, templates, modelled), templates[0].target.isa
        guesses, weights = [], []
        for trees in self.speeds.values():
            # A CPU's trees outlive new features, since they can only be refitted on that CPU.
            columns = [_SPEED_FEATURES.index(name) for name in str(trees.attr("features")).split()]
            features[:, _FAMILY] = _numbers(templates, str(trees.attr("families")))
            guesses.append(apply(trees, features[:, columns], features[:, 0]))
            weights.append(_SAME_VECTORS if trees.attr("isa") == isa else 1)
        speed = np.average(guesses, 0, weights)
        return Prediction(features[:, 1], features[:, 2], speed, features)

    def save(self, folder: Path) -> None:
        """Other CPUs' trees in the folder stay."""
        self.registers.save(folder, LOOP_FEATURES)
        for cpu, trees in self.speeds.items():
            trees.save_model(folder / f"speed-{cpu}.json")


@cache
def shipped_model() -> PressureModel:
    paths = sorted(SHIPPED.glob("speed-*.json"))
    speeds = {path.stem.removeprefix("speed-"): read_trees(path) for path in paths}
    return PressureModel(RegisterModel.shipped(LOOP_FEATURES), speeds)


def _numbers(templates: Templates, families: str) -> list[float]:
    """Trees know the families that they were fitted to, by name. To them any other is missing."""
    numbers = {name: number for number, name in enumerate(families.split())}
    return [numbers.get(template.family, np.nan) for template in templates]


def _describe(registers: RegisterModel, templates: Templates, modelled: Array) -> Array:
    w, l2 = templates[0].workload, templates[0].target.l2_bytes
    sizes = w.flops, w.reduction, w.tensors[:2][-1].nbytes / l2, w.tensors[0].nbytes / l2
    kind = w.const, w.tensors[0].dtype.is_narrow, w.is_quantized
    shared = [*(math.log2(size or 1) for size in sizes), *kind]
    rows = [[np.nan, *shared, *(getattr(t, knob, np.nan) for knob in _KNOBS)] for t in templates]
    loops = loop_features(templates)
    predicted = predict_registers(registers, templates, loops)
    return np.column_stack([modelled, *predicted, rows, loops]).astype(np.float32)
