"""A stage: one loop nest, which computes tensors from others."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.ir.tensor import Tensor

# Reductions whose terms may be taken in any order. `larger` is TVM's, and `maximum` keeps a NaN.
JOINS = "add", "multiply", "wide_multiply", "larger", "smaller", "maximum", "minimum"


def running(number: int, dtype: DType) -> Expr:
    return Expr("running", dtype, data=number)


def size(axes: Iterable[Expr]) -> int:
    return math.prod(map(ex.extent, axes))


class Stage(NamedTuple):
    """At each point of `axes`, it stores `values` in `places`, which are written as loads.

    With `reduced` axes, the values come from partial results. Those begin as `starts`, and take
    the values of `steps` at each point of those axes.
    """

    axes: tuple[Expr, ...]
    places: tuple[Expr, ...]
    values: tuple[Expr, ...]
    reduced: tuple[Expr, ...] = ()
    starts: tuple[Expr, ...] = ()
    steps: tuple[Expr, ...] = ()

    @classmethod
    def from_json(cls, fields: list[Any]) -> Stage:
        return cls(*(tuple(map(ex.from_json, field)) for field in fields))

    @property
    def sources(self) -> tuple[Expr, ...]:
        return *self.starts, *self.steps, *self.values

    @property
    def reads(self) -> list[Tensor]:
        return list(dict.fromkeys(load.data for load in ex.found("load", *self.sources)))

    @property
    def writes(self) -> list[Tensor]:
        return [place.data for place in self.places]

    @property
    def points(self) -> int:
        return size(self.axes) * size(self.reduced)

    @property
    def join(self) -> tuple[str, Expr] | None:
        """The operator and the term of a reduction that is one of JOINS."""
        if len(self.steps) != 1 or (step := self.steps[0]).op not in JOINS:
            return None
        own, *terms = sorted(step.args, key=lambda arg: arg.op != "running")
        is_plain = own.op == "running" and not ex.found("running", *terms)
        return (step.op, terms[0]) if is_plain else None

    def changed(self, change: Callable[[Expr], Expr], *, places: bool = True) -> Stage:
        names = "values", "starts", "steps", *["places"] * places
        return self._replace(**{name: tuple(map(change, getattr(self, name))) for name in names})

    def substituted(self, values: Mapping[Expr, Expr]) -> Stage:
        """Each of those axes gives way to the ones in its value."""

        def renewed(axes: tuple[Expr, ...]) -> tuple[Expr, ...]:
            return tuple(ex.found("axis", *(values.get(axis, axis) for axis in axes)))

        stage = self.changed(lambda e: ex.substitute(e, values))
        return stage._replace(axes=renewed(self.axes), reduced=renewed(self.reduced))


class Unscheduled(NamedTuple):
    """A stage that is left to TVM, as a function of what it reads and then what it writes."""

    name: str
    reason: str
    function: str  # in TVM's JSON
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]

    @classmethod
    def from_json(cls, fields: list[Any]) -> Unscheduled:
        name, reason, function, *sides = fields
        return cls(name, reason, function, *(tuple(map(Tensor.from_json, own)) for own in sides))
