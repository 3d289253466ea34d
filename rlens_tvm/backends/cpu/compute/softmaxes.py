"""Finds softmax and attention among the stages, by what they compute."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from rlens_tvm.backends.cpu.compute.inlining import inlined, nodes, producers
from rlens_tvm.backends.cpu.compute.steps import Call, Step, number, staged, temporary
from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import BOOL, FLOAT32
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.ir.stages import Stage, size
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.attention import WIDEST_HEAD, Attention
from rlens_tvm.ops.softmax import Softmax
from rlens_tvm.ops.workload import Operator

_SHORTEST_ROW, _MOST_NODES = 16, 300
_LOWEST = -3e38  # a maximum that starts below this is the row's own


def find_softmaxes(steps: Sequence[Step]) -> list[Step]:
    whole: dict[Tensor, Stage] = {}  # with every element-wise stage that it reads written in
    for tensor, stage in producers(steps).items():
        stage = stage.changed(partial(inlined, stages=whole), places=False)
        whole |= {tensor: stage} if nodes(*stage.sources) <= _MOST_NODES else {}
    found = list[Step]()
    for step in steps:
        own = whole.get(step.writes[0])
        found += (own and (_attention(own, whole) or _softmax(own, whole))) or [step]
    return found


def _terms(load: Expr, join: str, along: Expr, stages: Mapping[Tensor, Stage]) -> Expr | None:
    """The term of the whole reduction that a load reads, with `along` as its axis."""
    stage = stages.get(load.data) if load.op == "load" else None
    if not stage or not stage.join or stage.join[0] != join or along in ex.axes_in(load):
        return None
    start, lengths = number(stage.starts[0]), list(map(ex.extent, stage.reduced))
    if lengths != [ex.extent(along)] or not (start == 0 if join == "add" else start < _LOWEST):
        return None
    values = dict(zip((*stage.axes, *stage.reduced), (*load.args, along), strict=True))
    return ex.substitute(stage.join[1], values)


def _scores(e: Expr, along: Expr, stages: Mapping[Tensor, Stage]) -> Expr | None:
    """The x of exp(x - max x) / sum exp(x - max x)."""
    if e.op != "divide" or (power := e.args[0]).op != "exp" or power.args[0].op != "subtract":
        return None
    x, top = power.args[0].args
    is_one = (_terms(top, "larger", along, stages), _terms(e.args[1], "add", along, stages))
    return x if is_one == (x, power) else None


def _called(
    w: Operator, operands: Sequence[Stage], axes: Sequence[Expr], stage: Stage
) -> list[Step]:
    reads = tuple(operand.writes[0] for operand in operands)
    result = temporary((w, reads), tuple(map(ex.extent, axes)), FLOAT32)
    return [
        *operands,
        Call(w, reads, (result,)),
        Stage(stage.axes, stage.places, (ex.load(result, *axes),)),
    ]


def _softmax(stage: Stage, stages: Mapping[Tensor, Stage]) -> list[Step] | None:
    """Along any axis but the last, fused loops have nothing to move."""
    axes = [axis for axis in stage.axes if ex.extent(axis) > 1]
    if stage.steps or not axes or ex.extent(axes[-1]) < _SHORTEST_ROW:
        return None
    if not (x := _scores(stage.values[0], axes[-1], stages)):
        return None
    return _called(Softmax(size(axes[:-1]), ex.extent(axes[-1])), [staged(x, axes)], axes, stage)


def _attention(stage: Stage, stages: Mapping[Tensor, Stage]) -> list[Step] | None:
    if not stage.join or (stage.join[0], stage.join[1].op) != ("add", "multiply"):
        return None
    if stage.reduced[1:] or number(stage.starts[0]) != 0:
        return None
    (key,), factors = stage.reduced, stage.join[1].args
    for weights, v in (factors, factors[::-1]):
        if x := _scores(weights, key, stages):
            return _attention_of(stage, x, v, stages)
    return None


def _attention_of(
    stage: Stage, x: Expr, v: Expr, stages: Mapping[Tensor, Stage]
) -> list[Step] | None:
    (key,), axes = stage.reduced, [axis for axis in stage.axes if ex.extent(axis) > 1]
    shown, fill, mask, scale = ex.TRUE, 0.0, None, 1.0
    if x.op == "select" and number(x.args[2]) < 0:
        shown, x, fill = x.args[0], x.args[1], number(x.args[2])
    elif x.op == "add":
        x, mask = sorted(
            x.args, key=lambda e: not any(own.data in stages for own in ex.found("load", e))
        )
    while x.op in ("multiply", "divide") and (by := number(x.args[1])) > 0:
        x, scale = x.args[0], scale * by if x.op == "multiply" else scale / by
    columns = [axis for axis in axes if axis not in ex.axes_in(x)]
    column = ex.axis("column", size(columns))
    if not (product := _terms(x, "add", column, stages)) or product.op != "multiply":
        return None
    q, k = sorted(product.args, key=lambda e: key in ex.axes_in(e))
    queries = [axis for axis in axes if axis not in ex.axes_in(k, v)][-1:]
    masks = [mask] if mask else []
    if (
        key in ex.axes_in(q)
        or size(columns) > WIDEST_HEAD
        or ex.axes_in(shown, *masks) & set(columns)
    ):
        return None
    t, s = size(queries), ex.extent(key)
    earlier = ex.linear([*((axis, 1) for axis in queries), (key, -1)], s - t)
    is_causal = s >= t and fill < -1e30 and shown == ex.make("nonneg", BOOL, earlier)
    if shown != ex.TRUE and not is_causal:
        masks = [ex.make("select", FLOAT32, shown, ex.const(0, FLOAT32), ex.const(fill, FLOAT32))]
    others = [axis for axis in axes if axis not in (*queries, *columns)]
    items = [axis for axis in others if axis in ex.axes_in(*masks)]
    heads = [axis for axis in others if axis not in items]
    if not math.isclose(scale := scale * math.sqrt(size(columns)), 1, rel_tol=3e-7):
        q = Expr("multiply", FLOAT32, (q, ex.const(scale, FLOAT32)))
    keys = {
        "causal": is_causal,
        "mask": bool(mask),
        "fill": bool(masks and not mask),
        "strict": True,
    }
    w = Attention(size(items), size(heads), t, size(columns), s, size(heads), **keys)
    lead = *items, *heads
    operands = [staged(q, (*lead, *queries, column)), staged(k, (*lead, key, column))]
    operands += [
        staged(v, (*lead, key, *columns)),
        *(staged(m, (*items, *queries, key)) for m in masks),
    ]
    return _called(w, operands, (*lead, *queries, *columns), stage)
