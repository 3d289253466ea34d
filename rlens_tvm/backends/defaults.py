"""Choosing a schedule with no trial and no learned model."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rlens_tvm.backends.template import Template
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.dtypes import Array

_TILE = "mr", "nv"


def modelled_speed(templates: Sequence[Template[Any]], threads: int) -> Array:
    """Log speed by the templates' own cycle counts, 0 for the fastest."""
    cost = np.log([template.estimate(threads) for template in templates])
    return np.asarray(cost.min() - cost)


def default_schedule(templates: Sequence[Template[Any]], modelled: Array) -> int:
    """The analytic default fits in the registers and is not unrolled.

    Unrolled loops often spill whatever a count says, and such a default would flatter every gain.
    """
    over = [max(0, t.hot_loop.registers - t.register_limit) for t in templates]
    unrolled = [getattr(t, "unroll", 1) > 1 for t in templates]
    barred = [not t.may_be_default for t in templates]
    return int(np.lexsort(np.array([-modelled, unrolled, over, barred]))[0])


def _unlikeness(knobs: dict[str, int], schedule: Schedule) -> float:
    """Blocks follow the shape, so it is the register tile that has to match."""
    return sum(
        abs(math.log((1 + value) / (1 + knobs.get(name, value)))) * (9 if name in _TILE else 1)
        for name, value in schedule.knobs
    )


def most_like(other: Schedule, schedules: Iterable[Schedule]) -> Schedule | None:
    """Among those of its own name."""
    kin = (own for own in schedules if own.family == other.family)
    return min(kin, key=partial(_unlikeness, dict(other.knobs)), default=None)
