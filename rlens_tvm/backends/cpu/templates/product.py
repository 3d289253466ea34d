"""A workload seen as a batch of matrix products."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from rlens_tvm.backends.cpu.templates.moves import Block
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.workload import Workload

if TYPE_CHECKING:
    from rlens_tvm.backends.cpu.code import Arguments, Index


class Operand(NamedTuple):
    """Which of the kernel's tensors holds a matrix, and its strides."""

    tensor: int
    item: int
    row: int
    column: int

    def block(self, arguments: Arguments, item: Index, row: Index, column: Index) -> Block:
        offset = item * self.item + row * self.row + column * self.column
        return Block(arguments.tensors[self.tensor] + offset, self.row, self.column)


class Product(NamedTuple):
    """out[item] = a[item] @ b[item], with a of m by k and b of k by n."""

    batch: int
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    b_fixed: bool
    bias_per_row: bool = False

    def output(self, arguments: Arguments, item: Index, row: Index, column: Index) -> Block:
        return Operand(-1, self.m * self.n, self.n, 1).block(arguments, item, row, column)

    def bias(self, arguments: Arguments, row: Index, column: Index) -> Block | None:
        if arguments.bias is None:
            return None
        strides = (1, 0) if self.bias_per_row else (0, 1)
        return Operand(2, 0, *strides).block(arguments, 0, row, column)


@cache
def as_product(w: Workload) -> Product | None:
    if isinstance(w, Matmul):
        # With an extent of 1 both orders are the same memory; row order is the faster to read.
        a = Operand(0, w.M * w.K, *((1, w.M) if w.ta and w.M > 1 else (w.K, 1)))
        b = Operand(1, w.K * w.N, *((1, w.K) if w.tb and w.N > 1 else (w.N, 1)))
        return Product(w.batch, w.M, w.N, w.K, a, b, w.const)
    if not (isinstance(w, Conv2d) and w.is_pointwise and w.groups == 1):
        return None
    pixels = w.H * w.W
    if w.layout == "nhwc" or pixels == 1:
        image, weights = Operand(0, 0, w.C, 1), Operand(1, 0, 1, w.C)
        return Product(1, w.N * pixels, w.K, w.C, image, weights, w.const)
    weights, image = Operand(1, 0, w.C, 1), Operand(0, w.C * pixels, pixels, 1)
    return Product(w.N, w.K, pixels, w.C, weights, image, False, bias_per_row=True)
