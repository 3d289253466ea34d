"""Element-wise results that have not been written anywhere yet, and their text in C."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from rlens_tvm.ir.dtypes import BFLOAT16, BOOL, FLOAT32, DType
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


def text(term: Term, places: Iterator[tuple[str, str]]) -> str:
    """`places` gives the array and the position for each of `views_in`."""
    if isinstance(term, Literal):
        return _literal(term)
    if isinstance(term, Formula):
        pairs = zip(term.operands, term.takes, strict=True)
        arguments = ", ".join(_as(text(each, places), each.dtype, want) for each, want in pairs)
        if not term.op:
            return arguments
        kind = "op" if FLOAT32 in term.takes else "int"
        return f"({term.dtype.c}){kind}_{term.op}({arguments})"
    array, position = next(places)
    for index, stride in term.indices if isinstance(term, Lookup) else ():
        position += f" + {text(index, places)} * {sizes.text(stride)}"
    return f"{array}[{position}]"


def _as(value: str, have: DType, want: DType) -> str:
    if have == want:
        return value
    if want == BOOL:
        return f"({value} != 0)"
    if want == BFLOAT16:
        return f"to_bfloat16({value})"
    return f"({want.c}){'to_integer' * have.is_float}({value})"


def _literal(literal: Literal) -> str:
    if isinstance(literal.value, sizes.Size):
        return f"({literal.dtype.c})({sizes.text(literal.value)})"
    if not literal.dtype.is_float:
        return f"({literal.dtype.c}){int(literal.value) % 2**64:#x}ul"
    bits = int(torch.tensor(literal.value, dtype=torch.float32).view(torch.int32)) % 2**32
    return f"from_bits({bits:#x}u)"
