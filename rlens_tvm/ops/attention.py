"""softmax(q kᵀ / √D) v, for H heads of T queries over G heads of S keys."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from rlens_tvm.ir.dtypes import FLOAT32, Array
from rlens_tvm.ir.spec import flag
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.reference import total
from rlens_tvm.ops.workload import Operator, Reader, key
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
    causal: bool = key(flag, False)
    mask: bool = key(flag, False)

    def __post_init__(self) -> None:
        fill = partial(object.__setattr__, self)
        fill("S", self.S or self.T)
        fill("G", self.G or self.H)
        if self.D > WIDEST_HEAD:
            raise InputError(f"D is limited to {WIDEST_HEAD}, not {self.D}")
        if self.H % self.G:
            raise InputError(f"G={self.G} does not divide H={self.H}")

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        queries, keys = (self.B, self.H, self.T, self.D), (self.B, self.G, self.S, self.D)
        mask = {"mask": (self.B, 1, self.T, self.S)} if self.mask else {}
        shapes = {"q": queries, "k": keys, "v": keys, **mask, "out": queries}
        return tuple(Tensor(name, shape, FLOAT32) for name, shape in shapes.items())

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
        return True

    def reference(self, read: Reader, at: list[Array]) -> tuple[Array, float]:
        item, head, query, column = at
        group, along = head // self.sharing, np.arange(self.D)[:, None, None]
        q = read(0, item, head, query, along) / math.sqrt(self.D)

        def terms(keys: Array) -> Array:
            scores = (q * read(1, item, group, keys, along)).sum(0)
            if self.mask:
                scores += read(3, item, 0 * item, query, keys)
            weights = np.exp(scores) * (keys <= query + self.S - self.T if self.causal else 1)
            return np.concatenate([weights * read(2, item, group, keys, column), weights])

        weighted, sums = np.split(total(terms, self.S, len(item) * self.D), 2)
        # A query that sees no key gives 0.
        return weighted / np.where(sums, sums, 1), FLOAT32.epsilon * (16 + math.sqrt(self.D))

    def _is_implied(self, name: str) -> bool:
        same = {"S": self.S == self.T, "G": self.G == self.H}
        return same[name] if name in same else super()._is_implied(name)
