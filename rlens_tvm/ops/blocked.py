"""A product with fixed weights of 4 or 8 bits, which have a scale for each block of terms."""

from dataclasses import dataclass

import numpy as np

from rlens_tvm.ir.dtypes import FLOAT16, FLOAT32, UINT8, Array
from rlens_tvm.ir.spec import flag
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.reference import total
from rlens_tvm.ops.workload import PLAIN_ERROR, Operator, Reader, Stress, key
from rlens_tvm.support.errors import InputError

BLOCKS = 16, 32, 64, 128, 256
LONGEST = 1 << 15  # of K: the blocks' sums are added in one chain
STEPS = 127  # to the largest value in a block of A, when it is rounded


@dataclass(frozen=True)
class Blocked(Operator):
    """A weight is (q - zero) * scale. B has a row of q's for each output, low bits first."""

    kind, const = "blocked", True

    M: int
    N: int
    K: int
    bits: int = 4
    block: int = 32
    zeros: bool = key(flag, False)  # without them, the middle of the range stands for 0
    half: bool = key(flag, False)  # the scales are float16
    round_a: bool = key(flag, False)  # each block of A may be rounded to int8
    cold: bool = key(flag, False)

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise InputError(f"bits is 4 or 8, not {self.bits}")
        if self.block not in BLOCKS or self.K % self.block:
            raise InputError(f"block must be one of {BLOCKS} and divide K, not {self.block}")
        if self.K > LONGEST:
            raise InputError(f"K is limited to {LONGEST:,}, not {self.K:,}")

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        by_block = self.N, self.K // self.block
        return (
            Tensor("A", (self.M, self.K), FLOAT32),
            Tensor("B", (self.N, self.K * self.bits // 8), UINT8),
            Tensor("scales", by_block, FLOAT16 if self.half else FLOAT32),
            *[Tensor("zeros", by_block, UINT8)] * self.zeros,
            Tensor("out", (self.M, self.N), FLOAT32),
        )

    @property
    def packed_inputs(self) -> tuple[int, ...]:
        return tuple(range(1, 3 + self.zeros))

    @property
    def reduction(self) -> int:
        return self.K

    @property
    def flops(self) -> int:
        return 2 * self.M * self.N * self.K

    def stressed(self, stress: Stress) -> tuple[int, ...]:
        return (0,)

    def reference(self, read: Reader, at: list[Array]) -> tuple[Array, Array]:
        (row, column), each = at, 8 // self.bits

        def terms(blocks: Array) -> Array:
            k = blocks * self.block + np.arange(self.block)[:, None, None]
            q = read(1, column, k // each) // 2 ** (k % each * self.bits) % 2**self.bits
            zero = read(3, column, blocks) if self.zeros else 2 ** (self.bits - 1)
            a, b = read(0, row, k), (q - zero) * read(2, column, blocks)
            doubt = abs(a).max(0) / (2 * STEPS) * abs(b).sum(0) * self.round_a
            return np.stack([(a * b).sum(0), PLAIN_ERROR * abs(a * b).sum(0) + doubt])

        sums, allowed = total(terms, self.K // self.block, len(row) * self.block)
        return sums, allowed
