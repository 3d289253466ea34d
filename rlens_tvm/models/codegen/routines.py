"""The steps that are not tuned, as C over native/model/. clang vectorises it.

A fixed size is built in, and any other is worked out from the dimensions in `d`.
"""

from collections.abc import Sequence

from rlens_tvm.ir.dtypes import BOOL, FLOAT32, DType
from rlens_tvm.models.codegen import terms
from rlens_tvm.models.codegen.program import Routine
from rlens_tvm.models.codegen.terms import Formula, Literal, Lookup, Term, views_in
from rlens_tvm.models.codegen.views import View, runs
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.nodes import Operator
from rlens_tvm.models.graph.sizes import Extent, Shape, bounds, product

MAX_OPERANDS = 7


def _nest(
    tensors: Sequence[View], shape: Shape, order: Sequence[int], shares: bool
) -> tuple[str, list[tuple[str, str]]]:
    """Loops over `shape`, and where each tensor is read, once it is broadcast to that."""
    strides = [view.broadcast(shape).permute(order).strides for view in tensors]
    loops = runs([shape[axis] for axis in order], strides) or [(1, [0] * len(tensors))]
    ranges = enumerate(bounds(length) for length, _ in loops)
    shared = next((n for n, (low, high) in ranges if low >= 8 or high >= 32), 0)
    heads = (
        f"{'SHARE' if shares and n == shared else 'EACH'}(i{n}, {sizes.text(length)})"
        for n, (length, _) in enumerate(loops)
    )
    places = [
        (f"t{t}", " + ".join(f"i{n} * {sizes.text(by[t])}" for n, (_, by) in enumerate(loops)))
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


def scatter(updates: Term, to: Lookup, join: Operator | None) -> Routine:
    """On one thread, because several updates may meet in one place."""
    tensors = [*views_in(updates), *views_in(to)]
    loops, places = _nest(tensors, to.base.shape, range(len(to.base.shape)), False)
    value, place = terms.text(updates, found := iter(places)), terms.text(to, found)
    value = f"{function(join, to.dtype)}({place}, {value})" if join else value
    return Routine("scatter", f"if (!thread) {loops} {place} = {value};", tensors, 0)


def function(op: Operator, dtype: DType) -> str:
    """The name of an element-wise operator's function for that type."""
    op = op.on_truths if op.on_truths and dtype == BOOL else op
    return f"{'op' if dtype.is_float else 'int'}_{op.name}"


def call(
    name: str, tensors: Sequence[View], *settings: Extent | float | str, work: Extent | None = None
) -> Routine:
    """Of a function in native/model/operators.h. A setting that is text is C."""
    words = *(f"t{n}" for n in range(len(tensors))), *map(in_c, settings), "thread, threads"
    work = product(tensors[0].shape) if work is None else work
    return Routine(name.replace("_", " "), f"{name}({', '.join(words)});", tensors, work)


def rows(name: str, tensors: Sequence[View], *settings: Extent | float) -> Routine:
    """A call that is first told the count and the length of the first tensor's rows."""
    *lead, length = tensors[0].shape
    return call(name, tensors, product(lead), length, *settings)


def in_c(setting: Extent | float | str) -> str:
    if isinstance(setting, float):
        return terms.text(Literal(setting, FLOAT32), iter(()))
    return setting if isinstance(setting, str) else sizes.text(setting)


def is_too_wide(term: Term) -> bool:
    return len(list(views_in(term))) > MAX_OPERANDS or _depth(term) > 24


def _depth(term: Term) -> int:
    return 1 + max(map(_depth, term.operands)) if isinstance(term, Formula) else 0


def definition(name: str, routine: Routine) -> str:
    types = [view.dtype.c for view in routine.tensors]
    parameters = ", ".join(f"{kind} *restrict t{n}" for n, kind in enumerate(types))
    arguments = ", ".join(f"t[{n}]" for n in range(len(types)))
    return (
        f"INLINE void {name}_body({parameters}, STEP_PARAMETERS) {{ {routine.body} }}\n"
        f"ENTRY({name}) {{ {name}_body({arguments}, STEP_ARGUMENTS); }}\n"
    )
