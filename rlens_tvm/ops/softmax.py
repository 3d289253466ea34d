"""Softmax along rows, or its gradient."""

import math
from dataclasses import dataclass

import numpy as np

from rlens_tvm.ir.dtypes import FLOAT32, Array
from rlens_tvm.ir.spec import flag
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.reference import total
from rlens_tvm.ops.workload import PLAIN_ERROR, Operator, Reader, Stress, key


@dataclass(frozen=True)
class Softmax(Operator):
    kind = "softmax"
    is_standard = True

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

    def stressed(self, stress: Stress) -> tuple[int, ...]:
        return (int(self.backward),)

    def reference(self, read: Reader, at: list[Array]) -> tuple[Array, Array]:
        def weighted(columns: Array) -> Array:
            products = read(0, rows[:, None], columns) * read(1, rows[:, None], columns)
            return np.stack([products, np.abs(products)])

        def log_sum(columns: Array) -> Array:
            top = (x := read(0, rows[:, None], columns)).max(1, keepdims=True)
            return np.asarray(top + np.log(np.exp(x - top).sum(1, keepdims=True)))

        rows, spread = np.unique(at[0].ravel(), return_inverse=True)  # one sum for each row
        error, own = PLAIN_ERROR * (1 + math.sqrt(self.N) / 256), read(0, *at)
        if self.backward:
            gradient, (sums, sizes) = read(1, *at), total(weighted, self.N, len(rows))[:, spread]
            return own * (gradient - sums), error * np.abs(own) * (np.abs(gradient) + sizes)
        values = np.exp(own - total(log_sum, self.N, len(rows), np.logaddexp)[spread])
        return values, error * values
