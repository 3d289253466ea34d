"""ONNX's Fourier transforms, as products with tables, and its random numbers."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from rlens_tvm.models import operators as ops
from rlens_tvm.models.frontend.translation import Translator
from rlens_tvm.models.graph.nodes import Node, constant
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import Shape
from rlens_tvm.models.operators import found

LONGEST = 4096  # of a transform; its table grows as the square


def _transform(x: Node, length: int, inverse: int, onesided: int) -> Node:
    """Along the axis before the last, which has a real part and maybe an imaginary one."""
    if ops.fixed([length], "its length")[0] > LONGEST:
        raise Unsupported(f"its length is over {LONGEST:,}")
    half, is_real = length // 2 + 1, inverse and onesided
    x = ops.along(x, -2, 0, half if is_real else length)
    terms, parts = ops.fixed(x.shape[-2:], "the length of its signal")
    turns = np.outer(np.arange(terms), np.arange(half if onesided and not inverse else length))
    table = np.exp((2j if inverse else -2j) * np.pi * (turns % length) / length)
    table = np.stack([table, 1j * table][:parts], 1) / (length if inverse else 1)
    if is_real:  # the upper half of the spectrum mirrors the lower
        table[1 : (length + 1) // 2] *= 2
    table = np.stack([table.real, table.imag][: 2 - is_real], -1).round(15).astype(np.float32)
    rows = ops.reshape(x, [*x.shape[:-2], terms * parts])
    made = ops.matmul(rows, constant(table.reshape(terms * parts, -1)))
    return ops.reshape(made, [*x.shape[:-2], *table.shape[2:]])


def dft(x: Node, length: Any = None, axis: Any = -2, *, inverse: int, onesided: int) -> Node:
    axis = ops.number(axis or 0) % x.rank
    usual = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    made = _transform(ops.move(x, axis, -2), ops.number(length or usual), inverse, onesided)
    return ops.move(made, -2, axis)


def _stft(x: Node, step: Node, window: Any = None, length: Any = None, *, onesided: int) -> Node:
    x, size = x if x.rank == 3 else ops.unsqueeze(x, [2]), ops.number(length or window.shape[0])
    frames = ops.move(ops.WINDOWS(x, axis=1, taps=size, step=ops.number(step), gap=1), -1, -2)
    return _transform(
        ops.affine(frames, window and ops.unsqueeze(window, [1]), None), size, 0, onesided
    )


def _drawn(
    draw: Callable[[Shape, int], Node], shape: Shape, name: str, seed: float, dtype: int
) -> Node:
    """A node's own `seed` picks its stream, and the caller's seed picks the numbers in it."""
    if dtype not in (0, TensorProto.FLOAT):
        raise Unsupported(f"dtype={dtype} is not supported")
    return draw(shape, zlib.crc32(f"{name} {seed}".encode()))


def _normal(
    like: Any = None,
    *,
    name: str,
    mean: float,
    scale: float,
    shape: Shape = (),
    seed: float = 0,
    dtype: int = 0,
) -> Node:
    return _drawn(found.normal, like.shape if like else shape, name, seed, dtype) * scale + mean


def _uniform(
    like: Any = None,
    *,
    name: str,
    low: float,
    high: float,
    shape: Shape = (),
    seed: float = 0,
    dtype: int = 0,
) -> Node:
    return (
        _drawn(found.uniform, like.shape if like else shape, name, seed, dtype) * (high - low) + low
    )


RANDOM: dict[str, Translator] = {
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _normal),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _uniform),
}
TRANSLATORS: dict[str, Translator] = {"DFT": dft, "STFT": _stft, **RANDOM}
