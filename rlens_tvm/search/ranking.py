"""Ranks a workload's schedules, and proposes the next one to try.

The shipped pressure model is the starting point. A few more trees, fitted to the run's own trials,
correct its spills and speeds for this workload and this device.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from rlens_tvm.backends import pressure
from rlens_tvm.backends.base import Prediction
from rlens_tvm.backends.catalog import backend_of
from rlens_tvm.backends.defaults import default_schedule, modelled_speed, most_like
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.timing import Trial

OPENING_TRIALS = 10  # spent on different register tiles, before there is anything to refit on
REFIT_EVERY = 3
BORROWED = FAVOURITES = 3
_REFIT = {"eta": 0.28, "lambda": 2.0, "min_child_weight": 0}


class Ranking:
    def __init__(self, templates: pressure.Templates, threads: int, seed: int) -> None:
        self.schedules = [template.schedule for template in templates]
        self._index = {schedule: number for number, schedule in enumerate(self.schedules)}
        self.reseed(seed)
        self._modelled = modelled_speed(templates, threads)
        self.default = self.schedules[default_schedule(templates, self._modelled)]
        self._templates, self._fitted_on = templates, 0

        families = sorted({schedule.family for schedule in self.schedules})
        names = sorted({name for template in templates for name in template.knob_ranges()})
        self._knobs = np.array(
            [[families.index(t.name), *(getattr(t, n, -1) for n in names)] for t in templates]
        )
        tiles = np.column_stack([self._knobs[:, 0], [t.hot_loop[:3] for t in templates]])
        self._tile = np.unique(tiles, axis=0, return_inverse=True)[1].ravel()

    def reseed(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def closest(self, others: Iterable[Schedule]) -> list[Schedule]:
        """For the first few of other workloads' schedules, the most like it among its own."""
        found = (most_like(other, self.schedules) for other in itertools.islice(others, BORROWED))
        return list(dict.fromkeys(filter(None, found)))

    # The model is consulted only once there is a choice to make.
    @cached_property
    def _prior(self) -> Prediction:
        return backend_of(self._templates[0].target).predict(self._templates, self._modelled)

    @cached_property
    def _speed(self) -> Array:
        return self._prior.speed

    @cached_property
    def _spilling(self) -> Array:
        return self._prior.spilling

    def propose(self, trials: Sequence[Trial], *, strained: bool = False) -> Schedule | None:
        """An untried schedule, given the schedule trials so far.

        A `strained` one is expected to spill a little, and to be fast if hints can mend that.
        """
        tried = {self._index[t.schedule]: t for t in trials if t.schedule in self._index}
        if len(tried) == len(self.schedules):
            return None
        speeds = {number: trial.speedup for number, trial in tried.items() if trial.speedup}
        if len(speeds) >= max(OPENING_TRIALS, self._fitted_on + REFIT_EVERY):
            self._refit({number: tried[number] for number in speeds})
        if strained:
            near = (self._spilling > 0) & (self._prior.excess < 4.5)
            scores = np.where(near, self._speed + self._modelled, -np.inf)
        elif len(speeds) < OPENING_TRIALS:
            done = list(tried)
            scores = self._speed + self._noise(0.004) - 0.1 * np.isin(self._tile, self._tile[done])
            # Estimates compare poorly across families, so each gets an early trial.
            scores -= 0.3 * np.isin(self._knobs[:, 0], self._knobs[done, 0])
        else:
            scores = self._explore(sorted(speeds, key=speeds.__getitem__)[-3:])
        scores[list(tried)] = -np.inf
        best = int(np.argmax(scores))
        return self.schedules[best] if scores[best] > -np.inf else None

    def favourites(self, timed: Sequence[Schedule]) -> list[Schedule]:
        """The fastest of each of the best few tiles, by the run's own trees if it has any."""
        rows = [self._index[own] for own in timed if own in self._index and self._fitted_on]
        best: dict[int, Schedule] = {}
        for row in sorted(rows, key=lambda row: -self._speed[row]):
            best.setdefault(self._tile[row], self.schedules[row])
        return list(best.values())[:FAVOURITES]

    def _refit(self, trials: dict[int, Trial]) -> None:
        rows, prior = list(trials), self._prior
        features = np.column_stack([prior.features, self._knobs])

        def correct(label: Array, margin: Array, rounds: int, **options: str) -> Array:
            model = pressure.boost(features[rows], label, margin[rows], rounds, **_REFIT, **options)
            return pressure.apply(model, features, margin)

        spilled = np.array([bool(t.registers and t.registers.hot_spills) for t in trials.values()])
        self._spilling = correct(spilled, prior.spilling, 5, objective="binary:logistic")
        features = np.column_stack([features, self._spilling])
        speed = np.log([trial.speedup or 1 for trial in trials.values()])
        # Telling good schedules apart matters more than knowing how bad the bad ones are.
        speed = np.maximum(speed, speed.max() - 0.5)
        self._speed = correct(speed, prior.speed + np.median(speed - prior.speed[rows]), 20)
        self._fitted_on = len(rows)

    def _explore(self, leaders: list[int]) -> Array:
        draw = self._random.random()
        if 0.4 < draw < 0.85:  # a neighbour of one of the leaders
            changed = (self._knobs != self._knobs[self._random.choice(leaders)]).sum(axis=1)
            # However badly the model thinks of a neighbour, it may be wrong about this workload.
            doubted = np.maximum(self._speed, self._speed.max() - 0.04)
            return np.asarray(doubted + self._noise(0.015) - 0.12 * changed)
        return np.asarray(self._speed + self._noise(0.003 if draw <= 0.4 else 0.03))

    def _noise(self, scale: float) -> Array:
        return self._random.gumbel(0, scale, len(self.schedules))
