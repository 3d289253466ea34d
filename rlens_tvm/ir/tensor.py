"""The arrays that a kernel takes."""

import math
from typing import Any, Literal, NamedTuple

from rlens_tvm.ir.dtypes import DType

Role = Literal["in", "out", "inout"]
MAX_TENSORS, MAX_RANK = 16, 8  # as in native/
MOST_SIZES = 3  # that a kernel in a model reads as it runs
FUNCTION_ALIGNMENT = 64  # of the arrays that a C function is given


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: DType

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Tensor":
        name, shape, dtype = fields
        return cls(name, tuple(shape), DType(dtype))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.nbytes
