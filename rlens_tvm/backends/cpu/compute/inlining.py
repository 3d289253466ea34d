"""Where element-wise work runs: in what reads it, in what it reads, or in a stage of its own."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from rlens_tvm.backends.cpu.compute.steps import Step, staged
from rlens_tvm.backends.cpu.loops.nest import cost
from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import FLOAT32
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.ir.stages import Stage, size
from rlens_tvm.ir.tensor import Tensor

_WORTH_A_PASS = 16  # instructions for each element, that storing and loading it again would cost
_MOST_NODES = 1200
_TABLE_COST, _TABLE_USES, _LARGEST_TABLE = 8, 4, 1 << 20
_MOVES = "select", "cast", "through_half"


def producers(steps: Sequence[Step]) -> dict[Tensor, Stage]:
    return {
        step.writes[0]: step for step in steps if isinstance(step, Stage) and not step.places[1:]
    }


def at(stage: Stage, e: Expr, load: Expr, facts: ex.Facts | None = None) -> Expr:
    """One of a stage's expressions, for the element that `load` reads."""
    return ex.substitute(e, dict(zip(stage.axes, load.args, strict=True)), facts)


def inlined(e: Expr, stages: Mapping[Tensor, Stage]) -> Expr:
    def value(own: Expr, facts: ex.Facts) -> Expr:
        stage = stages.get(own.data) if own.op == "load" else None
        return at(stage, stage.values[0], own, facts) if stage and not stage.steps else own

    return ex.rewrite(e, value)


def nodes(*roots: Expr) -> int:
    return sum(1 for _ in ex.walk(*roots))


def needed(steps: Sequence[Step], outputs: Collection[Tensor]) -> list[Step]:
    wanted, kept = {tensor.name for tensor in outputs}, list[Step]()
    for step in reversed(steps):
        if any(tensor.name in wanted for tensor in step.writes):
            wanted.update(tensor.name for tensor in step.reads)
            kept.insert(0, step)
    return kept


def inline_producers(steps: Sequence[Step], outputs: Collection[Tensor]) -> list[Step]:
    steps = list(steps)
    for number in range(len(steps)):
        stage = steps[number]
        if not isinstance(stage, Stage) or stage.steps or stage.places[1:]:
            continue
        readers = [step for step in steps if stage.writes[0] in step.reads]
        stages = [step for step in readers if isinstance(step, Stage)]
        if stage.writes[0] in outputs or stages != readers or not _is_cheap(stage, stages):
            continue
        change = partial(inlined, stages={stage.writes[0]: stage})
        fused: dict[Step, Stage] = {own: own.changed(change, places=False) for own in stages}
        if all(nodes(*step.sources) <= _MOST_NODES for step in fused.values()):
            steps = [fused.get(step, step) for step in steps]
    return needed(steps, outputs)


def _is_cheap(stage: Stage, readers: Sequence[Stage]) -> bool:
    """It only moves values, or its readers would compute little of it twice."""
    (tensor,), (value,) = stage.writes, stage.values
    loads = ex.found("load", value)
    if not loads[1:] and all(
        e.op in _MOVES or not cost(e._replace(args=())) for e in ex.walk(value)
    ):
        return True

    def count(*roots: Expr) -> int:
        return sum(load.data == tensor for load in ex.found("load", *roots))

    uses = sum(
        s.points * count(*s.steps) + size(s.axes) * count(*s.values, *s.starts) for s in readers
    )
    return (cost(value) + len(loads)) * (uses / tensor.size - 1) <= _WORTH_A_PASS


def with_tables(stage: Stage) -> list[Stage]:
    """A costly part that follows few of the axes, as a rotary angle does, is computed first."""

    def repeated(e: Expr, uses: int) -> Iterator[Expr]:
        if e.op == "load" or cost(e) < _TABLE_COST:
            return
        own = ex.axes_in(e)
        is_small = size(own) <= min(uses // _TABLE_USES, _LARGEST_TABLE)
        if not is_small or e.dtype != FLOAT32 or ex.found("running", e):
            yield from (part for arg in e.args for part in repeated(arg, uses))
        elif own != set(order[: len(own)]):  # which clang would move out of the inner loops
            yield e

    order = [axis for axis in stage.axes if ex.extent(axis) > 1]
    tables, loads = list[Stage](), {}
    for roots, uses in ((stage.steps, stage.points), (stage.values, size(stage.axes))):
        for e in (part for root in roots for part in repeated(root, uses)):
            axes = [axis for axis in (*stage.reduced, *stage.axes) if axis in ex.axes_in(e)]
            tables += with_tables(staged(e, axes))
            loads[e] = ex.load(tables[-1].writes[0], *axes)
    return [*tables, stage.changed(lambda e: ex.replaced(e, loads), places=False)]


def fuse_epilogues(steps: Sequence[Step], outputs: Collection[Tensor]) -> list[Step]:
    """An element-wise stage takes over the last reduction that it alone reads, one to one."""
    steps = list(steps)
    for number, stage in enumerate(steps):
        if not isinstance(stage, Stage) or stage.steps:
            continue
        loads, axes = (
            ex.found("load", *stage.values),
            sorted(a for a in stage.axes if ex.extent(a) > 1),
        )
        for source in (s for s in steps[:number][::-1] if isinstance(s, Stage) and s.steps):
            own = [load for load in loads if load.data in source.writes]
            others = (step for step in steps if step is not stage)
            is_private = not set(source.writes) & {
                *outputs,
                *(t for step in others for t in step.reads),
            }
            if not own or not is_private or len({load.args for load in own}) > 1:
                continue
            if sorted(i for i in own[0].args if i != ex.ZERO) != axes or own[0].data.size != size(
                axes
            ):
                continue
            moved = source.changed(partial(at, source, load=own[0]))
            results = dict(zip(moved.places, moved.values, strict=True))
            values = tuple(ex.replaced(value, results) for value in stage.values)
            steps[number] = moved._replace(axes=stage.axes, places=stage.places, values=values)
            break
    return needed(steps, outputs)
