"""Finds the matmul or the convolution in a sum of products, however its axes are named.

Each way to see it as one needs its operands in some layout. The way that moves the fewest elements
wins, and an operand that lies so already is not moved at all.
"""

import itertools
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from rlens_tvm.backends.cpu.compute.epilogues import Epilogue
from rlens_tvm.backends.cpu.compute.steps import Call, Step, narrowest, staged, temporary, traffic
from rlens_tvm.backends.cpu.compute.windows import ONE_ROW, as_image, taps_forwards, windows_of
from rlens_tvm.backends.cpu.loops import forms
from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.ir.stages import Stage, size
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.reference import MAX_REDUCTION
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.support.errors import InputError

_MOST_FACTORS, _NARROW = 4, 8
_LEAST_REUSE = 6  # products for each element that is moved; with fewer, fused loops are quicker
_MOST_GROWTH = 16 << 20  # elements of a copy that is also far larger than what it is made from


class _Sides(NamedTuple):
    """The two factors, and the axes by which of them they move."""

    data: Expr
    weights: Expr
    both: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]
    is_guarded: bool  # a condition round the product has become padding of the data


class _Form(NamedTuple):
    workload: WeightedSum
    data: Stage
    weights: tuple[Expr, ...]  # the axes of their layout
    out: dict[Expr, int]  # the axes of the result's, each with the length that it has there
    channels: tuple[Expr, ...]  # that a bias may run along


def as_family(stage: Stage, fixed: Collection[Tensor]) -> list[Step] | None:
    """`fixed` are the tensors that stay the same from call to call."""
    if not stage.join or stage.join[0] != "add" or stage.places[1:]:
        return None
    stage = taps_forwards(forms.split_axes(stage))
    stage = stage._replace(axes=forms.by_stride(stage.axes, stage.places[0]))
    stage = stage.substituted({axis: ex.ZERO for axis in stage.axes if ex.extent(axis) == 1})
    best: list[Step] | None = None
    least = stage.points / _LEAST_REUSE + 1
    for sides in _factorings(stage) if size(stage.reduced) <= MAX_REDUCTION else ():
        if not (types := _types(sides, stage)) or not sides.rows + sides.columns + sides.both:
            continue
        is_fixed = bool(fixed) and all(e.data in fixed for e in ex.found("load", sides.weights))
        for form in (*_matmuls(sides, stage, types), *_convolutions(sides, stage, types)):
            with suppress(InputError):
                steps = _steps(stage, sides, form, is_fixed)
                moving = [s for s in steps if isinstance(s, Stage) and not _is_fixed(s, fixed)]
                moved = sum(map(traffic, moving)) + _awkwardness(form.workload)
                moved += (
                    size(form.data.axes) * _is_fixed(form.data, fixed) / 2
                )  # packed in each call
                if moved < least and not any(map(_is_too_large, moving)):
                    best, least = steps, moved
    return best


def _awkwardness(w: WeightedSum) -> float:
    """It only breaks ties."""
    return (2 * (w.N < _NARROW <= w.M) + w.ta + w.tb / 2) / 100 if isinstance(w, Matmul) else 0.1


def _is_fixed(stage: Stage, fixed: Collection[Tensor]) -> bool:
    return bool(fixed) and all(tensor in fixed for tensor in stage.reads)


def _is_too_large(stage: Stage) -> bool:
    return size(stage.axes) > max(_MOST_GROWTH, 4 * sum(tensor.size for tensor in stage.reads))


def _factorings(stage: Stage) -> Iterator[_Sides]:
    assert stage.join
    term, condition = stage.join[1], ex.TRUE
    if term.op == "select" and ex.is_zero(term.args[2]) and not ex.found("load", term.args[0]):
        condition, term = term.args[:2]
    if not 2 <= len(factors := ex.parts("multiply", term)) <= _MOST_FACTORS:
        return
    for count in range(1, len(factors)):
        for chosen in itertools.combinations(range(len(factors)), count):
            data, weights = (
                ex.joined(
                    "multiply", (f for n, f in enumerate(factors) if (n in chosen) == side), term
                )
                for side in (True, False)
            )
            data = ex.make("select", data.dtype, condition, data, ex.const(0, data.dtype))
            on_data, on_weights = ex.axes_in(data), ex.axes_in(weights)
            if all(own.issuperset(stage.reduced) for own in (on_data, on_weights)):
                both = tuple(a for a in stage.axes if a in on_data and a in on_weights)
                columns = tuple(a for a in stage.axes if a in on_weights - on_data)
                rows = tuple(a for a in stage.axes if a not in on_weights)
                yield _Sides(data, weights, both, rows, columns, condition != ex.TRUE)


def _types(sides: _Sides, stage: Stage) -> dict[str, Any] | None:
    data, weights = narrowest(sides.data), narrowest(sides.weights)
    if (sums := stage.starts[0].dtype) == FLOAT32 and {data, weights} <= {FLOAT32, FLOAT16}:
        return {"dtype": data, "b": weights if weights != data else None}
    if sums == INT32 and data in (INT8, UINT8) and weights == INT8:
        return {"dtype": INT8, "a": UINT8 if data == UINT8 else None, "out": INT32}
    return None


