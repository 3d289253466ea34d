"""Element-wise results that have not been written anywhere yet, and their expressions."""

from collections.abc import Iterator
from typing import NamedTuple

from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import INT64, DType
from rlens_tvm.ir.expressions import Expr
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.sizes import Extent


class Literal(NamedTuple):
    value: float | Extent
    dtype: DType


class Formula(NamedTuple):
    """An operator over operands that are first converted to `takes`. With no `op`, it is that."""

    op: str
    operands: tuple["Term", ...]
    takes: tuple[DType, ...]
    dtype: DType


class Lookup(NamedTuple):
    """An element of `base`, moved on by each index times its stride."""

    base: View
    indices: tuple[tuple["Term", Extent], ...]
    order: list[int]  # in which it is best written

    @property
    def dtype(self) -> DType:
        return self.base.dtype


Term = Formula | Lookup | View | Literal


def converted(term: Term, dtype: DType) -> Term:
    return term if term.dtype == dtype else Formula("", (term,), (dtype,), dtype)


def leaves(term: Term) -> Iterator[View | Lookup]:
    if isinstance(term, Formula):
        for operand in term.operands:
            yield from leaves(operand)
    elif not isinstance(term, Literal):
        yield term


def views_in(term: Term) -> Iterator[View]:
    for leaf in leaves(term):
        yield leaf.base if isinstance(leaf, Lookup) else leaf
        for index, _ in leaf.indices if isinstance(leaf, Lookup) else ():
            yield from views_in(index)


def expression(term: Term, places: Iterator[Expr]) -> Expr:
    """`places` gives a load for each of `views_in`."""
    if isinstance(term, Literal):
        if isinstance(term.value, sizes.Size):
            return ex.cast(size_expression(term.value), term.dtype)
        return ex.const(term.value, term.dtype)
    if isinstance(term, Formula):
        pairs = zip(term.operands, term.takes, strict=True)
        operands = tuple(ex.cast(expression(each, places), want) for each, want in pairs)
        return Expr(term.op, term.dtype, operands) if term.op else operands[0]
    load = next(places)
    for index, stride in term.indices if isinstance(term, Lookup) else ():
        step = ex.make(
            "multiply", INT64, ex.cast(expression(index, places), INT64), size_expression(stride)
        )
        load = ex.load(load.data, ex.make("add", INT64, load.args[0], step))
    return load


def size_expression(size: Extent) -> Expr:
    return (
        ex.const(size)
        if isinstance(size, int)
        else Expr("text", INT64, data=f"({sizes.text(size)})")
    )
