"""The independent judge of a kernel: generated inputs, and float64 answers for sampled outputs."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlens_tvm.ops.workload import MAX_TENSORS, Conv2d, Matmul, Softmax, Workload

Array = NDArray[Any]
_Reader = Callable[..., Array]

_SAMPLES = 2048
_PRODUCTS = 4_000_000  # fewer outputs are sampled when each takes many products
_CHUNK = 250_000
MAX_REDUCTION = 1 << 26  # a longer float32 sum may be so far off that no check could fail it


def input_values(seed: int, tensor: int, dtype: str, index: Array) -> Array:
    """Elements of an input by flat index, equal to what native/harness/child.c makes."""
    stream = (seed * MAX_TENSORS + tensor) * 0x9E3779B9 % 2**32
    h = index.astype(np.uint32) + np.uint32(stream)
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
    h ^= h >> 16
    bits: Array
    if dtype == "float16":
        bits = ((h >> 16 & 0x8000) | ((11 << 10) + (h & 0xFFF))).astype(np.uint16)
    else:
        bits = (h & np.uint32(0x80000000)) | ((123 << 23) + (h & 0x1FFFFFF))
    return bits.view(dtype)


def make_inputs(workload: Workload, seed: int) -> list[Array]:
    inputs = []
    for number, tensor in enumerate(workload.tensors[:-1]):
        flat = np.empty(tensor.size, tensor.dtype)
        for start in range(0, tensor.size, _CHUNK):
            index = np.arange(start, min(start + _CHUNK, tensor.size))
            flat[start : start + _CHUNK] = input_values(seed, number, tensor.dtype, index)
        inputs.append(flat.reshape(tensor.shape))
    return inputs


@dataclass(frozen=True)
class Expected:
    """The right values at some flat positions of the output, for the inputs of one seed."""

    workload: Workload
    seed: int
    positions: Array
    values: Array
    tolerance: float  # absolute, before rounding to the output type

    def allowed(self, slack: float) -> Array:
        rounding = float(np.finfo(self.workload.out).eps) * np.abs(self.values)
        return np.asarray(self.tolerance * slack + rounding)

    def mismatch(self, got: Array, slack: float = 1.0) -> str | None:
        """What is wrong with the outputs at `positions`. `slack` widens the tolerance."""
        errors = np.abs(got.astype(np.float64) - self.values)
        wrong = np.flatnonzero(~(errors <= self.allowed(slack)))
        if not wrong.size:
            return None
        at = np.unravel_index(self.positions[wrong[0]], self.workload.tensors[-1].shape)
        return (
            f"{wrong.size} of {got.size} sampled outputs are wrong: out{[int(i) for i in at]} is "
            f"{got[wrong[0]]:.6g}, not {self.values[wrong[0]]:.6g}"
        )


def expect(workload: Workload, seed: int) -> Expected:
    tensors = workload.tensors

    def read(number: int, *index: Array) -> Array:
        tensor = tensors[number]
        flat = np.ravel_multi_index(index[-len(tensor.shape) :], tensor.shape, mode="clip")
        return input_values(seed, number, tensor.dtype, np.asarray(flat)).astype(np.float64)

    positions = sample_positions(workload, seed)
    at = [axis[:, None] for axis in np.unravel_index(positions, tensors[-1].shape)]
    # The outputs in one row of a softmax share their sum.
    shared = at[0] if isinstance(workload, Softmax) else positions
    _, first, spread = np.unique(shared.ravel(), return_index=True, return_inverse=True)
    values, step = np.zeros(len(first)), max(1, _CHUNK // len(first))
    for start in range(0, workload.reduction, step):
        terms = np.arange(start, min(start + step, workload.reduction))[None, :]
        values += _products(workload, read, [axis[first] for axis in at], terms).sum(axis=1)
    values = values[spread]
    if isinstance(workload, Softmax) and workload.backward:
        values = read(0, *at)[:, 0] * (read(1, *at)[:, 0] - values)
    elif isinstance(workload, Softmax):
        values = np.exp(read(0, *at))[:, 0] / values
        relative = float(np.finfo(np.float32).eps) * (16 + workload.N / 16)
        return Expected(workload, seed, positions, values, relative * values.max())
    if workload.bias:
        channel = 1 if isinstance(workload, Conv2d) and workload.layout == "nchw" else -1
        values += read(2, at[channel])[:, 0]
    if workload.residual:
        values += read(len(tensors) - 2, *at)[:, 0]
    # Summing n terms below 1 in float32 errs by about n * eps / 10; a lost term is about 1/8.
    tolerance = 2 * float(np.finfo(np.float32).eps) * (workload.reduction + 8)
    return Expected(workload, seed, positions, _activate(values, workload.act), tolerance)


def sample_positions(workload: Workload, seed: int) -> Array:
    """Every corner of the output, then points of which half lie on a face, where edge tiles are."""
    shape, random = workload.tensors[-1].shape, np.random.default_rng(seed)
    count = min(_SAMPLES, _PRODUCTS // workload.reduction)
    if np.prod(shape) <= count:
        return np.arange(np.prod(shape))
    corners = np.array(list(itertools.product(*((0, extent - 1) for extent in shape))))
    if (most := 16 * _PRODUCTS // workload.reduction) < 64:  # a second or two of work
        corners = corners[
            np.linspace(0, len(corners) - 1, min(len(corners), 2 + most // 2), dtype=int)
        ]
    points = random.integers(0, shape, (max(count, min(64, most // 2)), len(shape)))
    faces = corners[random.integers(0, len(corners), len(points))]
    points = np.where(random.random(points.shape) < 0.7 / len(shape), faces, points)
    return np.unique(np.ravel_multi_index(tuple(np.concatenate([corners, points]).T), shape))


def _products(w: Workload, read: _Reader, at: list[Array], terms: Array) -> Array:
    """One row of terms for each sampled output."""
    if isinstance(w, Softmax):
        first = read(0, at[0], terms)
        return np.asarray(first * read(1, at[0], terms) if w.backward else np.exp(first))
    if isinstance(w, Matmul):
        batch, row, column = at[0], at[-2], at[-1]
        a = read(0, batch, *((terms, row) if w.ta else (row, terms)))
        b = read(1, batch, *((column, terms) if w.tb else (terms, column)))
        return np.asarray(a * b)
    assert isinstance(w, Conv2d)
    n, k, oh, ow = at if w.layout == "nchw" else (at[0], at[3], at[1], at[2])
    per_group = w.C // w.groups
    c, r, s = np.unravel_index(terms[0], (per_group, w.R, w.S))
    channel = k // (w.K // w.groups) * per_group + c
    y = oh * w.stride[0] + r * w.dilation[0] - w.pad[0]
    x = ow * w.stride[1] + s * w.dilation[1] - w.pad[1]
    inside = (y >= 0) & (y < w.H) & (x >= 0) & (x < w.W)
    data = read(0, *((n, channel, y, x) if w.layout == "nchw" else (n, y, x, channel)))
    return np.asarray(data * inside * read(1, k, c, r, s))


def _activate(values: Array, act: str) -> Array:
    if act == "gelu":
        return np.array([x * math.erfc(-x / math.sqrt(2)) / 2 for x in values])
    return values if act == "none" else np.clip(values, 0, 6 if act == "relu6" else None)
