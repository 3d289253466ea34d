"""Winograd's minimal filtering along one axis, with its transforms generated from their points.

F(m, r) gives m outputs of a filter of r taps from m + r - 1 products, one at each point. A filter
with a stride is a sum of filters of stride 1, one for each phase, whose products are added before
they are transformed back. A phase with a tap fewer than the others has no product at infinity.
Only a patch's last output reads that product, so a patch that the image's edge cuts short has none.

An exact form is for integers. Its divisions wait until the end, so it gives a multiple of each sum.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from rlens_tvm.backends.blocks import ceil_div
from rlens_tvm.backends.cpu.code import Code, Vector
from rlens_tvm.ir.dtypes import INT32

# By their number, the points are plus and minus these, infinity, and 0 if there is room. They are
# from a search for the least `amplification`.
_POINTS = {
    1: (),
    3: (1.0,),
    4: (1.0,),
    5: (0.4375, 1.25),
    6: (0.625, 1.5),
    7: (0.3125, 0.875, 1.625),
    8: (0.5, 1.0, 2.0),
    9: (0.25, 0.6875, 1.125, 2.0),
    10: (0.5, 0.875, 1.125, 2.25),
}
_WHOLE_POINTS = {1: (), 3: (1.0,), 4: (1.0,), 5: (1.0, 2.0), 6: (1.0, 2.0)}  # more overflow int16
MOST_OUTPUTS = max(_POINTS) - 1


class Points(NamedTuple):
    """Points at each of which so many phases of so many patches have a product."""

    numbers: range
    phases: int
    patches: int


class Form(NamedTuple):
    """With m = 1 it is the plain sum: each tap is a phase, and nothing is transformed."""

    m: int
    taps: int
    stride: int
    exact: bool

    @classmethod
    def near(cls, m: int, taps: int, stride: int, exact: bool) -> Self:
        """That with the most outputs, up to `m`, for which there are points."""
        r, most = ceil_div(taps, stride), max(_WHOLE_POINTS if exact else _POINTS)
        return cls(max(1, min(m, most + 1 - r)) if r > 1 else 1, taps, stride, exact)

    @property
    def phases(self) -> int:
        return self.stride if self.m > 1 else self.taps

    @property
    def points(self) -> int:
        return self.m + ceil_div(self.taps, self.phases) - 1

    @property
    def whole_phases(self) -> int:
        """The first ones, which have a product at every point."""
        return (self.taps - 1) % self.phases + 1

    @property
    def products(self) -> int:
        return (self.points - 1) * self.phases + self.whole_phases

    def phases_at(self, point: int) -> int:
        return self.phases if point < self.points - 1 else self.whole_phases

    def point_runs(self, outputs: int) -> list[Points]:
        every = Points(range(self.points), self.phases, ceil_div(outputs, self.m))
        last = Points(every.numbers[-1:], self.whole_phases, outputs // self.m)
        if last[1:] == every[1:]:
            return [every]
        return [run for run in (every._replace(numbers=every.numbers[:-1]), last) if run.patches]

    @property
    def phase_runs(self) -> list[tuple[range, int]]:
        """The phases, and at how many points each has a product."""
        whole, short = range(self.whole_phases), range(self.whole_phases, self.phases)
        return [run for run in ((whole, self.points), (short, self.points - 1)) if run[0]]

    def reach(self, patches: int) -> int:
        """The inputs that so many patches read."""
        return (patches * self.m - 1) * self.stride + self.taps

    @property
    def pairs(self) -> tuple[float, ...]:
        return (_WHOLE_POINTS if self.exact else _POINTS)[self.points]

    @property
    def divisors(self) -> dict[float, float]:
        """By the finite points, those of Lagrange's interpolation."""
        finite = [0.0] * (1 - self.points % 2) + [x for p in self.pairs for x in (p, -p)]
        return {x: math.prod(x - other for other in finite if other != x) for x in finite}

    @property
    def multiple(self) -> int:
        return math.lcm(*map(round, self.divisors.values())) if self.exact else 1

    @property
    def weight_growth(self) -> float:
        """The most that an exact form's transform multiplies a weight's size by."""
        return sum(max(self.pairs, default=0) ** n for n in range(self.points + 1 - self.m))

    @property
    def amplification(self) -> float:
        return _amplification(self)


