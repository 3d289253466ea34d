"""Softmax along rows, or its gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from rlens_tvm.ir.dtypes import FLOAT32, Array
from rlens_tvm.ir.spec import flag
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.reference import total
from rlens_tvm.ops.workload import PLAIN_ERROR, Operator, Reader, Stress, key


@dataclass(frozen=True)
class Softmax(Operator):
    kind = "softmax"

    M: int
    N: int
    backward: bool = key(flag, False)  # from the softmax and its gradient, that of its input

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        inputs = ("softmax", "gradient") if self.backward else ("input",)
        return tuple(Tensor(name, (self.M, self.N), FLOAT32) for name in (*inputs, "out"))

    @property
    def reduction(self) -> int:
        return self.N

    @property
    def flops(self) -> int:
        # Multiply, add, subtract and multiply; or compare, subtract, exponentiate, add and scale.
        return (4 if self.backward else 5) * self.M * self.N

    @property
    def is_standard(self) -> bool:
        return True

    def stressed(self, stress: Stress) -> tuple[int, ...]:
        return (int(self.backward),)

    def reference(self, read: Reader, at: list[Array]) -> tuple[Array, Array]:
        def over_rows(terms: Callable[..., Array], join: np.ufunc = np.add) -> Array:
            return total(lambda columns: terms(rows[:, None], columns), self.N, len(rows), join)

        def weighted(*index: Array) -> Array:
            return np.asarray(read(0, *index) * read(1, *index))

        rows, spread = np.unique(at[0].ravel(), return_inverse=True)  # one sum for each row
        error, own = PLAIN_ERROR * (1 + math.sqrt(self.N) / 256), read(0, *at)
        if self.backward:
            sums, sizes = over_rows(weighted), over_rows(lambda *index: np.abs(weighted(*index)))
            size = np.abs(own) * (np.abs(read(1, *at)) + sizes[spread])
            return own * (read(1, *at) - sums[spread]), error * size
        top = over_rows(partial(read, 0), np.maximum)
        sums = over_rows(lambda *index: np.exp(read(0, *index) - top))
        values = np.exp(own - top[spread]) / sums[spread]
        return values, error * values
