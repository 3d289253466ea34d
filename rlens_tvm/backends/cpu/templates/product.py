"""A workload seen as a batch of matrix products."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from rlens_tvm.backends.cpu.code import Arguments, Code, Index
from rlens_tvm.backends.cpu.templates.moves import Block
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.workload import Workload


class Operand(NamedTuple):
    """Which of the kernel's tensors holds a matrix, and its strides."""

    tensor: int
    item: int
    row: int
    column: int
    dtype: DType  # of its values, which its tensor may hold as bytes

    def block(self, arguments: Arguments, item: Index, row: Index, column: Index) -> Block:
        offset = item * self.item + row * self.row + column * self.column
        start = arguments.tensors[self.tensor] + offset
        return Block(replace(start, dtype=self.dtype), self.row, self.column)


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
    picks: Conv2d | None = None  # if a's rows are only the pixels that its stride meets

    def pixel(self, code: Code, row: Index) -> Index:
        """The one that a row of a picks."""
        w = self.picks
        assert w
        line, x = code.divide(row, w.OW)
        item, y = code.divide(line, w.OH)
        return (item * w.H + y * w.stride[0]) * w.W + x * w.stride[1]

    def output(self, arguments: Arguments, item: Index, row: Index, column: Index) -> Block:
        offset = item * (self.m * self.n) + row * self.n + column
        return Block(arguments.tensors[-1] + offset, self.n)

    def bias(self, arguments: Arguments, row: Index, column: Index) -> Block | None:
        if arguments.bias is None:
            return None
        strides = (1, 0) if self.bias_per_row else (0, 1)
        return Block(Block(arguments.bias, *strides).at(row, column), *strides)


@cache
def as_product(w: Workload) -> Product | None:
    if isinstance(w, Matmul):
        # With an extent of 1 both orders are the same memory; row order is the faster to read.
        a = Operand(0, w.M * w.K, *((1, w.M) if w.ta and w.M > 1 else (w.K, 1)), w.data_dtype)
        b = Operand(1, w.K * w.N, *((1, w.K) if w.tb and w.N > 1 else (w.N, 1)), w.weights_dtype)
        return Product(w.batch, w.M, w.N, w.K, a, b, w.const)
    if not isinstance(w, Conv2d) or (w.R, w.S, w.groups, *w.padded) != (1, 1, 1, w.H, w.W):
        return None
    pixels, picks = w.H * w.W, None if w.is_pointwise else w
    if w.layout == "nhwc" or pixels == 1:
        image, weights = Operand(0, 0, w.C, 1, w.data_dtype), Operand(1, 0, 1, w.C, w.weights_dtype)
        return Product(1, w.N * w.OH * w.OW, w.K, w.C, image, weights, w.const, picks=picks)
    if picks:
        return None
    weights = Operand(1, 0, w.C, 1, w.weights_dtype)
    image = Operand(0, w.C * pixels, pixels, 1, w.data_dtype)
    return Product(w.N, w.K, pixels, w.C, weights, image, False, bias_per_row=True)
