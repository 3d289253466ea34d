"""The steps that are not tuned, as C over native/model/. clang vectorises it.

A fixed size is built in, and any other is worked out from the dimensions in `d`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from rlens_tvm.models.codegen import terms
from rlens_tvm.models.codegen.program import Routine
from rlens_tvm.models.codegen.terms import C_TYPES, Formula, Literal, Lookup, Term, views_in
from rlens_tvm.models.codegen.views import View, runs
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.meanings import Shape
from rlens_tvm.models.graph.sizes import Extent, bounds, product

MAX_OPERANDS = 7
_JOINS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def _list(*values: Extent) -> str:
    return ", ".join(map(sizes.text, values))


def _nest(
    tensors: Sequence[View], shape: Shape, order: Sequence[int], shares: bool
) -> tuple[str, list[tuple[str, str]]]:
    """Loops over `shape`, and where each tensor is read, once it is broadcast to that."""
    strides = [view.broadcast(shape).permute(order).strides for view in tensors]
    loops = runs([shape[axis] for axis in order], strides) or [(1, [0] * len(tensors))]
    ranges = enumerate(bounds(length) for length, _ in loops)
    shared = next((n for n, (low, high) in ranges if low >= 8 or high >= 32), 0)
    heads = (
        f"{'SHARE' if shares and n == shared else 'EACH'}(i{n}, {_list(length)})"
        for n, (length, _) in enumerate(loops)
    )
    places = [
        (f"t{t}", " + ".join(f"i{n} * {_list(steps[t])}" for n, (_, steps) in enumerate(loops)))
        for t in range(len(tensors))
    ]
    return " ".join(heads), places


def write(term: Term, out: View, complaint: str = "") -> Routine:
    tensors = [*views_in(term), out]
    loops, places = _nest(tensors, out.shape, out.order, True)
    value, to = terms.text(term, found := iter(places)), terms.text(out, found)
    is_copy = isinstance(term, View | Literal)
    name = "copy" if is_copy else "gather" if isinstance(term, Lookup) else "element-wise"
    return Routine(name, f"{loops} {to} = {value};", tensors, product(out.shape), complaint)


def scatter(updates: Term, to: Lookup, kind: str | None) -> Routine:
    """On one thread, because several updates may meet in one place."""
    tensors = [*views_in(updates), *views_in(to)]
    loops, places = _nest(tensors, to.base.shape, range(len(to.base.shape)), False)
    value, place = terms.text(updates, found := iter(places)), terms.text(to, found)
    value = f"{_join(kind, to.dtype)}({place}, {value})" if kind else value
    return Routine("scatter", f"if (!thread) {loops} {place} = {value};", tensors, 0)


def _join(op: str, dtype: torch.dtype) -> str:
    op = "logical_or" if (op, dtype) == ("add", torch.bool) else op
    return f"{'op' if dtype.is_floating_point else 'int'}_{op}"


def count(out: View) -> Routine:
    return Routine("count", f"SHARE(i, {_list(*out.shape)}) t0[i] = i;", [out], out.shape[0])


def numbers(entries: Sequence[Extent], out: View) -> Routine:
    stores = " ".join(f"t0[{n}] = {_list(entry)};" for n, entry in enumerate(entries))
    return Routine("sizes", f"if (!thread) {{ {stores} }}", [out], 0)


def _call(
    name: str, tensors: Sequence[View], *settings: str, work: Extent | None = None
) -> Routine:
    words = *(f"t{n}" for n in range(len(tensors))), *settings, "thread, threads"
    work = product(tensors[0].shape) if work is None else work
    return Routine(name.replace("_", " "), f"{name}({', '.join(words)});", tensors, work)


def pool(source: View, out: View, attrs: dict[str, Any]) -> Routine:
    """Both are NCHW in shape and channels-last in memory."""
    window, (images, channels, *lengths) = attrs["window"], source.shape
    fields = lengths, attrs["out"], attrs["size"], window.stride, window.dilation
    axes = zip(*fields, window.before, window.after, strict=True)
    down, across = (f"(axis){{{_list(*axis)}}}" for axis in axes)
    kind = f"{attrs['kind'].upper()}, {int(attrs['counts_padding'])}"
    return _call("pool", [source, out], _list(images, channels), down, across, kind)


def reduce(source: View, out: View, kind: str, lengths: Shape, running: bool = False) -> Routine:
    """`lengths` are what lies outside the reduced axes in memory, those, and what lies inside.

    A `running` one writes every partial result.
    """
    dtype, (outer, steps, inner) = source.dtype, map(_list, lengths)
    if dtype.is_floating_point and running:
        return _call("scan", [source, out], _list(*lengths, int(kind == "prod")))
    if dtype.is_floating_point and kind != "prod":
        return _call("reduce", [source, out], _list(*lengths), kind.upper())
    at = f"(o * {steps} + r) * {inner} + i"
    first = f"t0[o * {steps} * {inner} + i]" if kind in ("max", "min") else int(kind == "prod")
    step = f"total = {_join(_JOINS[kind], dtype)}(total, t0[{at}]);"
    body = (
        f"SHARE(o, {outer}) EACH(i, {inner}) {{ {C_TYPES[dtype]} total = {steps} ? {first} : "
        f"{int(kind == 'prod')}; EACH(r, {steps}) {{ {step} {f't1[{at}] = total;' * running} }} "
        f"{f't1[o * {inner} + i] = total;' * (not running)} }}"
    )
    return Routine("scan" if running else "reduce", body, [source, out], product(lengths))


def value_range(source: View, out: View) -> Routine:
    return _call("value_range", [source, out], _list(product(source.shape)), work=0)


def rows(name: str, tensors: Sequence[View], *settings: Extent | float) -> Routine:
    """A function of native/model/operators.h, over the first tensor's last axis."""
    *lead, length = tensors[0].shape
    more = (
        terms.text(Literal(s, torch.float32), iter(())) if isinstance(s, float) else _list(s)
        for s in settings
    )
    return _call(name, tensors, _list(product(lead), length), *more)


def matmul(a: View, b: View, out: View, batch: Extent, m: Extent, n: Extent, k: Extent) -> Routine:
    return _call("plain_matmul", [a, b, out], _list(batch, m, n, k), work=batch * m * n * k)


def is_too_wide(term: Term) -> bool:
    return len(list(views_in(term))) > MAX_OPERANDS or _depth(term) > 24


def _depth(term: Term) -> int:
    return 1 + max(map(_depth, term.operands)) if isinstance(term, Formula) else 0


def definition(name: str, routine: Routine) -> str:
    types = [C_TYPES[view.dtype] for view in routine.tensors]
    parameters = ", ".join(f"{kind} *restrict t{n}" for n, kind in enumerate(types))
    arguments = ", ".join(f"t[{n}]" for n in range(len(types)))
    return (
        f"INLINE void {name}_body({parameters}, STEP_PARAMETERS) {{ {routine.body} }}\n"
        f"ENTRY({name}) {{ {name}_body({arguments}, STEP_ARGUMENTS); }}\n"
    )
