"""Expressions as C, over the functions of native/model/elementwise.h."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import BFLOAT16, BOOL, FLOAT16, DType
from rlens_tvm.ir.expressions import Expr

_TESTS = {"nonneg": "({} >= 0)", "zero": "({} == 0)", "not": "!{}"}


def c_type(dtype: DType) -> str:
    return dtype.c or {FLOAT16: "half", DType.FLOAT64: "double"}[dtype]


def literal(value: float, dtype: DType) -> str:
    if not dtype.is_float:
        return f"({dtype.c}){int(value) % 2**64:#x}ul"
    with np.errstate(over="ignore"):
        return f"from_bits({int(np.array(value, np.float32).view(np.uint32)):#x}u)"


def is_in_range(e: Expr) -> bool:
    """Whether each load stays inside its tensor, even in a branch that is not taken."""
    ranges = ((*ex.bounds(load.args[0]), load.data.size) for load in ex.found("load", e))
    return all(low >= 0 and high < size for low, high, size in ranges)


class Printer(NamedTuple):
    """Loads have one index, into flat memory. A user's own names never reach the text."""

    arrays: Mapping[str, str]  # for each tensor's name, its pointer in C
    contracts: bool = False  # whether a product and a sum may be rounded as one

    def __call__(self, e: Expr) -> str:
        if e.op == "const":
            return literal(e.data, e.dtype)
        if e.op in ("axis", "text", "running"):
            return (
                f"r{e.data}" if e.op == "running" else str(e.data if e.op == "text" else e.data[0])
            )
        if e.op == "load":
            return f"from_half({self.place(e)})" if e.data.dtype == FLOAT16 else self.place(e)
        if e.op == "add" and e.dtype.is_float and self.contracts:
            for product, other in (e.args[::-1], e.args):
                if product.op == "multiply":
                    return self(Expr("multiply_add", e.dtype, (*product.args, other)))
        words = [self(arg) for arg in e.args]
        if e.op == "linear":
            multiples = (f"{word} * {n}l" for word, n in zip(words, e.data, strict=False))
            return f"({' + '.join(multiples)} + {e.data[-1]}l)"
        if e.op in _TESTS or e.op == "and":
            return _TESTS[e.op].format(*words) if e.op in _TESTS else f"({' & '.join(words)})"
        if e.op == "cast":
            return _converted(words[0], e.args[0].dtype, e.dtype)
        if e.op == "select" and not is_in_range(e):
            return "({} ? {} : {})".format(*words)
        kind = "op" if any(arg.dtype.is_float for arg in e.args) else "int"
        name = "where" if e.op == "select" else e.op
        return f"({c_type(e.dtype)}){kind}_{name}({', '.join(words)})"

    def place(self, load: Expr) -> str:
        return f"{self.arrays[load.data.name]}[{self(load.args[0])}]"

    def store(self, place: Expr, value: Expr) -> str:
        own = f"to_half({self(value)})" if place.data.dtype == FLOAT16 else self(value)
        return f"{self.place(place)} = {own};"


def _converted(value: str, have: DType, want: DType) -> str:
    if want == BOOL:
        return f"({value} != 0)"
    if want == BFLOAT16:
        return f"to_bfloat16({value})"
    return f"({c_type(want)}){'to_integer' * (have.is_float and not want.is_float)}({value})"


def definition(name: str, types: Sequence[DType], body: str) -> str:
    """A function under the kernel contract. Its body has the tensors as `t0`, `t1` and so on."""
    parameters = ", ".join(f"{c_type(dtype)} *restrict t{n}" for n, dtype in enumerate(types))
    arguments = ", ".join(f"t[{n}]" for n in range(len(types)))
    return (
        f"INLINE void {name}_body({parameters}, STEP_PARAMETERS) {{ {body} }}\n"
        f"ENTRY({name}) {{ {name}_body({arguments}, STEP_ARGUMENTS); }}\n"
    )
