"""The steps that are not tuned, as C with every size built in. clang vectorises it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from rlens_tvm.models.program import Routine, View

MAX_OPERANDS = 7
_ENOUGH_TO_SHARE = 8  # turns of a loop


class Formula(NamedTuple):
    """An element-wise result that has not been written anywhere yet."""

    op: str
    operands: tuple["Term", ...]


Term = Formula | View | float


def views_in(term: Term) -> Iterator[View]:
    if isinstance(term, View):
        yield term
    elif isinstance(term, Formula):
        for operand in term.operands:
            yield from views_in(operand)


def write(term: Term, out: View) -> Routine:
    """One loop nest in the output's order, with every operand broadcast to its shape."""
    tensors = [*views_in(term), out]
    forms = [view.form.expand(out.form.shape) for view in tensors]
    loops: list[tuple[int, list[int]]] = []  # the extent, and each tensor's stride
    for axis in (axis for axis in out.order if out.form.shape[axis] > 1):
        extent, strides = out.form.shape[axis], [form.stride(axis) for form in forms]
        if loops and loops[-1][1] == [stride * extent for stride in strides]:
            extent *= loops.pop()[0]
        loops.append((extent, strides))
    loops = loops or [(1, [0] * len(forms))]
    shared = next((n for n, loop in enumerate(loops) if loop[0] >= _ENOUGH_TO_SHARE), 0)
    elements = iter(
        f"t{t}[{' + '.join(f'i{n} * {strides[t]}' for n, (_, strides) in enumerate(loops))}]"
        for t in range(len(tensors))
    )

    def text(term: Term) -> str:
        if isinstance(term, Formula):
            return f"op_{term.op}({', '.join(map(text, term.operands))})"
        return next(elements) if isinstance(term, View) else _literal(term)

    value = text(term)
    nest = (
        f"{'SHARE' if n == shared else 'EACH'}(i{n}, {loop[0]})" for n, loop in enumerate(loops)
    )
    return Routine(f"{' '.join(nest)} {next(elements)} = {value};", tensors)


def _literal(value: float) -> str:
    bits = int(torch.tensor(value, dtype=torch.float32).view(torch.int32)) & 0xFFFFFFFF
    return f"from_bits({bits:#x}u)"


def pool(source: View, out: View, attrs: dict[str, Any]) -> Routine:
    """Both are NCHW in shape and channels-last in memory."""
    window, (images, channels, *sizes) = attrs["window"], source.form.shape
    fields = sizes, attrs["out"], attrs["size"], window.stride, window.dilation
    axes = zip(*fields, window.before, window.after, strict=True)
    down, across = (f"(axis){{{', '.join(map(str, axis))}}}" for axis in axes)
    kind = f"POOL_{attrs['kind'].upper()}, {int(attrs['counts_padding'])}"
    call = f"pool(t0, t1, {images}, {channels}, {down}, {across}, {kind}, thread, threads);"
    return Routine(call, [source, out])


def reduce(source: View, out: View, kind: str, sizes: tuple[int, int, int]) -> Routine:
    """`sizes` are what lies outside the reduced axes in memory, those, and what lies inside."""
    call = f"reduce(t0, t1, {', '.join(map(str, sizes))}, {int(kind == 'max')}, thread, threads);"
    return Routine(call, [source, out])


def layer_norm(source: View, scale: View, shift: View, out: View, epsilon: float) -> Routine:
    *rows, length = source.form.shape
    row = f"t0 + i * {length}, t1, t2, t3 + i * {length}, {length}, {_literal(epsilon)}"
    return Routine(f"SHARE(i, {math.prod(rows)}) layer_norm({row});", [source, scale, shift, out])


def definition(name: str, routine: Routine) -> str:
    names = [f"t{number}" for number in range(len(routine.tensors))]
    parameters = ", ".join(f"float *restrict {name}" for name in names)
    arguments = ", ".join(f"t[{number}]" for number in range(len(names)))
    return (
        f"INLINE void {name}_body({parameters}, long thread, long threads) {{ {routine.body} }}\n"
        f"ENTRY({name}) {{ {name}_body({arguments}, thread, threads); }}\n"
    )
