"""Sizes that are known only when a model runs: polynomials in its named dimensions.

An order between two is given only if it holds over the dimensions' whole ranges, so whatever is
built on one is right at every size. `==` says whether they are the same polynomial.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.models.graph.refusals import Mismatch, Unsupported

Binding = MutableMapping[str, int]  # a dimension that it leaves out has its example's size
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "floor_div": operator.floordiv,
    "least": lambda a, b: b + (a - b) * (a < b),  # these take arrays too
    "most": lambda a, b: b + (a - b) * (a > b),
}
_LONGEST_TABLE = 1 << 16


class Dim(NamedTuple):
    name: str
    number: int  # its place among the model's
    low: int
    high: int
    example: int  # at which the model is imported
    is_found: bool = False  # a step of the run sets it, from values

    @property
    def size(self) -> Extent:
        return self.low if self.low == self.high else Size((((self,), 1),))


class _Part(NamedTuple):
    """A factor that is no polynomial."""

    name: str
    a: Extent
    b: Extent


_Factors = tuple[Dim | _Part, ...]


@dataclass(frozen=True, repr=False)
class Size:
    terms: tuple[tuple[_Factors, int], ...]  # each with its coefficient, the highest degree first

    def __add__(self, other: Extent) -> Extent:
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: Extent) -> Extent:
        pairs = itertools.product(self.terms, _terms(other))
        return _collect((f + g, c * d) for (f, c), (g, d) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _divide(self, other)

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _divide(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other

    def __lt__(self, other: Extent) -> bool:
        low, high = bounds(self - other)
        if low < 0 <= high:
            raise Unsupported(f"it depends on whether {self} is under {other}; narrow --dim")
        return high < 0

    def __le__(self, other: Extent) -> bool:
        return self < other + 1

    def __gt__(self, other: Extent) -> bool:
        return not self <= other

    def __ge__(self, other: Extent) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __repr__(self) -> str:
        return text(self, operator.attrgetter("name"))

    @cached_property
    def _bounds(self) -> tuple[int, int]:
        """With no factor twice in a term, the extremes lie at the corners of the ranges."""
        if table := _table(self):
            return int(table[1].min()), int(table[1].max())
        # A second use of a factor in one term counts as a factor of its own.
        terms = [([(f, own[:n].count(f)) for n, f in enumerate(own)], c) for own, c in self.terms]
        ranges = {key: _factor_bounds(key[0]) for keys, _ in terms for key in keys}
        corners = (dict(zip(ranges, at, strict=True)) for at in itertools.product(*ranges.values()))
        values = [
            sum(c * math.prod(map(at.__getitem__, own)) for own, c in terms) for at in corners
        ]
        return min(values), max(values)


Extent = int | Size
Shape = Sequence[Extent]


def _terms(size: Extent) -> tuple[tuple[_Factors, int], ...]:
    return size.terms if isinstance(size, Size) else (((), operator.index(size)),)


def _collect(terms: Iterable[tuple[_Factors, int]]) -> Extent:
    sums: Counter[_Factors] = Counter()
    for factors, coefficient in terms:
        sums[tuple(sorted(factors, key=repr))] += coefficient
    kept = sorted((t for t in sums.items() if t[1]), key=lambda t: (-len(t[0]), repr(t[0])))
    if not (kept and kept[0][0]):
        return sums[()]
    size = Size(tuple(kept))
    if (table := _table(size)) and not np.diff(table[1], 2).any():  # its parts cancel out
        (dim, values), slope = table, int(table[1][1] - table[1][0])
        return dim.size * slope + (int(values[0]) - dim.low * slope)
    return size


def _dims_in(size: Extent) -> set[Dim]:
    factors = (f for own, _ in _terms(size) for f in own)
    return {
        d for f in factors for d in ([f] if isinstance(f, Dim) else _dims_in(f.a) | _dims_in(f.b))
    }


@lru_cache(256)
def _table(size: Size) -> tuple[Dim, Array] | None:
    """Every value of one that has parts, and follows a single dimension of a modest range."""
    (dim, *others), factors = _dims_in(size), [f for own, _ in size.terms for f in own]
    is_small = 1 < dim.high - dim.low <= _LONGEST_TABLE and all(
        abs(c) < 2**31 for _, c in size.terms
    )
    if others or not is_small or all(isinstance(f, Dim) for f in factors):
        return None
    every: Any = np.arange(dim.low, dim.high + 1)
    return dim, at(size, {dim.name: every})


def _part(name: str, a: Extent, b: Extent) -> Extent:
    low, high = _factor_bounds(part := _Part(name, a, b))
    return low if low == high else Size((((part,), 1),))


def _factor_bounds(factor: Dim | _Part) -> tuple[int, int]:
    if isinstance(factor, Dim):
        return factor.low, factor.high
    corners = itertools.product(bounds(factor.a), bounds(factor.b))
    ends = list(itertools.starmap(_OPERATIONS[factor.name], corners))
    return min(ends), max(ends)


def _divide(a: Extent, b: Extent) -> Extent:
    """Long division, and the floor of what it leaves."""
    (lead, coefficient), whole, rest = _terms(b)[0], 0, a
    for _ in range(64):
        for factors, c in _terms(rest):
            if c and c % coefficient == 0 and not Counter(lead) - Counter(factors):
                left = (Counter(factors) - Counter(lead)).elements()
                step = _collect([(tuple(left), c // coefficient)])
                whole, rest = whole + step, rest - step * b  # type: ignore[assignment]
                break
        else:
            break
    if rest != 0 and bounds(b)[0] < 1:
        raise Unsupported(f"it divides by {b}, which may be under 1")
    if isinstance(b, int) and rest != 0:  # one spelling for each, so that equal sizes compare so
        terms = dict(_terms(rest))
        carry, constant = divmod(terms.pop((), 0), b)
        whole, rest = whole + carry, _collect(terms.items()) + constant
        match list(terms.items()):
            case [((_Part("floor_div", inner, int(by)),), 1)]:
                return whole + (inner + constant * by) // (by * b)
    return whole if rest == 0 else whole + _part("floor_div", rest, b)


def bounds(size: Extent) -> tuple[int, int]:
    return size._bounds if isinstance(size, Size) else (size, size)


def largest(size: Extent) -> int:
    return bounds(size)[1]


def least(a: Extent, b: Extent) -> Extent:
    low, high = bounds(a - b)
    return a if high <= 0 else b if low >= 0 else _part("least", a, b)


def most(a: Extent, b: Extent) -> Extent:
    low, high = bounds(a - b)
    return b if high <= 0 else a if low >= 0 else _part("most", a, b)


def product(sizes: Iterable[Extent]) -> Extent:
    return math.prod(sizes)


def same(*sizes: Extent) -> Extent:
    for other in (size for size in sizes if size != sizes[0]):
        raise Mismatch(f"it needs the sizes {sizes[0]} and {other} to be equal")
    return sizes[0]


def broadcast_shape(*shapes: Shape) -> list[Extent]:
    rank = max(map(len, shapes))
    columns = zip(*((*[1] * (rank - len(shape)), *shape) for shape in shapes), strict=True)
    return [same(*[size for size in column if size != 1] or [1]) for column in columns]


def fitted(shape: Shape, *parts: Shape) -> Shape:
    """`shape`, if the parts broadcast to it."""
    for have, want in zip(broadcast_shape(shape, *parts), shape, strict=True):
        same(have, want)
    return shape


def changed(shape: Shape, axis: int, size: Extent) -> list[Extent]:
    return [size if n == axis % len(shape) else old for n, old in enumerate(shape)]


def varies(value: Any) -> bool:
    """Whether it is a Size or holds one."""
    if isinstance(value, tuple | list):
        return any(map(varies, value))
    if is_dataclass(value) and not isinstance(value, Size):
        return varies([getattr(value, field.name) for field in fields(value)])
    return isinstance(value, Size)


def at(value: Any, binding: Binding) -> Any:
    """`value`, with a number for each Size in it."""

    def factor(f: Dim | _Part) -> int:
        if isinstance(f, Dim):
            return binding.get(f.name, f.example)
        return _OPERATIONS[f.name](at(f.a, binding), at(f.b, binding))

    if isinstance(value, Size):
        return sum(c * math.prod(map(factor, factors)) for factors, c in value.terms)
    if not varies(value):
        return value
    if isinstance(value, tuple | list):
        return tuple(at(each, binding) for each in value)
    return replace(value, **{f.name: at(getattr(value, f.name), binding) for f in fields(value)})


def text(size: Extent, name: Callable[[Dim], str] = lambda dim: f"d[{dim.number}]") -> str:
    """By default in C, for native/model/step.h."""

    def factor(f: Dim | _Part) -> str:
        return name(f) if isinstance(f, Dim) else f"{f.name}({text(f.a, name)}, {text(f.b, name)})"

    terms = [
        " * ".join([*[str(c)] * (c != 1 or not factors), *map(factor, factors)])
        for factors, c in _terms(size)
    ]
    return f"({' + '.join(terms)})" if len(terms) > 1 else terms[0]
