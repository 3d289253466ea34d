"""A user's own operator, from TVM's TE or an unscheduled PrimFunc, as a workload."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.stages import Stage, Unscheduled, size
from rlens_tvm.ir.tensor import Role, Tensor
from rlens_tvm.ops.workload import Stress, Workload
from rlens_tvm.support.errors import InputError, quote, suggest

_NOT_COUNTED = "load", "const", "running", "cast", "select"
# What these make of a NaN is not defined: TVM's own maximum keeps one or drops it, by its place.
_HIDE_NANS = {"larger", "smaller", "select", "cast", "power"}


@dataclass(frozen=True)
class Compute(Workload):
    """Its tensors are its inputs and then its outputs. A stage follows those that it reads."""

    kind, language, is_finite = "compute", "stages", False

    name: str  # its file, or else a name that ends in its fingerprint
    fingerprint: str = ""
    tensors: tuple[Tensor, ...] = ()
    stages: tuple[Stage | Unscheduled, ...] = field(default=(), compare=False, repr=False)
    fixed: tuple[int, ...] = ()  # the inputs that stay the same from call to call
    cold: bool = False
    domains: tuple[int, ...] = ()  # see `bounds`
    # For the stages whose schedules are not searched.
    threads: int = 1
    winograd: bool = True

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        tensors = tuple(map(Tensor.from_json, fields["tensors"]))
        stages = tuple(
            (Unscheduled if isinstance(own[0], str) else Stage).from_json(own)
            for own in fields["stages"]
        )
        return cls(fields["name"], fields["fingerprint"], tensors, stages, tuple(fields["fixed"]))

    def with_fixed(self, names: tuple[str, ...]) -> Self:
        inputs = [tensor.name for tensor in self.tensors[: -self.outputs]]
        for name in (name for name in names if name not in inputs):
            raise InputError(f"const names no input {quote(name)}{suggest(name, inputs)}")
        return replace(self, fixed=tuple(n for n, name in enumerate(inputs) if name in names))

    @property
    def const(self) -> bool:  # type: ignore[override]
        return bool(self.fixed)

    @property
    def packed_inputs(self) -> tuple[int, ...]:
        return self.fixed

    @cached_property
    def roles(self) -> tuple[Role, ...]:
        written = {tensor for stage in self.stages for tensor in stage.writes}
        return tuple("out" if tensor in written else "in" for tensor in self.tensors)

    @property
    def outputs(self) -> int:
        return self.roles.count("out")

    @property
    def bounds(self) -> tuple[int, ...]:
        return self.domains or super().bounds

    @cached_property
    def flops(self) -> int:
        def count(e: ex.Expr) -> int:
            if e.op == "load" or not ex.found("load", e) + ex.found("running", e):
                return 0
            return (e.op not in _NOT_COUNTED) + sum(map(count, e.args))

        return sum(
            own.points * sum(map(count, own.steps)) + size(own.axes) * sum(map(count, own.values))
            for own in self._scheduled
        )

    @property
    def reduction(self) -> int:
        return max((size(stage.reduced) for stage in self._scheduled), default=1)

    @property
    def unscheduled(self) -> list[Unscheduled]:
        return [stage for stage in self.stages if isinstance(stage, Unscheduled)]

    def stressed(self, stress: Stress) -> tuple[int, ...]:
        if self.unscheduled:
            return ()
        used = {e.op for stage in self._scheduled for e in ex.walk(*stage.sources)}
        if stress == Stress.NANS and used & _HIDE_NANS:
            return ()
        rows = enumerate(zip(self.tensors, self.roles, self.bounds, strict=True))
        return tuple(
            n for n, (t, role, own) in rows if t.dtype.is_float and role == "in" and not own
        )

    @property
    def _scheduled(self) -> list[Stage]:
        return [stage for stage in self.stages if isinstance(stage, Stage)]

    def __str__(self) -> str:
        settings = [f"const={'+'.join(map(str, self.fixed))}"] * self.const + ["cold=1"] * self.cold
        return ",".join([self.name, *settings])
