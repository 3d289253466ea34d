"""A matmul or a convolution as products out[m, n] = sum of a[m, k] * b[n, k].

A convolution's patches are never written out: each element is found in the image when it is needed.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from rlens_tvm.backends.cuda.grid import Grid
from rlens_tvm.backends.statements import Index
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.gpu import VECTOR_BYTES
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul

# From an item, a row and a column to an offset, and whether that lies outside any padding.
Locate = Callable[[Grid, Index, Index, Index], tuple[Index, Any]]


class Matrix(NamedTuple):
    """An operand has the sum along its columns."""

    tensor: int
    rows: int
    by_rows: bool  # whether neighbours in memory share a row
    run: int  # such neighbours come in aligned runs of this many
    locate: Locate
    gathered: bool = False


class Product(NamedTuple):
    items: int
    k: int
    a: Matrix
    b: Matrix
    out: Matrix
    channel: Callable[[Index, Index, Index], Index]  # of an item, a row and a column


def _plain(tensor: int, rows: int, columns: int, by_rows: bool = True) -> Matrix:
    def locate(grid: Grid, item: Index, row: Index, column: Index) -> tuple[Index, Any]:
        spot = row * columns + column if by_rows else column * rows + row
        return item * (rows * columns) + spot, True

    return Matrix(tensor, rows, by_rows, columns if by_rows else rows, locate)


def reorders_weights(w: Matmul | Conv2d) -> bool:
    """Channels-last images want weights as [K, R, S, C], so that both have runs of channels."""
    return isinstance(w, Conv2d) and w.layout == "nhwc" and w.R * w.S > 1 and w.groups < w.C


@cache
def as_product(w: Matmul | Conv2d, transposed: bool = False) -> Product:
    """A matmul's weights may have been `transposed` to [N, K] beforehand."""
    if isinstance(w, Conv2d):
        return _channels_last(w) if w.layout == "nhwc" else _channels_first(w)
    a, b = _plain(0, w.M, w.K, not w.ta), _plain(1, w.N, w.K, w.tb or transposed)
    return Product(w.batch, w.K, a, b, _plain(-1, w.M, w.N), lambda item, m, n: n)


def _source(w: Conv2d, grid: Grid, pixel: Index, tap: Index) -> tuple[Index, Index, Any]:
    """The image that an output pixel's tap reads, the pixel there, and whether there is one."""
    image, spot = grid.divide(pixel, w.OH * w.OW) if w.N > 1 else (0, pixel)
    outputs, taps = grid.divide(spot, w.OW), grid.divide(tap, w.S)
    y, x = (
        grid.let(outputs[axis] * w.stride[axis] + taps[axis] * w.dilation[axis] - w.pad[axis])
        for axis in (0, 1)
    )
    sides = zip((y, x), (w.H, w.W), w.padded, strict=True)
    padded = [(at, size) for at, size, with_padding in sides if with_padding > size]
    return image, y * w.W + x, grid.all(*(grid.all(at >= 0, at < size) for at, size in padded))


def _channels_last(w: Conv2d) -> Product:
    pixels, channels, filters = w.N * w.OH * w.OW, w.C // w.groups, w.K // w.groups

    def patches(grid: Grid, group: Index, pixel: Index, k: Index) -> tuple[Index, Any]:
        tap, channel = grid.divide(k, channels) if w.R * w.S > 1 else (0, k)
        image, spot, inside = _source(w, grid, pixel, tap)
        return (image * (w.H * w.W) + spot) * w.C + group * channels + channel, inside

    def out(grid: Grid, group: Index, pixel: Index, n: Index) -> tuple[Index, Any]:
        return pixel * w.K + group * filters + n, True

    return Product(
        w.groups,
        w.reduction,
        Matrix(0, pixels, True, channels, patches, gathered=True),
        _plain(1, filters, w.reduction),
        Matrix(-1, pixels, True, filters, out),
        lambda group, m, n: group * filters + n,
    )


def _channels_first(w: Conv2d) -> Product:
    area, channels, filters = w.OH * w.OW, w.C // w.groups, w.K // w.groups

    def patches(grid: Grid, group: Index, pixel: Index, k: Index) -> tuple[Index, Any]:
        channel, tap = grid.divide(k, w.R * w.S)
        image, spot, inside = _source(w, grid, pixel, tap)
        return (image * w.C + group * channels + channel) * (w.H * w.W) + spot, inside

    def out(grid: Grid, group: Index, m: Index, pixel: Index) -> tuple[Index, Any]:
        image, spot = grid.divide(pixel, area) if w.N > 1 else (0, pixel)
        return (image * w.K + group * filters + m) * area + spot, True

    return Product(
        w.groups,
        w.reduction,
        _plain(1, filters, w.reduction),
        Matrix(0, w.N * area, False, area if w.is_pointwise else 1, patches, gathered=True),
        Matrix(-1, filters, True, area, out),
        lambda group, m, n: group * filters + m,
    )


def within(index: Index, total: int, step: int) -> Any:
    """No test is written where whole steps cover the total."""
    return total % step == 0 or index < total


def vector_width(matrix: Matrix, extent: int, dtype: DType) -> int:
    """The longest vector for a piece of the matrix that has `extent` along its runs."""
    return math.gcd(matrix.run, extent, VECTOR_BYTES // dtype.nbytes)
