"""The steps that are not tuned: stages for the generator of fused loops, or C over native/model/.

A fixed size is built in, and any other is worked out from the dimensions in `d`.
"""

from collections.abc import Sequence

from rlens_tvm.backends.cpu.loops import c_text, nest
from rlens_tvm.backends.cpu.loops.writer import nest_text
from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import BOOL, FLOAT32, INT64, DType
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.ir.stages import Stage, running
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import MAX_TENSORS, Tensor
from rlens_tvm.models.codegen import terms
from rlens_tvm.models.codegen.program import Routine
from rlens_tvm.models.codegen.terms import Formula, Literal, Lookup, Term, views_in
from rlens_tvm.models.codegen.views import View, runs
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.nodes import Operator
from rlens_tvm.models.graph.sizes import Extent, Shape, largest, product, varies

MAX_OPERANDS = 7
_PRINTER = c_text.Printer({f"t{n}": f"t{n}" for n in range(MAX_TENSORS)})


def _nest(
    tensors: Sequence[View], shape: Shape, *orders: Sequence[int]
) -> tuple[list[tuple[Expr, ...]], list[Expr]]:
    """Loops over each of some groups of `shape`'s axes, and each tensor's element in them."""
    groups, positions = list[tuple[Expr, ...]](), [ex.ZERO] * len(tensors)
    for letter, order in zip("ik", orders, strict=False):
        strides = [view.broadcast(shape).permute(order).strides for view in tensors]
        loops = runs([shape[axis] for axis in order], strides) or [(1, [0] * len(tensors))]
        groups.append(
            tuple(
                ex.axis(
                    f"{letter}{n}",
                    max(1, largest(length)),
                    f"({sizes.text(length)})" if varies(length) or not length else "",
                )
                for n, (length, _) in enumerate(loops)
            )
        )
        for axis, (_, steps) in zip(groups[-1], loops, strict=True):
            moves = (
                ex.make("multiply", INT64, axis, terms.size_expression(step)) for step in steps
            )
            positions = [
                ex.make("add", INT64, *pair) for pair in zip(positions, moves, strict=True)
            ]
    pairs = enumerate(zip(tensors, positions, strict=True))
    return groups, [ex.load(Tensor(f"t{n}", (1,), view.dtype), at) for n, (view, at) in pairs]


def write(term: Term, out: View, complaint: str = "") -> Routine:
    tensors = [*views_in(term), out]
    (axes,), (*loads, place) = _nest(tensors, out.shape, out.order)
    stage = Stage(axes, (place,), (terms.expression(term, iter(loads)),))
    is_copy = isinstance(term, View | Literal)
    name = "copy" if is_copy else "gather" if isinstance(term, Lookup) else "element-wise"
    return Routine(name, stage, tensors, product(out.shape), complaint)


def reduce(
    term: Term, shape: Shape, order: Sequence[int], out: View, join: Operator, centres: bool
) -> Routine:
    """Over the axes that `out` lacks, with no copy of the terms. `order` is theirs in memory.

    If it `centres`, it gives a mean to measure a spread from. That is exact where all values are
    equal, and a NaN where the first is infinite.
    """
    tensors, dtype = [*views_in(term), out], out.dtype
    kept, gone = (
        [a for a in order if (out.shape[a] == shape[a]) == side] for side in (True, False)
    )
    (axes, reduced), (*loads, place) = _nest(tensors, shape, kept, gone)
    value, op = ex.cast(terms.expression(term, iter(loads)), dtype), _on(join, dtype).name
    count = terms.size_expression(product(shape[axis] for axis in gone))
    first = ex.replaced(value, dict.fromkeys(reduced, ex.ZERO))
    first = ex.make("select", dtype, ex.make("zero", BOOL, count), ex.const(0, dtype), first)
    start = ex.const(join.name == "multiply", dtype) if join.name in ("add", "multiply") else first
    if (op, dtype) == (
        "multiply",
        FLOAT32,
    ):  # it may leave float32's range on its way to a result inside
        op, start = "wide_multiply", ex.const(1, DType.FLOAT64)
    result = own = running(0, start.dtype)
    if centres:
        value = Expr("subtract", dtype, (value, first))
        result = Expr("add", dtype, (first, Expr("divide", dtype, (own, ex.cast(count, dtype)))))
    step = Expr(op, own.dtype, (own, value))
    stage = Stage(axes, (place,), (ex.cast(result, dtype),), reduced, (start,), (step,))
    return Routine("reduce", stage, tensors, product(shape))


def scatter(updates: Term, to: Lookup, join: Operator | None) -> Routine:
    """In order and on one thread, because several updates may meet in one place."""
    tensors = [*views_in(updates), *views_in(to)]
    (axes,), loads = _nest(tensors, to.base.shape, range(len(to.base.shape)))
    value, place = terms.expression(updates, found := iter(loads)), terms.expression(to, found)
    value = Expr(_on(join, to.dtype).name, to.dtype, (place, value)) if join else value
    loops = " ".join(
        f"EACH({name}, {text or length})" for name, length, text in (a.data for a in axes)
    )
    return Routine("scatter", f"if (!thread) {loops} {_PRINTER.store(place, value)}", tensors, 0)


def _on(op: Operator, dtype: DType) -> Operator:
    return op.on_truths if op.on_truths and dtype == BOOL else op


def function(op: Operator, dtype: DType) -> str:
    """The name of an element-wise operator's function for that type."""
    return f"{'op' if dtype.is_float else 'int'}_{_on(op, dtype).name}"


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
        return c_text.literal(setting, FLOAT32)
    return setting if isinstance(setting, str) else sizes.text(setting)


def is_too_wide(term: Term) -> bool:
    return len(list(views_in(term))) > MAX_OPERANDS or _depth(term) > 24


def _depth(term: Term) -> int:
    return 1 + max(map(_depth, term.operands)) if isinstance(term, Formula) else 0


def definition(name: str, routine: Routine, target: Target) -> str:
    if isinstance(body := routine.body, Stage):
        body = nest_text(nest.default(body, target.lanes, target.registers), _PRINTER)
    return c_text.definition(name, [view.dtype for view in routine.tensors], body)
