"""C[M,N] = A[M,K] @ B[K,N], perhaps in a batch."""

from dataclasses import dataclass

from rlens_tvm.ir.dtypes import INT4, Array
from rlens_tvm.ir.spec import flag
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.ops.workload import Reader, key
from rlens_tvm.support.errors import InputError


@dataclass(frozen=True)
class Matmul(WeightedSum):
    kind = "matmul"

    M: int
    N: int
    K: int
    batch: int = 1
    ta: bool = key(flag, False)
    tb: bool = key(flag, False)

    def __post_init__(self) -> None:
        if self.b == INT4 and (self.tb or self.N % 2):
            raise InputError("b=int4 needs an even N, and B as [K,N]")
        super().__post_init__()

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        lead = (self.batch,) if self.batch > 1 else ()
        a = (self.K, self.M) if self.ta else (self.M, self.K)
        b = (self.N, self.K) if self.tb else (self.K, self.N)
        return self._arguments(
            Tensor("A", lead + a, self.data_dtype),
            Tensor("B", lead + b, self.weights_dtype),
            Tensor("out", (*lead, self.M, self.N), self.out),
        )

    @property
    def reduction(self) -> int:
        return self.K

    def factors(self, read: Reader, at: list[Array], terms: Array) -> tuple[Array, Array]:
        batch, row, column = at[0], at[-2], at[-1]
        a = read(0, batch, *((terms, row) if self.ta else (row, terms)))
        b = read(1, batch, *((column, terms) if self.tb else (terms, column)))
        return a, b
