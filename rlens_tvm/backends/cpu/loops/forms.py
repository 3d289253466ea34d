"""Rewrites a stage of fixed sizes into ones whose indices move by strides and test no edge."""

import itertools
from collections.abc import Iterator

from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import INT64
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.ir.stages import Stage, running, size
from rlens_tvm.ir.tensor import Tensor

_UNROLLED_TERMS, _UNROLLED_NODES = 27, 700
_MOST_CUTS, _MOST_PEELED = 8, 3


def renamed(axis: Expr, suffix: str, extent: int) -> Expr:
    return ex.axis(axis.data[0] + suffix, extent)


def split_axes(stage: Stage) -> Stage:
    """Where an index divides an axis into equal parts, as a reshape or a group does, it is two."""
    for quotient in filter(ex.divisor, ex.found("floor_divide", *stage.places, *stage.sources)):
        for axis, factor in ex.terms(quotient.args[0])[0]:
            period, rest = divmod(ex.divisor(quotient), abs(factor))
            is_whole = axis.op == "axis" and not rest and ex.extent(axis) % period == 0
            if is_whole and period < ex.extent(axis):
                outer = renamed(axis, "o", ex.extent(axis) // period)
                value = ex.linear([(outer, period), (renamed(axis, "p", period), 1)])
                return split_axes(stage.substituted({axis: value}))
    return stage


def position(load: Expr) -> Expr:
    return ex.flat(load.args, load.data.shape)


def flattened(e: Expr) -> Expr:
    def flat(own: Expr, _: ex.Facts) -> Expr:
        if own.op != "load":
            return own
        return ex.load(Tensor(own.data.name, (own.data.size,), own.data.dtype), position(own))

    return ex.rewrite(e, flat)


def by_stride(axes: tuple[Expr, ...], load: Expr) -> tuple[Expr, ...]:
    """In the order of that tensor's memory, the outermost first."""
    index = position(load)
    return tuple(sorted(axes, key=lambda axis: -abs(ex.stride(index, axis) or load.data.size)))


def simplest(stage: Stage) -> list[Stage]:
    """Stages over flat memory that do the same between them. The largest comes last."""
    stage = split_axes(stage.changed(flattened))
    stage = stage._replace(axes=by_stride(stage.axes, stage.places[0]))
    if loads := ex.found("load", *stage.steps):
        largest = max(loads, key=lambda load: size(ex.axes_in(load)))
        stage = stage._replace(reduced=by_stride(stage.reduced, largest))
    *edges, middle = _pieces(stage)
    return list(map(_merged, (*edges, _unrolled(middle))))


def _merged(stage: Stage) -> Stage:
    """Two neighbouring axes that every index treats as one become one."""
    stage = stage._replace(
        axes=tuple(axis for axis in stage.axes if ex.extent(axis) > 1) or (ex.axis("one", 1),),
        reduced=tuple(axis for axis in stage.reduced if ex.extent(axis) > 1) or stage.reduced[:1],
    )
    every = [dict(ex.terms(form)[0]) for form in ex.forms(*stage.places, *stage.sources)]
    for a, b in (*itertools.pairwise(stage.axes), *itertools.pairwise(stage.reduced)):
        if all(own.get(a, 0) == own.get(b, 0) * ex.extent(b) for own in every):
            return _merged(stage.substituted({a: ex.ZERO, b: renamed(b, "m", size((a, b)))}))
    return stage


def _unrolled(stage: Stage) -> Stage:
    """A short reduction is written out, so that neighbouring outputs can share its loads."""
    if not stage.join or (count := size(stage.reduced)) > _UNROLLED_TERMS:
        return stage
    (op, term), (total,) = stage.join, stage.starts
    if count * len(list(ex.walk(term, *stage.values))) > _UNROLLED_NODES:
        return stage
    for point in itertools.product(*(range(ex.extent(axis)) for axis in stage.reduced)):
        own = ex.substitute(term, dict(zip(stage.reduced, map(ex.const, point), strict=True)))
        total = Expr(op, total.dtype, (total, own))
    values = (ex.replaced(value, {running(0, total.dtype): total}) for value in stage.values)
    return Stage(stage.axes, stage.places, tuple(values))


def _pieces(stage: Stage) -> Iterator[Stage]:
    """Peels off the parts of each axis in which a test of an index gives another answer."""
    peeled = 0
    for axis in stage.axes:
        cuts = sorted({0, ex.extent(axis), *_cuts(stage, axis)})
        if not 2 < len(cuts) <= _MOST_CUTS or (peeled := peeled + 1) > _MOST_PEELED:
            continue
        ranges = [range(*ends) for ends in itertools.pairwise(cuts)]
        middle = max(ranges, key=len)
        if 2 * len(middle) > ex.extent(axis):  # the others are only edges
            ranges = [range(middle.start), middle, range(middle.stop, ex.extent(axis))]
        parts = {
            own: stage.substituted({axis: ex.linear([(renamed(axis, "", len(own)), 1)], own.start)})
            for own in ranges
            if own
        }
        stage = parts.pop(middle)
        yield from parts.values()
    yield stage


def _cuts(stage: Stage, axis: Expr) -> Iterator[int]:
    for e in set(ex.walk(*stage.sources)):
        if e.op == "nonneg":
            test = e.args[0]
        elif e.op in ("minimum", "maximum") and e.dtype == INT64:
            test = ex.linear(zip(e.args, (1, -1), strict=True))
        else:
            continue
        factor = ex.stride(test, axis)
        if factor and ex.axes_in(test) & set(stage.axes) == {axis} and not ex.found("load", test):
            for rest in ex.bounds(ex.linear([(test, 1), (axis, -factor)])):
                cut = -(rest // factor) if factor > 0 else rest // -factor + 1
                yield min(max(cut, 0), ex.extent(axis))
