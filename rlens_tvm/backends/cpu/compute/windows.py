"""The sliding windows in a sum of products: their strides, padding and inserted zeros."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rlens_tvm.backends.blocks import ceil_div
from rlens_tvm.backends.cpu.compute.steps import temporary
from rlens_tvm.backends.cpu.loops.forms import renamed
from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import BOOL, INT64
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.ir.stages import Stage, running

_MOST_PHASES, _MOST_CASES = 64, 4096


class Window(NamedTuple):
    """Every index has its two axes as a multiple of `stride * output + gap * tap`."""

    output: Expr
    tap: Expr | None
    stride: int
    gap: int


class Frame(NamedTuple):
    """One axis of a convolution's image."""

    pixel: Expr
    taps: int = 1
    stride: int = 1
    gap: int = 1
    before: int = 0
    trail: int = 0


ONE_ROW = Frame(ex.axis("row", 1))


def _factors(e: Expr) -> list[dict[Expr, int]]:
    return [dict(ex.terms(form)[0]) for form in ex.forms(e)]


def taps_forwards(stage: Stage) -> Stage:
    """A true convolution runs its taps backwards, and ours is a correlation."""
    every = _factors(stage.steps[0])
    backwards = (
        tap
        for tap in stage.reduced
        if any(own.get(axis, 0) * own.get(tap, 0) < 0 for own in every for axis in stage.axes)
    )
    return stage.substituted({tap: ex.linear([(tap, -1)], ex.extent(tap) - 1) for tap in backwards})


def windows_of(data: Expr, outputs: Sequence[Expr], reduced: Sequence[Expr]) -> list[Window]:
    """An axis that the data follows alone is a window of one tap."""
    every, found = _factors(data), list[Window]()
    for output in outputs:
        taps = [k for k in reduced if any(output in own and k in own for own in every)]
        tap = min(taps, key=ex.extent, default=None)
        pairs = {(own.get(output, 0), own.get(tap or output, 0)) for own in every} - {(0, 0)}
        stride, gap = (math.gcd(*(pair[n] for pair in pairs)) for n in (0, 1))
        is_free = all(tap != window.tap for window in found) or not tap
        if stride and is_free and all(a * gap == b * stride for a, b in pairs):
            found.append(Window(output, tap, stride, gap if tap else 1))
    return found


def as_image(data: Expr, windows: Sequence[Window]) -> tuple[Expr, list[Frame]]:
    """The data by its pixels, without the zeros round it."""
    frames = []
    for output, tap, stride, gap in windows:
        taps = ex.extent(tap) if tap else 1
        span = (ex.extent(output) - 1) * stride + (taps - 1) * gap + 1
        data = _by_pixel(data, output, tap, stride, padded := renamed(output, "y", span))
        inside, data = _without_zeros(data, padded)
        count = len(inside)
        # A stride may leave the tensor's last pixels unread. With them it needs no copy.
        for load in [data] * (data.op == "load" and inside.stop == span):
            for index, limit in zip(load.args, load.data.shape, strict=True):
                if index == ex.linear([(padded, 1)], -inside.start) and limit < count + stride:
                    count = limit
        pixel = renamed(output, "x", count)
        data = ex.substitute(data, {padded: ex.linear([(pixel, 1)], inside.start)})
        trail = max(0, span - count - 2 * inside.start)
        frames.append(Frame(pixel, taps, stride, gap, inside.start, trail))
    return data, frames


