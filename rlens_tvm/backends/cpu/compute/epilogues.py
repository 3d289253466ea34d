"""How much of what follows a sum of products a family's kernel can do on its own."""

from collections.abc import Collection
from typing import NamedTuple

from rlens_tvm.backends.cpu.compute.steps import number
from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import FLOAT16, FLOAT32
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.ir.stages import Stage, running


class Epilogue(NamedTuple):
    """The kernel gives act(sum * scale + bias + residual), and `rest` makes the stage's value."""

    rest: Expr
    scale: Expr | None = None
    bias: Expr | None = None
    residual: Expr | None = None
    act: str = "none"

    @classmethod
    def none(cls, stage: Stage) -> "Epilogue":
        (start,), (value,) = stage.starts, stage.values
        if value.op == "through_half" and stage.places[0].data.dtype == FLOAT16:
            (value,) = value.args  # the store rounds it
        own = running(0, start.dtype)
        whole = own if ex.is_zero(start) else Expr("add", own.dtype, (own, start))
        return cls(ex.replaced(value, {own: whole}))

    @classmethod
    def of(
        cls, stage: Stage, channels: Collection[Expr], *, scales: bool, adds: bool
    ) -> "Epilogue":
        """It `scales` by changing the weights, and `adds` a residual."""
        found, own = cls.none(stage), running(0, FLOAT32)
        # What a branch reads may be out of range where it is not taken.
        while not any(map(_tests_an_index, ex.found("select", found.rest))):
            users = {e for e in ex.walk(found.rest) if own in e.args}
            if len(users) != 1 or len((user := users.pop()).args) != 2:
                break
            other = user.args[user.args[0] == own]
            if ex.found("running", other) or (
                user.args[0] != own and user.op in ("subtract", "divide")
            ):
                break
            by_channel = ex.axes_in(other) <= set(channels)
            if not (more := found._take(user.op, other, by_channel, scales, adds)):
                break
            found = more._replace(rest=ex.replaced(found.rest, {user: own}))
        return found

    @property
    def is_whole(self) -> bool:
        return self.rest.op == "running"

    def after(self, result: Expr) -> Expr:
        return ex.replaced(self.rest, {running(0, result.dtype): result})

    def _take(
        self, op: str, other: Expr, by_channel: bool, scales: bool, adds: bool
    ) -> "Epilogue | None":
        def apply(to: Expr) -> Expr:
            return Expr(op, FLOAT32, (to, other))

        if self.act != "none":
            return (
                self._replace(act="relu6")
                if (self.act, op, number(other)) == ("relu", "smaller", 6)
                else None
            )
        if (op, number(other)) == ("larger", 0):
            return self._replace(act="relu")
        if op in ("add", "subtract") and by_channel:
            is_first = op == "add" and not self.bias
            return self._replace(
                bias=other if is_first else apply(self.bias or ex.const(0, FLOAT32))
            )
        if op == "add" and adds and not self.residual and other.op == "load":
            return self._replace(residual=other)
        if op in ("multiply", "divide") and by_channel and scales and not self.residual:
            scale = apply(self.scale or ex.const(1, FLOAT32))
            return self._replace(scale=scale, bias=self.bias and apply(self.bias))
        return None


def _tests_an_index(select: Expr) -> bool:
    return any(e.op in ("nonneg", "zero") for e in ex.walk(select.args[0]))
