"""What an operator is planned as: calls of the families' kernels, and stages for fused loops."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from rlens_tvm.backends.cpu.loops import forms
from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import FLOAT16, FLOAT32, DType
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.ir.stages import Stage, size
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.workload import Workload


class Call(NamedTuple):
    """Of a workload's kernel, on tensors that are as large as its own."""

    workload: Workload
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]


Step = Stage | Call


def temporary(content: object, shape: Sequence[int], dtype: DType) -> Tensor:
    """Named by what it holds, so that two stages that need the same one share it."""
    name = hashlib.sha256(repr((content, shape, dtype)).encode()).hexdigest()[:16]
    return Tensor(f"\0{name}", tuple(shape), dtype)


def staged(value: Expr, axes: Sequence[Expr], dtype: DType | None = None) -> Stage:
    """Lays a value out over those axes, some of which it may not depend on."""
    own = tuple(ex.axis(f"s{n}", ex.extent(axis)) for n, axis in enumerate(axes))
    dtype = dtype or value.dtype
    value = ex.substitute(value, dict(zip(axes, own, strict=True)))
    value = ex.clamped(ex.cast(value, ex.held_as(dtype)))
    to = temporary((value, own), tuple(map(ex.extent, axes)), dtype)
    return Stage(own, (ex.load(to, *own),), (value,))


def same_memory(stage: Stage) -> Tensor | None:
    """The tensor that it only copies, whole and in order."""
    place, value = stage.places[0], stage.values[0]
    if stage.steps or stage.places[1:] or value.op != "load":
        return None
    is_alike = (value.data.dtype, value.data.size) == (place.data.dtype, place.data.size)
    is_whole = size(stage.axes) == place.data.size
    return (
        value.data
        if is_alike and is_whole and forms.position(value) == forms.position(place)
        else None
    )


def traffic(stage: Stage) -> float:
    """The elements that it moves. One that changes their order in memory counts for more."""
    if same_memory(stage):
        return 0
    (inner, *_), (load, *_) = (
        (*forms.by_stride(stage.axes, stage.places[0])[::-1], ex.ZERO),
        (
            *ex.found("load", *stage.values),
            stage.places[0],
        ),
    )
    is_run = ex.stride(forms.position(load), inner) == 1 and ex.extent(inner) >= 8
    return size(stage.axes) * (1 if is_run else 3)


def narrowest(e: Expr) -> DType:
    """The least type that holds its values, if it only moves a tensor's."""
    if e.op == "load":
        return DType(e.data.dtype)
    if e.op == "select" and ex.is_zero(e.args[2]):
        return narrowest(e.args[1])
    if e.op == "through_half":
        return FLOAT16
    is_wider = e.op == "cast" and not e.dtype.is_float and not e.args[0].dtype.is_float
    return narrowest(e.args[0]) if is_wider and e.dtype.bits > e.args[0].dtype.bits else e.dtype


def number(e: Expr) -> float:
    """Of a float constant, and otherwise not a number."""
    return float(e.data) if (e.op, e.dtype) == ("const", FLOAT32) else math.nan
