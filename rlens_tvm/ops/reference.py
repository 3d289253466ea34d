"""The independent judge of a kernel: generated inputs, and float64 answers for sampled outputs."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from rlens_tvm.ir.dtypes import Array, DType
from rlens_tvm.ir.tensor import MAX_TENSORS, Tensor
from rlens_tvm.ops.workload import ACCURACY, PLAIN_ERROR, Domain, Operator, Stress, Workload

_SAMPLES = 2048
_PRODUCTS = 4_000_000  # fewer outputs are sampled when each takes many products
_FEWER = 8  # times fewer for each of the stressed inputs
_CHUNK = 250_000
MAX_REDUCTION = 1 << 26  # a longer float32 sum may be so far off that no check could fail it


def input_bits(
    workload: Workload, seed: int, tensor: int, index: Array, stress: Stress = Stress.NONE
) -> Array:
    """Elements of an input by flat index, equal to what native/harness/random.c makes."""
    dtype = workload.tensors[tensor].dtype
    if tensor in workload.given:
        return np.asarray(workload.given[tensor].view(f"u{dtype.nbytes}")[index])
    stream = (seed * MAX_TENSORS + tensor) * 0x9E3779B9 % 2**32
    h = _scrambled(index.astype(np.uint32) + np.uint32(stream))
    if not dtype.is_float:
        bits = (_scrambled(h) if dtype.bits > 32 else h).astype(np.uint64) << 32 | h
        below = workload.bounds[tensor]
        return np.asarray(bits % below if below else bits & 2**dtype.bits - 1)
    domain, size = workload.bounds[tensor], h & (4 << dtype.mantissa) - 1
    sign = np.uint32(domain == Domain.NEGATIVE) if domain else h >> 31
    least = dtype.bias - 4 * (domain != Domain.ABOVE_ONE) << dtype.mantissa
    bits = np.asarray(sign << dtype.bits - 1 | least + size)
    if stress and tensor in workload.stressed(stress):
        return _stressed(bits, dtype, index, stress, workload.stress_period(tensor))
    return bits


def _scrambled(h: Array) -> Array:
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(h ^ h >> 16)


def _stressed(bits: Array, dtype: DType, index: Array, stress: Stress, period: int) -> Array:
    double, reach = 1 << dtype.mantissa, min(20, dtype.bias - 5)  # doublings that the type holds
    is_rare = index % period == period * 2 // 5
    changed = {
        Stress.OUTLIERS: bits + is_rare * (reach * double),
        Stress.NANS: np.where(is_rare, (1 << dtype.bits - 1) - 1, bits),
        Stress.LARGE_MEAN: (dtype.bias + 2) * double + bits % (double // 16),
        Stress.MIXED_SCALES: bits - index // (period // 8 + 1) * 13 % reach * double,
    }
    return np.asarray(changed[stress])


def make_inputs(workload: Workload, seed: int, stress: Stress = Stress.NONE) -> list[Array]:
    inputs = []
    for number, tensor in enumerate(workload.tensors[: workload.roles.index("out")]):
        flat = np.empty(tensor.size, f"u{tensor.dtype.nbytes}")
        for start in range(0, tensor.size, _CHUNK):
            index = np.arange(start, min(start + _CHUNK, tensor.size))
            flat[start : start + _CHUNK] = input_bits(workload, seed, number, index, stress)
        inputs.append(flat.view(tensor.dtype.storage).reshape(tensor.shape))
    return inputs


@dataclass(frozen=True)
class Expected:
    """The right values at some flat positions of the output, for the inputs of one seed."""

    workload: Workload
    seed: int
    positions: Array
    values: Array
    tolerance: Array  # for each, before it is rounded to the output type
    stress: Stress = Stress.NONE
    tensor: int = -1  # which output

    @property
    def output(self) -> Tensor:
        return self.workload.tensors[self.tensor]

    def allowed(self, slack: float) -> Array:
        out = self.output.dtype
        # Kernels flush what is near the least normal float32 to 0.
        least = max(2.0 ** (1 - out.bias - out.mantissa), 1e-36) if out.is_float else 0
        return np.asarray(
            self.tolerance * slack + out.epsilon * np.nan_to_num(np.abs(self.values)) + least
        )

    def mismatch(self, got: Array, slack: float = 1.0) -> str | None:
        """What is wrong with the outputs at `positions`. `slack` widens the tolerance."""
        out = self.output.dtype
        largest = 2.0 ** (out.bias + 1) if out.is_float else np.inf  # stands for an overflow
        ours, want = (x.astype(np.float64).clip(-largest, largest) for x in (got, self.values))
        is_right = (np.abs(ours - want) <= self.allowed(slack)) | np.isnan(ours) & np.isnan(want)
        if not (wrong := np.flatnonzero(~is_right & (self.tolerance != np.inf))).size:
            return None
        at = np.unravel_index(self.positions[wrong[0]], self.output.shape)
        digits = 6 if self.tolerance.any() else 10
        given = f" with {self.stress.name.lower().replace('_', ' ')}" * bool(self.stress)
        return (
            f"{wrong.size} of {got.size} sampled outputs are wrong{given}: "
            f"{self.output.name}{[int(i) for i in at]} is {got[wrong[0]]:.{digits}g}, "
            f"not {self.values[wrong[0]]:.{digits}g}"
        )


def expect(operator: Operator, seed: int, stress: Stress = Stress.NONE) -> Expected:
    """Stressed inputs are judged by the rule on accuracy, and the usual ones more closely."""

    def read(number: int, *index: Array) -> Array:
        _, shape, dtype = operator.tensors[number]
        flat = np.ravel_multi_index(index[-len(shape) :], shape, mode="clip")
        return dtype.decode(input_bits(operator, seed, number, np.asarray(flat), stress))

    positions = sample_positions(operator, seed, _FEWER if stress else 1)
    at = [axis[:, None] for axis in np.unravel_index(positions, operator.tensors[-1].shape)]
    with np.errstate(invalid="ignore"):
        values, tolerance = operator.reference(read, at)
    each = np.broadcast_to(tolerance, values.shape)[:, 0] * (
        ACCURACY / PLAIN_ERROR if stress else 1
    )
    return Expected(operator, seed, positions, values[:, 0], each, stress)


def total(terms: Callable[[Array], Array], count: int, rows: int, join: np.ufunc = np.add) -> Array:
    """A column of sums over `count` terms, which `terms` gives a few at a time for every row."""
    step = max(1, _CHUNK // rows)
    chunks = (np.arange(start, min(start + step, count))[None] for start in range(0, count, step))
    return np.asarray(reduce(join, (join.reduce(terms(c), -1, keepdims=True) for c in chunks)))


def sample_positions(workload: Workload, seed: int, fewer: int = 1) -> Array:
    """Every corner of the output, then points of which half lie on a face, where edge tiles are."""
    shape, random = workload.tensors[-1].shape, np.random.default_rng(seed)
    count = min(_SAMPLES, _PRODUCTS // workload.reduction) // fewer
    if np.prod(shape) <= count:
        return np.arange(np.prod(shape))
    corners = np.array(list(itertools.product(*((0, extent - 1) for extent in shape))))
    if (most := 16 * _PRODUCTS // workload.reduction // fewer) < 64:  # a second or two of work
        corners = corners[
            np.linspace(0, len(corners) - 1, min(len(corners), 2 + most // 2), dtype=int)
        ]
    points = random.integers(0, shape, (max(count, min(64, most // 2)), len(shape)))
    faces = corners[random.integers(0, len(corners), len(points))]
    points = np.where(random.random(points.shape) < 0.7 / len(shape), faces, points)
    return np.unique(np.ravel_multi_index(tuple(np.concatenate([corners, points]).T), shape))
