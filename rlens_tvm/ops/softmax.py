"""Softmax along rows, or its gradient."""

from dataclasses import dataclass

import numpy as np

from rlens_tvm.ir.dtypes import FLOAT32, Array
from rlens_tvm.ir.spec import flag
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.reference import total
from rlens_tvm.ops.workload import Operator, Reader, key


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

    def reference(self, read: Reader, at: list[Array]) -> tuple[Array, float]:
        def terms(columns: Array) -> Array:
            first = read(0, rows[:, None], columns)
            return np.asarray(
                first * read(1, rows[:, None], columns) if self.backward else np.exp(first)
            )

        rows, spread = np.unique(at[0].ravel(), return_inverse=True)  # one sum for each row
        sums = total(terms, self.N, len(rows))[spread]
        if self.backward:
            return read(0, *at) * (read(1, *at) - sums), 2 * FLOAT32.epsilon * (self.N + 8)
        values = np.exp(read(0, *at)) / sums
        return values, FLOAT32.epsilon * (16 + self.N / 16) * values.max()
