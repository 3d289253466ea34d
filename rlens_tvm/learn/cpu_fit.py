"""The run behind the `fit` command: gathers data for the pressure model, fits it and scores it."""

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlens_tvm.backends import catalog
from rlens_tvm.backends.base import TargetRequest
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu import pressure
from rlens_tvm.backends.cpu.pressure import Measured, PressureModel
from rlens_tvm.backends.cpu.targets import describe
from rlens_tvm.backends.defaults import default_schedule, modelled_speed
from rlens_tvm.backends.pressure import RegisterModel, replace_trees, require_room
from rlens_tvm.backends.targets import choose_target
from rlens_tvm.farm import loopback
from rlens_tvm.farm.harness import Harness
from rlens_tvm.farm.pool import Pool
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.timing import Timing
from rlens_tvm.learn.corpus import TRAINED_FAMILIES, draw_layer, draw_workload
from rlens_tvm.search.loop import SEARCH
from rlens_tvm.search.runner import Candidate, Runner
from rlens_tvm.views.progress import counted

CPUS = (
    *(("x86_64", name) for name in ("znver5", "znver3", "skylake-avx512", "skylake", "x86-64")),
    *(("aarch64", name) for name in ("generic", "neoverse-n2")),
)
NEAR = 4  # registers either side of the limit
POOL = 30  # schedules timed for each workload
GOOD_ENOUGH = 0.03
FOLDS = 6
# They share their inner loop, though the narrow ones have other instructions in it.
_ONE_TILE = "gemm", "direct", "winograd", "flash", "decode", "narrow_gemm", "narrow_direct"


class CompiledSchedules(NamedTuple):
    families: Array
    loops: Array
    excess: Array
    spills: Array


def fit_for_cpus(out: Path, compiles: int, workloads: int, seed: int) -> dict[str, Any]:
    """Writes the model to `out`, and returns its scores on data that it was not fitted to."""
    draw = random.Random(seed)
    with (
        closing(Builder()) as builder,
        loopback.local_farm() as tracker,
        closing(Pool(tracker, loopback.KEY, longest=61, wait=60)) as pool,
    ):
        target = choose_target(TargetRequest(), pool.device, builder)
        require_room(out, ("excess.json", "spilling.json", f"speed-{target.mcpu}.json"))
        compiled = _compile(builder, compiles, draw)
        measured = list(_measure(builder, pool, target, workloads, draw))
    registers = RegisterModel.fit(*compiled[1:])
    replace_trees(out, PressureModel.fit(registers, measured).save)
    apart = [(family,) for family in TRAINED_FAMILIES]
    together = [_ONE_TILE, *(group for group in apart if group[0] not in _ONE_TILE)]
    return {
        "one family left out": _score_registers(compiled, apart),
        "families with one inner loop left out together": _score_registers(compiled, together),
        "trials to reach a pool's best": _score_ranks(registers, measured),
    }


def _compile(builder: Builder, count: int, draw: random.Random) -> CompiledSchedules:
    targets = [describe(Target(*cpu), builder.llc) for cpu in CPUS]

    def near_the_limit() -> Iterator[Any]:
        for family in itertools.cycle(TRAINED_FAMILIES):
            target, workload = draw.choice(targets), draw_workload(family, draw)
            space = [t for t in catalog.templates(workload, target, 1) if t.name == family]
            near = [t for t in space if abs(t.hot_loop.registers - target.registers) <= NEAR]
            yield from draw.sample(near, min(len(near), 3))

    templates = list(itertools.islice(near_the_limit(), count))
    reports = [
        builder.emit(builder.lower(t.workload, t.target, t.schedule)).registers
        for t in counted(templates, "compiling")
    ]
    return CompiledSchedules(
        np.array([template.name for template in templates]),
        pressure.loop_features(templates),
        np.array(
            [r.hot_pressure - t.target.registers for r, t in zip(reports, templates, strict=True)]
        ),
        np.array([report.hot_spills > 0 for report in reports]),
    )


def _measure(
    builder: Builder, pool: Pool, target: Target, count: int, draw: random.Random
) -> Iterator[Measured]:
    # The widest spaces get the most data.
    families = "gemm", "direct", "gemm", "winograd", *TRAINED_FAMILIES
    makers = itertools.cycle(
        own for f in families for own in (partial(draw_workload, f), draw_layer)
    )
    for make in counted(list(itertools.islice(makers, count)), "timing"):
        workload = make(draw)
        space = catalog.templates(workload, target, 1)
        modelled = modelled_speed(space, 1)
        default = Candidate(space[default_schedule(space, modelled)].schedule)
        runner = Runner(builder, Harness(pool, workload, 1, 60), workload, target, 0)
        speeds = {}
        # A blurred ranking: plausible schedules, in an order that owes nothing to an older model.
        for number in np.argsort([draw.gauss(-speed, 0.08) for speed in modelled])[:POOL]:
            timing = runner.time(Candidate(space[number].schedule), default, SEARCH)
            if isinstance(timing, Timing):
                speeds[number] = np.log(timing.speedup)
        yield Measured(
            [space[n] for n in speeds], modelled[list(speeds)], np.array([*speeds.values()])
        )


def _score_registers(data: CompiledSchedules, groups: Sequence[Sequence[str]]) -> dict[str, float]:
    """Predicts each group of families with a model fitted to the others."""
    excess, spilling = np.zeros((2, len(data.spills)))
    for group in groups:
        held = np.isin(data.families, group)
        model = RegisterModel.fit(*(column[~held] for column in data[1:]))
        excess[held], spilling[held] = model.predict(data.loops[held])
    truth, formula, hits = data.spills, data.loops[:, 0], (spilling > 0) == data.spills

    def balanced_accuracy(guess: Array) -> float:
        return float(guess[truth].mean() + (~guess[~truth]).mean()) / 2

    return {
        "schedules": len(truth),
        "spilling": int(truth.sum()),
        "model accuracy": balanced_accuracy(spilling > 0),
        "formula accuracy": balanced_accuracy(formula > 0),
        **{f"{name} right": float(hits[data.families == name].mean()) for name in TRAINED_FAMILIES},
        "model pressure error": float(np.abs(excess - data.excess).mean()),
        "formula pressure error": float(np.abs(formula - data.excess).mean()),
    }


def _score_ranks(registers: RegisterModel, measured: Sequence[Measured]) -> dict[str, float]:
    """Replays each workload's pool in ranked order, with a model that has not seen the workload."""
    trials = []
    for fold in range(min(FOLDS, len(measured))):
        model = PressureModel.fit(
            registers, [w for i, w in enumerate(measured) if i % FOLDS != fold]
        )
        for w in measured[fold::FOLDS]:
            good = w.speed >= w.speed.max() - GOOD_ENOUGH
            over = np.maximum(pressure.loop_features(w.templates)[:, 0], 0)
            orders = model.predict(w.templates, w.modelled).speed, w.modelled - over
            ranked = [1 + np.argmax(good[np.argsort(-order)]) for order in orders]
            trials.append([*ranked, (len(good) + 1) / (good.sum() + 1)])
    means = dict(
        zip(("model", "formula", "random order"), np.mean(trials, 0).tolist(), strict=True)
    )
    return {"workloads": len(trials), **means}
