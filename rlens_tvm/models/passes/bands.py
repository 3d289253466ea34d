"""Runs a depthwise layer and the pointwise ones round it depth first, a band of rows at a time.

The wide images between them then never leave the cache. The depthwise layer reads a window of
rows, whose last ones move to its top for the next band, so that nothing is computed twice.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rlens_tvm.backends.blocks import ceil_div
from rlens_tvm.ir.dtypes import FLOAT32
from rlens_tvm.models.codegen import routines
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.codegen.program import Layer, Routine
from rlens_tvm.models.codegen.terms import Literal
from rlens_tvm.models.codegen.views import CHANNELS_LAST, View
from rlens_tvm.ops.conv2d import Conv2d

_BAND_BYTES = 480 << 10  # for each thread; most cores' L2 holds that
_LEAST_BYTES = 3 << 20  # a smaller image is read from L3 about as fast as its rows are moved
_MOST_BANDS = 256
_ROWS = 2  # the axis


def run_depth_first(places: Places) -> None:
    program, steps, number = places.program, places.steps, 0
    uses = Counter(view.buffer for step in steps for view in step.tensors)
    uses.update(view.buffer for view in program.results.values())

    def feeds(first: Any, second: Any) -> bool:
        return first.out == second.data and uses[first.out.buffer] == 2

    while number < len(steps) - 1:
        chain: list[Any] = steps[number : number + 3]
        if _is_pointwise(chain[0]) and _is_depthwise(chain[1]) and feeds(*chain[:2]):
            if not (chain[2:] and _is_pointwise(chain[2]) and feeds(*chain[1:])):
                chain = chain[:2]
            if rows := _band(chain[1].workload, places.threads):
                steps[number : number + len(chain)] = banded = list(_in_bands(rows, *chain))
                number += len(banded) - 1
        number += 1


def _is_image_layer(step: Layer[Any] | Routine) -> bool:
    if not isinstance(step, Layer) or not isinstance(w := step.workload, Conv2d):
        return False
    return (w.N, step.times, w.dtype, w.const) == (1, 1, FLOAT32, True)


def _is_pointwise(step: Any) -> bool:
    return _is_image_layer(step) and step.workload.is_pointwise


def _is_depthwise(step: Any) -> bool:
    return _is_image_layer(step) and step.workload.groups == step.workload.C


def _band(w: Conv2d, threads: int) -> int | None:
    """The rows of the depthwise layer's output in a band, if bands are worth having."""
    if w.tensors[0].nbytes < _LEAST_BYTES or w.stride[0] > w.span[0]:
        return None
    row_bytes = FLOAT32.size(w.stride[0] * w.W * w.C + w.OW * w.K)
    least = max(threads, ceil_div(w.span[0], w.stride[0]) - 1, ceil_div(w.OH, _MOST_BANDS))
    even = [rows for rows in range(least, w.OH // 4 + 1) if w.OH % rows == 0]
    fitting = [rows for rows in even if rows * row_bytes <= _BAND_BYTES * threads]
    return max(fitting, default=next(iter(even), None))


def _in_bands(
    rows: int, widen: Layer[Conv2d], middle: Layer[Conv2d], narrow: Layer[Conv2d] | None = None
) -> Iterator[Layer[Conv2d] | Routine]:
    w = middle.workload
    step, shared = rows * w.stride[0], w.span[0] - w.stride[0]
    window = View.new((1, w.C, step + shared, w.W), CHANNELS_LAST)
    between = View.new((1, w.K, rows, w.OW), CHANNELS_LAST)
    for first in range(0, w.OH, rows):
        top, kept = first * w.stride[0] - w.pad[0], shared if first else 0
        if kept:
            yield routines.write(window.slice(_ROWS, step, kept), window.slice(_ROWS, 0, kept))
        start, end = (min(max(edge - top, kept), step + shared) for edge in (0, w.H))
        for low, high in ((kept, start), (end, step + shared)):
            if high > low:
                yield routines.write(Literal(0, FLOAT32), window.slice(_ROWS, low, high - low))
        if end > start:
            out = window.slice(_ROWS, start, end - start)
            yield replace(_rows_of(widen, top + start, end - start), out=out)
        keys: Any = {"H": step + shared, "pad": (0, w.pad[1]), "trail": (0, w.trail[1])}
        own = _rows_of(middle, first, rows)
        yield replace(
            own,
            workload=replace(w, cold=False, **keys),
            data=window,
            out=between if narrow else own.out,
        )
        if narrow:
            yield replace(_rows_of(narrow, first, rows), data=between)


def _rows_of(layer: Layer[Conv2d], first: int, count: int) -> Layer[Conv2d]:
    """As for a pointwise one. Its weights stay in the cache from one band to the next."""
    data, out = (view.slice(_ROWS, first, count) for view in (layer.data, layer.out))
    more = dict(layer.more)
    if residual := layer.residual:  # it lies as the output does, in whatever shape
        more["residual"] = replace(out, buffer=residual.buffer, offset=residual.offset + out.offset)
    workload = replace(layer.workload, H=count, cold=False) if layer.workload.is_pointwise else None
    return Layer(workload or layer.workload, data, out, layer.weights, more)
