"""Predicts how much faster hinted code runs than stock, and how far that guess may be off.

A loop runs at the pace of its tightest limit: renaming, arithmetic, loads, stores, or a chain of
dependences, spill slots included. Saving what is not the limit saves nothing. Each limit is a count
over a property of the core, so what is fitted on one CPU means something on the next.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from rlens_tvm.ir.cores import Properties, distance
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.report import Counts

LIMITS, EXTRAS = 5, 4
# As logs: a factor on each limit, a price on each extra, and how sharply the tightest one decides.
UNFITTED = np.array([0.0] * LIMITS + [-2.5] * EXTRAS + [1.8])
OTHER_CORE = 0.02  # more error, on a core quite unlike the one that was measured


class Terms(NamedTuple):
    """Of some codes, a row each, in cycles for each instruction of their stock code."""

    limits: Array
    extras: Array


def terms_of(counts: Array, stock: Array, core: Properties) -> Terms:
    c = Counts(*(counts / np.maximum(stock[..., :1], 1e-9)).T)
    wide = c.wide / np.maximum(c.vector, 1e-9)

    def cost(narrow_rate: float, wide_rate: float) -> Any:
        return (1 - wide) / narrow_rate + wide / wide_rate

    loads = c.vector_loads * cost(core.vector_loads, core.wide_loads)
    stores = c.vector_stores * cost(core.vector_stores, core.wide_stores)
    limits = [
        c.instructions / core.width,
        c.work * cost(1, core.wide_speed),
        loads + (c.loads - c.vector_loads) * 2 / core.width,
        stores + (c.stores - c.vector_stores) * 4 / core.width,
        c.latency * core.chains,
    ]
    counted = c.spills + c.reloads, c.copies - c.vector_copies, c.loads
    waits = (c.cycles - np.maximum(c.latency, c.throughput)).clip(0)  # for the window, or a port
    extras = [*(count / core.width for count in counted), waits * cost(1, core.wide_speed)]
    return Terms(np.stack(limits, -1).clip(1e-6), np.stack(extras, -1))


def gains(member: Array, before: Terms, after: Terms) -> Array:
    """The log of the speed-up, by one set of parameters."""
    factors, prices, (sharpness,) = np.split(np.exp(member), [LIMITS, LIMITS + EXTRAS])
    was, now = (
        ((each.limits * factors) ** sharpness).sum(-1) ** (1 / sharpness) + each.extras @ prices
        for each in (before, after)
    )
    return np.asarray(np.log(was / now))


def changes(before: Terms, after: Terms) -> Array:
    """What the error grows with: 1, and how far each limit and extra moved."""
    moved = np.abs(np.hstack(after) - np.hstack(before)) / before.limits.max(-1, keepdims=True)
    return np.hstack([np.ones((len(moved), 1)), moved])


def mix_of(counts: Array) -> Array:
    """What kind of code it is, whatever its length."""
    c = Counts(*(counts / np.maximum(counts[..., :1], 1e-9)).T)
    shares = c.spills, c.reloads, c.copies, c.loads, c.stores, c.vector / 2, c.latency / 2, c.work
    return np.stack([*shares, 3 * c.branches, 20 * c.calls], -1)


def strangeness(mixes: Array, known: Array) -> Array:
    """The distance from each to the nearest kind of code that was measured."""
    squares = (mixes**2).sum(1)[:, None] - 2 * mixes @ known.T + (known**2).sum(1)
    return np.asarray(np.sqrt(squares.min(1).clip(0)))


class TimeModel(NamedTuple):
    """Fitted to one core's measurements."""

    core: Properties
    members: Array  # each is fitted without some families of kernels
    errors: Array  # the error to expect for each of `changes`
    known: Array  # a sample of the mixes that were measured
    reach: float  # the strangeness of a family that it has not seen, 19 times in 20

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        arrays = (np.array(data[name], float) for name in ("members", "errors", "known"))
        return cls(Properties(*data["core"]), *arrays, data["reach"])  # type: ignore[call-arg, arg-type]

    def to_json(self) -> dict[str, Any]:
        return {name: np.round(value, 3).tolist() for name, value in self._asdict().items()}

    def predict(self, stock: Array, now: Array, core: Properties) -> tuple[Array, Array]:
        """The gain and its likely error for each row of counts, on that core."""
        before, after = terms_of(stock, stock, core), terms_of(now, stock, core)
        each = np.array([gains(member, before, after) for member in self.members])
        # On another core, what was fitted may be this one's quirk. The bare limits get a say.
        far, unfitted = min(1.0, distance(self.core, core)), gains(UNFITTED, before, after)
        shift = far * (unfitted - each.mean(0)) / 2
        strange = np.maximum(*(strangeness(mix_of(code), self.known) for code in (stock, now)))
        error = changes(before, after) @ self.errors + each.std(0)
        error += np.abs(shift) + far * OTHER_CORE
        return each.mean(0) + shift, error * np.maximum(1, strange / self.reach) ** 2
