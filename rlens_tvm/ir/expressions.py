"""Scalar expressions over the axes of a loop nest.

Indices are int64, and `make` keeps them in one form, a sum of multiples of atoms. So two ways to
write an index compare equal, and a stride can be read off. A remainder is x - d * (x // d) there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from rlens_tvm.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT64, DType
from rlens_tvm.ir.tensor import Tensor


class Expr(NamedTuple):
    """`op` names a function of native/model/elementwise.h, or is one of these.

    const    `data` is the number
    axis     `data` is a name, the largest extent, and the extent in C if that varies
    text     `data` is C
    load     `data` is a tensor, and the arguments are indices
    running  `data` numbers one of a reduction's partial results
    linear   `data` is a factor for each argument, and then a constant
    select   it evaluates only the branch that it takes
    nonneg, zero, and, not, cast
    """

    op: str
    dtype: DType
    args: tuple[Expr, ...] = ()
    data: Any = None


Range = tuple[int, int]
Terms = tuple[tuple[Expr, int], ...]
Facts = Mapping[Terms, Range]  # what the conditions round an expression say of some indices
_ANY = -(2**63), 2**63 - 1


def const(value: float, dtype: DType = INT64) -> Expr:
    return Expr("const", dtype, data=float(value) if dtype.is_float else int(value))


ZERO, TRUE, FALSE = const(0), const(1, BOOL), const(0, BOOL)


def axis(name: str, extent: int, text: str = "") -> Expr:
    return Expr("axis", INT64, data=(name, extent, text))


def extent(of: Expr) -> int:
    return int(of.data[1])


def held_as(dtype: DType) -> DType:
    """float16 exists only in memory."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def load(tensor: Tensor, *indices: Expr) -> Expr:
    return Expr("load", held_as(tensor.dtype), tuple(linear([(i, 1)]) for i in indices), tensor)


def is_zero(e: Expr) -> bool:
    return e.op == "const" and e.data == 0


def walk(*roots: Expr) -> Iterator[Expr]:
    pending = list(roots[::-1])
    while pending:
        yield (e := pending.pop())
        pending += e.args[::-1]


def found(op: str, *roots: Expr) -> list[Expr]:
    """Each once, in order."""
    return list(dict.fromkeys(e for e in walk(*roots) if e.op == op))


def axes_in(*roots: Expr) -> set[Expr]:
    return set(found("axis", *roots))


def parts(op: str, e: Expr) -> list[Expr]:
    """The operands of a run of one operator, such as the factors of a product."""
    return [part for arg in e.args for part in parts(op, arg)] if e.op == op else [e]


def joined(op: str, operands: Iterable[Expr], none: Expr) -> Expr:
    first, *rest = list(operands) or [none]
    return reduce(lambda a, b: make(op, none.dtype, a, b), rest, first)


# Indices


def terms(e: Expr) -> tuple[Terms, int]:
    if e.op == "linear":
        return tuple(zip(e.args, e.data, strict=False)), e.data[-1]
    return ((), e.data) if e.op == "const" else (((e, 1),), 0)