def _by_pixel(e: Expr, output: Expr, tap: Expr | None, stride: int, pixel: Expr) -> Expr:
    if e.op not in ("linear", "axis"):
        return e._replace(args=tuple(_by_pixel(arg, output, tap, stride, pixel) for arg in e.args))
    own, constant = ex.terms(e)
    others = ((atom, n) for atom, n in own if atom not in (output, tap))
    inner = [
        (a if a.op == "axis" else _by_pixel(a, output, tap, stride, pixel), n) for a, n in others
    ]
    return ex.linear([*inner, (pixel, dict(own).get(output, 0) // stride)], constant)


def _without_zeros(data: Expr, pixel: Expr) -> tuple[range, Expr]:
    whole = range(ex.extent(pixel))
    if data.op != "select" or not ex.is_zero(data.args[2]):
        return whole, data
    first, end, kept = 0, len(whole), []
    for test in ex.parts("and", data.args[0]):
        own, constant = ex.terms(test.args[0]) if test.op == "nonneg" else ((), 0)
        if len(own) != 1 or own[0][0] != pixel:
            kept.append(test)
        elif (factor := own[0][1]) > 0:
            first = max(first, -(constant // factor))
        else:
            end = min(end, constant // -factor + 1)
    if first >= end:
        return whole, data
    return range(first, end), ex.make(
        "select", data.dtype, ex.make("and", BOOL, *kept), *data.args[1:]
    )


def _phases(stage: Stage) -> list[Stage]:
    """A stage for each phase of the outputs."""
    periods: dict[Expr, int] = {}
    tests = ex.found("zero", *stage.steps)
    for quotient in filter(by := ex.divisor, ex.found("floor_divide", *tests)):
        own = {atom: n for atom, n in ex.terms(quotient.args[0])[0] if atom.op == "axis"}
        for axis in own if own.keys() & set(stage.reduced) else ():
            period = by(quotient) // math.gcd(by(quotient), own[axis])
            periods[axis] = math.lcm(period, periods.get(axis, 1))
    outer, inner = (
        {a: periods[a] for a in axes if a in periods} for axes in (stage.axes, stage.reduced)
    )
    if (
        not inner
        or math.prod(outer.values()) > _MOST_PHASES
        or math.prod(periods.values()) > _MOST_CASES
    ):
        return [stage]
    found = []
    for phase in _residues(stage, outer):
        live = [own for own in _residues(phase, inner) if not _adds_nothing(own)]
        if live[1:]:
            return [stage]
        start = {running(0, stage.starts[0].dtype): phase.starts[0]}
        found += live or [
            Stage(phase.axes, phase.places, tuple(ex.replaced(v, start) for v in phase.values))
        ]
    return found


def without_inserted_zeros(stage: Stage) -> list[Stage]:
    """Stages that do the same, and take only the taps that meet a value.

    That is for data with zeros between its values, as in a transposed convolution.
    """
    if not stage.join or stage.join[0] != "add" or stage.places[1:]:
        return [stage]
    return _as_more_filters(stage) or _phases(stage)


def _as_more_filters(stage: Stage) -> list[Stage] | None:
    """Where the phases have equally many taps, one sum gives them all, and a copy sorts them."""
    values, phases, plane = (dict[Expr, Expr]() for _ in range(3))
    tests = ex.found("zero", *stage.steps)
    for quotient in filter(ex.divisor, ex.found("floor_divide", *tests)):
        (own, offset), period = ex.terms(quotient.args[0]), ex.divisor(quotient)
        outputs, taps = (
            [pair for pair in own if pair[0] in axes] for axes in (stage.axes, stage.reduced)
        )
        if len(own) != 2 or not (outputs and taps) or values.keys() & dict(own).keys():
            return None
        ((output, step),), ((tap, gap),) = outputs, taps
        if (step, abs(gap)) != (1, 1) or ex.extent(tap) % period:
            return None
        early = (offset + (period - 1) * (gap > 0)) % period  # outputs before the first
        whole = renamed(output, "o", ceil_div(ex.extent(output) + early, period))
        phase, fewer = renamed(output, "p", period), renamed(tap, "o", ex.extent(tap) // period)
        values[output] = ex.linear([(whole, period), (phase, 1)], -early)
        values[tap] = ex.linear([(fewer, period), (phase, -gap)], (period - 1) * (gap > 0))
        later = ex.linear([(output, 1)], early)
        plane[whole] = ex.make("floor_divide", INT64, later, ex.const(period))
        phases[phase] = ex.make("remainder", INT64, later, ex.const(period))
    if not values or ex.axes_in(*stage.starts):
        return None
    for test in tests:  # the taps that are left out must be the very ones that add nothing
        failing = stage._replace(
            steps=(ex.replaced(stage.steps[0], {test: ex.FALSE}),)
        ).substituted({})
        if ex.substitute(test, values) != ex.TRUE or not _adds_nothing(failing):
            return None
    own_sums = running(0, stage.starts[0].dtype)
    sums = stage.substituted(values).changed(ex.clamped)
    sources = {axis: axis for axis in stage.axes if axis not in values} | phases | plane
    axes = tuple(sources)
    held = temporary((axes, sums.starts, sums.steps), tuple(map(ex.extent, axes)), own_sums.dtype)
    sums = sums._replace(
        axes=axes,
        reduced=tuple(k for k in sums.reduced if k not in phases),
        places=(ex.load(held, *axes),),
        values=(own_sums,),
    )
    result = {own_sums: ex.load(held, *sources.values())}
    return [sums, Stage(stage.axes, stage.places, (ex.replaced(stage.values[0], result),))]


def _residues(stage: Stage, periods: dict[Expr, int]) -> Iterator[Stage]:
    for offsets in itertools.product(*(range(min(n, ex.extent(a))) for a, n in periods.items())):
        values = {
            axis: ex.linear(
                [(renamed(axis, "", ceil_div(ex.extent(axis) - at, period)), period)], at
            )
            for (axis, period), at in zip(periods.items(), offsets, strict=True)
        }
        yield stage.substituted(values)


def _adds_nothing(stage: Stage) -> bool:
    return bool(stage.join and any(map(ex.is_zero, ex.parts("multiply", stage.join[1]))))
