"""What matmul and conv2d share: sums of data times weights, then bias, residual and activation."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from rlens_tvm.ir.dtypes import FLOAT32, KERNEL_DTYPES, Array, DType
from rlens_tvm.ir.spec import choice, flag
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.reference import total
from rlens_tvm.ops.workload import Operator, Reader, key

_DTYPE = choice({spelling: dtype for dtype in KERNEL_DTYPES for spelling in dtype.spellings})
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
}


@dataclass(frozen=True, kw_only=True)
class WeightedSum(Operator):
    """Its tensors are the data, the weights, any bias, any residual and the output."""

    dtype: DType = key(_DTYPE, FLOAT32)
    out: DType = key(_DTYPE, FLOAT32)
    bias: bool = key(flag, False)
    residual: bool = key(flag, False)
    act: str = key(choice({name: name for name in _ACTIVATIONS}), "none")
    const: bool = key(flag, False)
    cold: bool = key(flag, False)

    @classmethod
    def from_keys(cls, given: dict[str, str]) -> Self:
        return super().from_keys({**given, "out": given.get("out", given.get("dtype", FLOAT32))})

    @property
    def channel_axis(self) -> int:
        """The output's axis that the bias runs along."""
        return -1

    @abstractmethod
    def products(self, read: Reader, at: list[Array], terms: Array) -> Array:
        """A row of those terms for each sampled output."""

    @property
    def flops(self) -> int:
        return 2 * self.tensors[-1].size * self.reduction

    @property
    def is_standard(self) -> bool:
        return not (self.residual or self.cold or self.act == "relu6")

    def reference(self, read: Reader, at: list[Array]) -> tuple[Array, float]:
        values = total(lambda terms: self.products(read, at, terms), self.reduction, len(at[0]))
        if self.bias:
            values += read(2, at[self.channel_axis])
        if self.residual:
            values += read(len(self.tensors) - 2, *at)
        # Summing n terms below 1 in float32 errs by about n * eps / 10; a lost term is about 1/8.
        return _ACTIVATIONS[self.act](values), 2 * FLOAT32.epsilon * (self.reduction + 8)

    def _arguments(self, data: Tensor, weights: Tensor, out: Tensor) -> tuple[Tensor, ...]:
        bias = Tensor("bias", (out.shape[self.channel_axis],), self.dtype)
        residual = out._replace(name="residual")
        return data, weights, *[bias] * self.bias, *[residual] * self.residual, out

    def _is_implied(self, name: str) -> bool:
        return self.out == self.dtype if name == "out" else super()._is_implied(name)