def linear(multiples: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    factors: dict[Expr, int] = {}
    for e, times in multiples:
        own, offset = terms(e)
        constant += offset * times
        for atom, factor in own:
            factors[atom] = factors.get(atom, 0) + factor * times
    kept = sorted(p for p in factors.items() if p[1] and (p[0].op != "axis" or extent(p[0]) > 1))
    if not kept:
        return const(constant)
    atoms, numbers = zip(*kept, strict=True)
    if (numbers, constant) == ((1,), 0):
        return kept[0][0]
    return Expr("linear", INT64, atoms, (*numbers, constant))


def flat(indices: Iterable[Expr], shape: Iterable[int]) -> Expr:
    position = ZERO
    for index, size in zip(indices, shape, strict=True):
        position = linear([(position, size), (index, 1)])
    return position


def stride(index: Expr, along: Expr) -> int | None:
    """None unless the index moves by the same number at every step."""
    own = dict(terms(index)[0])
    factor = own.pop(along, 0)
    return None if along in axes_in(*own) else factor


def forms(*roots: Expr) -> Iterator[Expr]:
    """Every index sum, with an axis that stands alone as one."""
    for e in roots:
        if e.op in ("linear", "axis"):
            yield e
        yield from forms(*(arg for arg in e.args if e.op != "linear" or arg.op != "axis"))


def bounds(e: Expr, facts: Facts | None = None) -> Range:
    """The least and the greatest that an integer expression can be, or wider."""
    own, constant = terms(e)
    facts, low, high = facts or {}, 0, 0
    for atom, factor in own:
        ends = [factor * end for end in _narrowed(_atom_bounds(atom, facts), ((atom, 1),), facts)]
        low, high = low + min(ends), high + max(ends)
    for atom, factor in own:
        if (by := divisor(atom)) and factor % by == 0 and own[1:]:  # it may be a remainder
            times = factor // by
            rest = linear([*own, (atom, -factor), (atom.args[0], times)])
            if len(terms(rest)[0]) < len(own):
                least, most = bounds(rest, facts)
                slack = sorted((0, -times * (by - 1)))
                low, high = max(low, least + slack[0]), min(high, most + slack[1])
    low, high = _narrowed((low, high), own, facts)
    return low + constant, high + constant


def divisor(e: Expr) -> int:
    """Of an index that is divided by a positive constant, and otherwise 0."""
    is_one = e.op == "floor_divide" and e.dtype == INT64 and e.args[1].op == "const"
    return max(0, e.args[1].data) if is_one else 0


def limits(dtype: DType) -> Range:
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _narrowed(known: Range, own: Terms, facts: Facts) -> Range:
    if not facts:
        return known
    low, high = facts.get(own, known)
    least, most = facts.get(tuple((atom, -factor) for atom, factor in own), (-high, -low))
    return max(known[0], low, -most), min(known[1], high, -least)


def _atom_bounds(e: Expr, facts: Facts) -> Range:
    if e.op == "axis":
        return 0, extent(e) - 1
    if by := divisor(e):
        low, high = bounds(e.args[0], facts)
        return low // by, high // by
    if e.op == "select":
        a, b = (bounds(arg, under) for arg, under in _branches(e.args[0], e.args[1:], facts))
        return min(a[0], b[0]), max(a[1], b[1])
    if e.dtype == INT64 and e.op in ("minimum", "maximum", "multiply", "cast"):
        if e.args[0].dtype.is_float:
            return _ANY
        a, b = bounds(e.args[0], facts), bounds(e.args[-1], facts)
        if e.op == "multiply":
            corners = [x * y for x in a for y in b]
            return min(corners), max(corners)
        pick = min if e.op == "minimum" else max
        return pick(a[0], b[0]), pick(a[1], b[1])
    return limits(e.dtype)


def _quotient(index: Expr, by: int, facts: Facts) -> Expr:
    own, constant = terms(index)
    whole = linear(((atom, n // by) for atom, n in own if n % by == 0), constant // by)
    left = [(atom, n) for atom, n in own if n % by]
    low, high = bounds(rest := linear(left, constant % by), facts)
    if low // by == high // by:
        return linear([(whole, 1)], low // by)
    if inner := divisor(rest):
        return linear([(whole, 1), (_quotient(rest.args[0], inner * by, facts), 1)])
    for unit in sorted({abs(n) for _, n in left if by % n == 0} - {1}, reverse=True):
        if (coarse := _quotient(rest, unit, facts)) and not found("floor_divide", coarse):
            return linear([(whole, 1), (_quotient(coarse, by // unit, facts), 1)])
    return linear([(whole, 1), (Expr("floor_divide", INT64, (rest, const(by))), 1)])


def _index(op: str, a: Expr, b: Expr, facts: Facts) -> Expr | None:
    if op in ("add", "subtract"):
        return linear([(a, 1), (b, 1 if op == "add" else -1)])
    if op == "multiply" and "const" in (a.op, b.op):
        return linear([(a, b.data) if b.op == "const" else (b, a.data)])
    if op in ("minimum", "maximum"):
        low, high = bounds(linear([(a, 1), (b, -1)]), facts)
        return None if low < 0 < high else (a, b)[(low >= 0) == (op == "minimum")]
    floors = op in ("floor_divide", "remainder")
    if b.op != "const" or b.data < 1 or not (floors or op in ("trunc_divide", "fmod")):
        return None
    if not floors and bounds(a, facts)[0] < 0:
        return None
    whole = _quotient(a, b.data, facts)
    return whole if op.endswith("divide") else linear([(a, 1), (whole, -b.data)])


# Conditions


def opposite(condition: Expr) -> Expr:
    if condition.op == "const":
        return const(not condition.data, BOOL)
    if condition.op == "nonneg":
        return condition._replace(args=(linear([(condition.args[0], -1)], -1),))
    return condition.args[0] if condition.op == "not" else Expr("not", BOOL, (condition,))


def _assuming(condition: Expr, facts: Facts) -> Facts:
    more = dict(facts)
    for test in (test for test in parts("and", condition) if test.op in ("nonneg", "zero")):
        own, constant = terms(test.args[0])
        low, high = more.get(own, _ANY)
        more[own] = max(low, -constant), min(high, -constant) if test.op == "zero" else high
    return more


def _branches(condition: Expr, both: Iterable[Expr], facts: Facts) -> Iterator[tuple[Expr, Facts]]:
    known = _assuming(condition, facts), _assuming(opposite(condition), facts)
    return zip(both, known, strict=True)


def _select(condition: Expr, chosen: Expr, other: Expr) -> Expr:
    if condition.op == "const" or chosen == other:
        return other if condition == FALSE else chosen
    if condition.op == "not" or (is_zero(chosen) and condition.op == "nonneg"):
        return _select(opposite(condition), other, chosen)
    if chosen.op == "select" and chosen.args[2] == other and not found("load", chosen.args[0]):
        condition, chosen = make("and", BOOL, condition, chosen.args[0]), chosen.args[1]
    return Expr("select", chosen.dtype, (condition, chosen, other))


def cast(e: Expr, dtype: DType) -> Expr:
    if e.dtype == dtype:
        return e
    if e.op == "const" and not e.dtype.is_float:
        return const(np.int64(e.data).astype(dtype).item(), dtype)
    if e.op == "select":
        return _select(e.args[0], *(cast(branch, dtype) for branch in e.args[1:]))
    if e.op == "cast" and not (e.dtype.is_float or e.args[0].dtype.is_float):
        (low, high), (least, most) = limits(e.args[0].dtype), limits(e.dtype)
        if least <= low and high <= most:
            return cast(e.args[0], dtype)
    return Expr("cast", dtype, (e,))


def make(op: str, dtype: DType, *args: Expr, facts: Facts | None = None) -> Expr:
    """A node in its simplest form. Arithmetic on floats stays as it is written."""
    if op == "select":
        return _select(*args)
    if op == "cast":
        return cast(args[0], dtype)
    if op == "not":
        return opposite(args[0])
    if op == "and":
        kept = list(dict.fromkeys(p for arg in args for p in parts(op, arg) if p != TRUE))
        return (
            FALSE
            if FALSE in kept
            else Expr(op, BOOL, tuple(kept))
            if kept[1:]
            else (*kept, TRUE)[0]
        )
    if op in ("nonneg", "zero"):
        low, high = bounds(args[0], facts)
        if high < 0 or (low > 0 and op == "zero"):
            return FALSE
        return TRUE if low >= 0 and (high == 0 or op == "nonneg") else Expr(op, BOOL, args)
    if len(args) == 2 and dtype == args[0].dtype == args[1].dtype == INT64:
        return _index(op, args[0], args[1], facts or {}) or Expr(op, dtype, args)
    return Expr(op, dtype, args)


def rewrite(e: Expr, change: Callable[[Expr, Facts], Expr], facts: Facts | None = None) -> Expr:
    """Simplifies from the leaves up. `change` then sees each node, and what is known there."""
    facts = facts or {}
    if e.op == "select":
        condition = rewrite(e.args[0], change, facts)
        if condition.op == "const":
            return rewrite(e.args[2 - condition.data], change, facts)
        both = _branches(condition, e.args[1:], facts)
        return change(_select(condition, *(rewrite(x, change, under) for x, under in both)), facts)
    args = tuple([rewrite(arg, change, facts) for arg in e.args])
    if e.op == "linear":
        e = linear(zip(args, e.data, strict=False), e.data[-1])
    elif args:
        e = load(e.data, *args) if e.op == "load" else make(e.op, e.dtype, *args, facts=facts)
    return change(e, facts)


def substitute(e: Expr, values: Mapping[Expr, Expr], facts: Facts | None = None) -> Expr:
    """Gives values to axes and partial results, all at once."""

    def value(own: Expr, _: Facts) -> Expr:
        return own if own.args else values.get(own, own)

    # Simplifying may give back a leaf that has its value already, so they first get other names.
    aside = {old: Expr("text", old.dtype, data=n) for n, old in enumerate(values)}
    e, values = replaced(e, aside), {aside[old]: new for old, new in values.items()}
    return rewrite(e, value, facts)


def replaced(e: Expr, by: Mapping[Expr, Expr]) -> Expr:
    """With other nodes in the place of some, and no simplifying."""
    return by.get(e) or e._replace(args=tuple([replaced(arg, by) for arg in e.args]))


def clamped(e: Expr) -> Expr:
    """Every load is kept inside its tensor, unless its indices are known to be."""

    def inside(own: Expr, facts: Facts) -> Expr:
        if own.op != "load":
            return own
        lifted = (make("maximum", INT64, index, ZERO, facts=facts) for index in own.args)
        pairs = zip(lifted, own.data.shape, strict=True)
        return load(
            own.data, *(make("minimum", INT64, i, const(n - 1), facts=facts) for i, n in pairs)
        )

    return rewrite(e, inside)


def from_json(fields: list[Any]) -> Expr:
    op, dtype, args, data = fields
    data = Tensor.from_json(data) if op == "load" else tuple(data) if type(data) is list else data
    return Expr(op, DType(dtype), tuple(map(from_json, args)), data)