@cache
def _amplification(form: Form) -> float:
    """The most that one input's roundings weigh in one output, for each window that holds it."""
    m, count = form.m, form.points

    def values(terms: int) -> np.ndarray:
        return np.vstack([np.vander(list(form.divisors), terms, True), np.eye(terms)[-1]])

    r = count + 1 - m
    output, weights, data = values(m).T, values(r), np.linalg.inv(values(count)).T
    variances = output**2 * (weights**2).mean(1) @ data**2
    return math.sqrt((variances / np.convolve(np.ones(m), np.ones(r))).max())


class Transforms:
    """Each pair of points shares its even and odd parts."""

    def __init__(self, code: Code, form: Form) -> None:
        self._code, self._form, self._pairs = code, form, form.pairs
        self._zero = 1 - form.points % 2  # 1 if 0 is a point
        # What the product at each point is multiplied by on its way out.
        self._gains = {
            x: form.multiple / abs(divisor) if form.exact else 1
            for x, divisor in form.divisors.items()
        }

    def input(self, d: Sequence[Vector]) -> list[Vector]:
        """Of a short phase, `d` lacks its last value, and so does the result."""
        zero, whole = self._zero, self._vanishing()
        out = [self._sum(whole, d[0::2])] if zero else []
        for p in self._pairs:
            low, high = (self._sum(self._vanishing(but=p), d[zero + n :: 2]) for n in (0, 1))
            low = self._sum([p], [low])  # two multiply-adds would need a copy of `high`
            out += [self._sum((1, sign), (high, low)) for sign in (1, -1)]
        return out if len(d) < self._form.points else [*out, self._sum(whole, d[zero::2])]

    def weights(self, g: Sequence[Vector]) -> list[Vector]:
        out = []
        for x, divisor in self._form.divisors.items():
            scale = divisor * self._gains[x] / self._form.multiple
            out.append(self._sum([x**power / scale for power in range(len(g) if x else 1)], g))
        return [*out, g[-1]][: self._form.m + len(g) - 1]

    def output(self, products: Sequence[Vector]) -> list[Vector]:
        zero, m = self._zero, self._form.m
        pairs = list(zip(products[zero:-1:2], products[zero + 1 :: 2], strict=True))
        parts = [[self._sum((1, sign), pair) for pair in pairs] for sign in (1, -1)]
        out = []
        for i in range(m):
            terms = [
                (p**i * self._gains[p], x) for p, x in zip(self._pairs, parts[i % 2], strict=True)
            ]
            terms += [(self._gains[0], products[0])] if zero and i == 0 else []
            terms += [(self._form.multiple, products[-1])] if i == m - 1 else []
            out.append(self._sum(*zip(*terms, strict=True)))
        return out

    def _vanishing(self, but: float = 0.0) -> list[float]:
        """The coefficients, lowest first, of the polynomial in x**2 that is 0 at the pairs."""
        roots = [p * p for p in self._pairs if p != but]
        return [float(c) for c in np.atleast_1d(np.poly(roots))[::-1]]

    def _sum(self, factors: Sequence[float], values: Sequence[Vector]) -> Vector:
        code = self._code
        (factor, total), *rest = sorted(zip(factors, values, strict=False), key=lambda t: t[0] != 1)
        if self._form.exact:
            terms = (value * code.constant(round(factor), INT32) for factor, value in rest)
            return code.let(sum(terms, total * code.constant(round(factor), INT32)))
        total = total if factor == 1 else total * code.constant(factor)
        for factor, value in rest:
            if abs(factor) == 1:
                total = total + value if factor > 0 else total - value
            else:
                total = code.fma(value, code.constant(factor), total)
        return code.let(total)


def both_ways(
    transforms: Sequence[Callable[[Sequence[Vector]], list[Vector]]],
    size: Sequence[int],
    read: Callable[[int, int], Vector],
) -> Iterator[tuple[int, int, Vector]]:
    """Transforms a patch's columns and then its rows, loading and yielding as late as it can."""
    down, across = transforms
    columns = [down([read(y, x) for y in range(size[0])]) for x in range(size[1])]
    for y, row in enumerate(zip(*columns, strict=True)):
        for x, value in enumerate(across(row)):
            yield y, x, value


def divided(code: Code, value: Vector, multiple: int) -> Vector:
    """Integers wrap, so an odd factor has an inverse. Each factor of two costs a bit of range."""
    twos = multiple & -multiple
    inverse = np.uint32(pow(multiple // twos, -1, 2**32)).astype(np.int32)
    return value * code.constant(int(inverse), INT32) >> code.constant(twos.bit_length() - 1, INT32)