def _orders(axes: tuple[Expr, ...], *operands: Expr) -> list[tuple[Expr, ...]]:
    loads = (load for operand in operands for load in ex.found("load", operand)[:1])
    return list(dict.fromkeys(forms.by_stride(axes, load) for load in loads)) or [axes]


def _matmuls(sides: _Sides, stage: Stage, types: dict[str, Any]) -> Iterator[_Form]:
    data, weights, both, rows, columns, is_guarded = sides
    if is_guarded or not rows + columns:
        return
    out = {axis: ex.extent(axis) for axis in (*both, *rows, *columns)}
    for inner in _orders(stage.reduced, data, weights):
        for ta, tb in itertools.product((False, True), repeat=2):
            with suppress(InputError):
                w = Matmul(size(rows), size(columns), size(inner), size(both), ta, tb, **types)
                a = staged(data, (*both, *(inner + rows if ta else rows + inner)), w.data_dtype)
                yield _Form(
                    w, a, (*both, *(columns + inner if tb else inner + columns)), out, columns
                )


def _convolutions(sides: _Sides, stage: Stage, types: dict[str, Any]) -> Iterator[_Form]:
    """Any window beyond the last two is laid out tap by tap, as more channels."""
    groups, filters = sides.both, sides.columns
    every = windows_of(sides.data, sides.rows, stage.reduced)
    real = [window for window in every if window.tap]
    for chosen in dict.fromkeys(map(tuple, (real[-2:], every[-1:], every[-2:]))):
        taps = tuple(window.tap for window in chosen if window.tap)
        if not chosen or (not taps and (sides.is_guarded or groups or not filters)):
            continue
        image, frames = as_image(sides.data, chosen)
        if sides.is_guarded and ex.found("select", image):
            continue
        items = tuple(axis for axis in sides.rows if all(axis != w.output for w in chosen))
        down, across = (ONE_ROW, *frames)[-2:]
        is_depthwise = (
            size(filters + stage.reduced) == size(taps) and across.taps * across.gap <= 32
        )
        if size(filters) < _NARROW // 2 and not is_depthwise:  # its vectors would be nearly empty
            continue
        for inner in _orders(
            tuple(k for k in stage.reduced if k not in taps), image, sides.weights
        ):
            for layout in ("nhwc", "nchw"):
                with suppress(InputError):
                    w = Conv2d(
                        *(
                            size(items),
                            size(groups + inner),
                            ex.extent(down.pixel),
                            ex.extent(across.pixel),
                        ),
                        *(size(groups + filters), down.taps, across.taps),
                        stride=(down.stride, across.stride),
                        pad=(down.before, across.before),
                        dilation=(down.gap, across.gap),
                        groups=size(groups),
                        layout=layout,
                        trail=(down.trail, across.trail),
                        **types,
                    )
                    lengths = (w.OH, w.OW)[-len(chosen) :]
                    plane = dict(zip((own.output for own in chosen), lengths, strict=True))
                    out = _laid_out(layout, items, groups + filters, tuple(plane))
                    pixels = tuple(frame.pixel for frame in frames)
                    data = staged(
                        image, _laid_out(layout, items, groups + inner, pixels), w.data_dtype
                    )
                    sizes = {axis: plane.get(axis, ex.extent(axis)) for axis in out}
                    yield _Form(w, data, groups + filters + inner + taps, sizes, groups + filters)


def _laid_out(
    layout: str, items: tuple[Expr, ...], channels: tuple[Expr, ...], plane: tuple[Expr, ...]
) -> tuple[Expr, ...]:
    return items + (channels + plane if layout == "nchw" else plane + channels)


def _steps(stage: Stage, sides: _Sides, form: _Form, is_fixed: bool) -> list[Step]:
    w, axes = form.workload, tuple(form.out)
    is_exact = all(length == ex.extent(axis) for axis, length in form.out.items())
    # The fast depthwise kernels take no residual.
    adds = is_exact and not (isinstance(w, Conv2d) and (w.layout == "nchw" or w.groups > 1))
    end = Epilogue.of(
        stage, form.channels, scales=is_fixed and w.weights_dtype == FLOAT32, adds=adds
    )
    if w.is_quantized or (end.bias and w.dtype == FLOAT16 != narrowest(end.bias)):
        end = Epilogue.none(stage)
    place = stage.places[0]
    is_narrow = end.is_whole and place.data.dtype == FLOAT16 and not end.residual
    w = replace(w, out=FLOAT16) if is_narrow else w
    w = replace(w, bias=bool(end.bias), residual=bool(end.residual), act=end.act, const=is_fixed)
    weights = ex.make("multiply", FLOAT32, sides.weights, end.scale) if end.scale else sides.weights
    operands = [form.data, staged(weights, form.weights, w.weights_dtype)]
    operands += [staged(end.bias, form.channels, w.dtype)] if end.bias else []
    operands += [staged(end.residual, axes, w.out)] if end.residual else []
    reads = tuple(operand.writes[0] for operand in operands)
    result = temporary((w, reads), tuple(form.out.values()), w.out)
    rest = Stage(stage.axes, (place,), (end.after(ex.load(result, *axes)),))
    return [*operands, Call(w, reads, (result,)), rest]
