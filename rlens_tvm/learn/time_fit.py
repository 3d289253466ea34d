"""Fits the time model to one core's measurements."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize

from rlens_tvm.ir.cores import properties_of
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.policy import time_model
from rlens_tvm.policy.measurements import KernelRecord
from rlens_tvm.policy.time_model import UNFITTED, Terms, TimeModel

MEMBERS, KNOWN = 5, 300
NOISE = 0.04  # a timing further off than this pulls the fit no harder
PULL = 0.3  # towards the unfitted model, which is all that a few trials leave
LEAST_ERROR, LEAST_REACH = 0.01, 0.1


def fit_time_model(records: Sequence[KernelRecord], seed: int) -> TimeModel:
    """Each member leaves some families out, and its errors on those are the ones to expect."""
    random, core = np.random.default_rng(seed), properties_of(records[0].core)
    rows = [(r.stock, trial.counts, trial.gain, r.family) for r in records for trial in r.trials]
    stock, now, measured, families = map(np.array, zip(*rows, strict=True))
    before, after = (time_model.terms_of(each, stock, core) for each in (stock, now))
    names, family = np.unique(families, return_inverse=True)
    count = min(MEMBERS, len(names))
    fold = random.permutation(len(names))[family] % count
    mixes = time_model.mix_of(np.vstack([stock, now]))
    sample = random.permutation(len(mixes))[: 10 * KNOWN]
    sample = sample[_spread_out(mixes[sample], KNOWN)]

    members, missed, strange = [], np.zeros(len(rows)), np.zeros(len(rows))
    for number in range(count):
        left_out = fold == number
        used = ~left_out if count > 1 else left_out
        was, became = (Terms(each.limits[used], each.extras[used]) for each in (before, after))
        members.append(_fit(was, became, measured[used]))
        missed[left_out] = np.abs(time_model.gains(members[-1], before, after) - measured)[left_out]
        if len(others := sample[np.tile(used, 2)[sample]]):
            strange[left_out] = time_model.strangeness(mixes[len(rows) :][left_out], mixes[others])
    errors = optimize.nnls(time_model.changes(before, after), missed)[0]
    errors[0] = max(errors[0], LEAST_ERROR)
    reach = max(float(np.quantile(strange, 0.95)), LEAST_REACH)
    return TimeModel(core, np.array(members), errors, mixes[sample], reach)


def _fit(before: Terms, after: Terms, measured: Array) -> Array:
    def misses(member: Array) -> Array:
        return np.append(
            time_model.gains(member, before, after) - measured, PULL * (member - UNFITTED)
        )

    near = {"bounds": (UNFITTED - 4, UNFITTED + 1.5), "max_nfev": 25}
    return np.asarray(
        optimize.least_squares(misses, UNFITTED, loss="soft_l1", f_scale=NOISE, **near).x
    )


def _spread_out(points: Array, count: int) -> list[int]:
    """Each is the furthest from those before it."""
    chosen, distances = [0], np.full(len(points), np.inf)
    for _ in range(min(count, len(points)) - 1):
        distances = np.minimum(distances, ((points - points[chosen[-1]]) ** 2).sum(1))
        chosen.append(int(distances.argmax()))
    return chosen
