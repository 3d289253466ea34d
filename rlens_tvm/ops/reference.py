"""The independent judge of a kernel: generated inputs, and float64 answers for sampled outputs."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.tensor import MAX_TENSORS
from rlens_tvm.ops.workload import Operator, Workload

_SAMPLES = 2048
_PRODUCTS = 4_000_000  # fewer outputs are sampled when each takes many products
_CHUNK = 250_000
MAX_REDUCTION = 1 << 26  # a longer float32 sum may be so far off that no check could fail it


def input_bits(workload: Workload, seed: int, tensor: int, index: Array) -> Array:
    """Elements of an input by flat index, equal to what native/harness/child.c makes."""
    dtype = workload.tensors[tensor].dtype
    if tensor in workload.given:
        return np.asarray(workload.given[tensor].view(f"u{dtype.nbytes}")[index])
    stream = (seed * MAX_TENSORS + tensor) * 0x9E3779B9 % 2**32
    h = index.astype(np.uint32) + np.uint32(stream)
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
    h ^= h >> 16
    if not dtype.is_float:
        below = workload.bounds[tensor] or 1 << dtype.bits
        return np.asarray((h.astype(np.uint64) << 32 | h) % below)
    sign, size = h >> 31 << dtype.bits - 1, h & (4 << dtype.mantissa) - 1
    return np.asarray(sign | (dtype.bias - 4 << dtype.mantissa) + size)


def make_inputs(workload: Workload, seed: int) -> list[Array]:
    inputs = []
    for number, tensor in enumerate(workload.tensors[:-1]):
        flat = np.empty(tensor.size, f"u{tensor.dtype.nbytes}")
        for start in range(0, tensor.size, _CHUNK):
            index = np.arange(start, min(start + _CHUNK, tensor.size))
            flat[start : start + _CHUNK] = input_bits(workload, seed, number, index)
        inputs.append(flat.view(tensor.dtype.storage).reshape(tensor.shape))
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
        rounding = self.workload.tensors[-1].dtype.epsilon * np.abs(self.values)
        return np.asarray(self.tolerance * slack + rounding)

    def mismatch(self, got: Array, slack: float = 1.0) -> str | None:
        """What is wrong with the outputs at `positions`. `slack` widens the tolerance."""
        errors = np.abs(got.astype(np.float64) - self.values)
        wrong = np.flatnonzero(~(errors <= self.allowed(slack)))
        if not wrong.size:
            return None
        at = np.unravel_index(self.positions[wrong[0]], self.workload.tensors[-1].shape)
        digits = 6 if self.tolerance else 10
        return (
            f"{wrong.size} of {got.size} sampled outputs are wrong: out{[int(i) for i in at]} is "
            f"{got[wrong[0]]:.{digits}g}, not {self.values[wrong[0]]:.{digits}g}"
        )


def expect(operator: Operator, seed: int) -> Expected:
    def read(number: int, *index: Array) -> Array:
        _, shape, dtype = operator.tensors[number]
        flat = np.ravel_multi_index(index[-len(shape) :], shape, mode="clip")
        return dtype.decode(input_bits(operator, seed, number, np.asarray(flat)))

    positions = sample_positions(operator, seed)
    at = [axis[:, None] for axis in np.unravel_index(positions, operator.tensors[-1].shape)]
    values, tolerance = operator.reference(read, at)
    return Expected(operator, seed, positions, values[:, 0], tolerance)


def total(terms: Callable[[Array], Array], count: int, rows: int) -> Array:
    """A column of sums over `count` terms, which `terms` gives a few at a time for every row."""
    step = max(1, _CHUNK // rows)
    chunks = (np.arange(start, min(start + step, count))[None] for start in range(0, count, step))
    return np.asarray(sum(terms(chunk).sum(1, keepdims=True) for chunk in chunks))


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
