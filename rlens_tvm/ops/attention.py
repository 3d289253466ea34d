"""softmax(q kᵀ / √D) v, for H heads of T queries over G heads of S keys."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from rlens_tvm.ir.dtypes import FLOAT32, Array
from rlens_tvm.ir.spec import flag
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.reference import total
from rlens_tvm.ops.workload import PLAIN_ERROR, Operator, Reader, Stress, key
from rlens_tvm.support.errors import InputError

WIDEST_HEAD = 1024  # a kernel keeps whole rows of queries and of results in its scratch


@dataclass(frozen=True)
class Attention(Operator):
    kind = "attention"

    B: int
    H: int
    T: int
    D: int
    S: int = 0  # left out, it is T
    G: int = 0  # and this is H
    room: int = 0  # the keys that each head has room for, if they do not lie end to end
    causal: bool = key(flag, False)
    mask: bool = key(flag, False)
    fill: bool = key(flag, False)  # an input that takes a score's place wherever it is negative
    strict: bool = key(flag, False)  # a query that sees no key gives NaN, and not 0

    def __post_init__(self) -> None:
        fill = partial(object.__setattr__, self)
        fill("S", self.S or self.T)
        fill("G", self.G or self.H)
        if self.D > WIDEST_HEAD:
            raise InputError(f"D is limited to {WIDEST_HEAD}, not {self.D}")
        if 0 < self.room < self.S:
            raise InputError(f"room={self.room} cannot hold S={self.S} keys")
        if self.H % self.G:
            raise InputError(f"G={self.G} does not divide H={self.H}")

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        queries = self.B, self.H, self.T, self.D
        keys = self.B, self.G, self.room or self.S, self.D
        masks = dict.fromkeys(self.masks, (self.B, 1, self.T, self.S))
        shapes = {"q": queries, "k": keys, "v": keys, **masks, "out": queries}
        return tuple(Tensor(name, shape, FLOAT32) for name, shape in shapes.items())

    @property
    def masks(self) -> tuple[str, ...]:
        """The inputs that have a number for each query and key."""
        return ("mask",) * self.mask + ("fill",) * self.fill

    @property
    def sharing(self) -> int:
        """The query heads that share one head of keys and values."""
        return self.H // self.G

    @property
    def reduction(self) -> int:
        return self.S * self.D

    @property
    def flops(self) -> int:
        """Of the two products, over the keys that each query sees."""
        seeing = min(self.T, self.S)
        pairs = seeing * self.S - seeing * (seeing - 1) // 2 if self.causal else self.T * self.S
        return 4 * self.B * self.H * pairs * self.D

    @property
    def is_standard(self) -> bool:
        return not (self.fill or self.strict or self.room)

    def stressed(self, stress: Stress) -> tuple[int, ...]:
        return 0, 1, 2

    def reference(self, read: Reader, at: list[Array]) -> tuple[Array, Array]:
        item, head, query, column = at
        group, along = head // self.sharing, np.arange(self.D)[:, None, None]
        q, rows = read(0, item, head, query, along) / math.sqrt(self.D), len(item) * self.D

        def is_seen(keys: Array) -> Array:
            return np.asarray(keys <= (query + self.S - self.T if self.causal else self.S))

        def scores(keys: Array) -> tuple[Array, Array]:
            """And the magnitudes of their products, whose roundings move the weights."""
            products = q * read(1, item, group, keys, along)
            masks = {n: read(3 + i, item, 0 * item, query, keys) for i, n in enumerate(self.masks)}
            own, counts = products.sum(0), is_seen(keys) & (masks.get("fill", 0) >= 0)
            own = np.where(counts, own, masks.get("fill", 0)) + masks.get("mask", 0)
            return np.where(is_seen(keys), own, -np.inf), np.where(counts, abs(products).sum(0), 0)

        top = total(lambda keys: scores(keys)[0], self.S, rows, np.maximum)

        def terms(keys: Array) -> Array:
            own, doubt = scores(keys)
            weights = np.where(is_seen(keys), np.exp(own - top), 0)
            values = weights * np.where(is_seen(keys), read(2, item, group, keys, column), 0)
            return np.stack([weights, values, abs(values), weights * doubt, abs(values) * doubt])

        sums, *means = total(terms, self.S, rows)
        values, size, doubt, joint = means / np.where(sums == 0, np.nan if self.strict else 1, sums)
        return values, PLAIN_ERROR * (size + (size * doubt + joint) / 64)

    def _is_implied(self, name: str) -> bool:
        same = {"S": self.S == self.T, "G": self.G == self.H}
        return same[name] if name in same else super()._is_implied(name)
