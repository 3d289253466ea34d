"""What matmul and conv2d share: sums of data times weights, then bias, residual and activation."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from rlens_tvm.ir.dtypes import (
    FLOAT32,
    FLOAT_DTYPES,
    INT4,
    INT8,
    INT32,
    SPELLINGS,
    UINT8,
    Array,
    DType,
)
from rlens_tvm.ir.spec import choice, flag
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.reference import total
from rlens_tvm.ops.workload import PLAIN_ERROR, Operator, Reader, Stress, key
from rlens_tvm.support.errors import InputError

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}
_ZERO_POINTS = "zero_a", "zero_b", "zero_out"
CLIPPED = 64  # two such weights times any data fit in 16 bits


def _one_of(*dtypes: DType) -> Callable[[str, str], object]:
    return choice({spelling: dtype for dtype in dtypes for spelling in dtype.spellings})


@dataclass(frozen=True, kw_only=True)
class WeightedSum(Operator):
    """Its tensors are the data, the weights, those that its keys ask for, and the output."""

    dtype: DType = key(_one_of(*FLOAT_DTYPES, INT8), FLOAT32)
    a: DType | None = key(_one_of(INT8, UINT8), None)  # the data's type, if it is not `dtype`
    b: DType | None = key(_one_of(*FLOAT_DTYPES, INT8, INT4), None)  # and the weights'
    out: DType = key(_one_of(*FLOAT_DTYPES, INT32, INT8, UINT8), FLOAT32)
    bias: bool = key(flag, False)
    zero_a: bool = key(flag, False)
    zero_b: bool = key(flag, False)
    zero_out: bool = key(flag, False)
    clip_b: bool = key(flag, False)  # weights count as no further than CLIPPED from 0
    residual: bool = key(flag, False)
    act: str = key(choice({name: name for name in _ACTIVATIONS}), "none")
    const: bool = key(flag, False)
    cold: bool = key(flag, False)

    @classmethod
    def from_keys(cls, given: dict[str, str]) -> Self:
        dtype = SPELLINGS.get(given.get("dtype", FLOAT32), FLOAT32)
        implied = ("a", "b") if dtype == INT8 else ("b",)
        given = {k: v for k, v in given.items() if k not in implied or SPELLINGS.get(v) != dtype}
        return super().from_keys({**given, "out": given.get("out", _usual_out(dtype))})

    def __post_init__(self) -> None:
        if self.b and self.b.is_float == self.is_quantized:
            raise InputError(f"b={self.b} cannot go with dtype={self.dtype}")
        if not self.is_quantized:
            for name in filter(partial(getattr, self), ("a", "clip_b", *_ZERO_POINTS)):
                raise InputError(f"{name} needs dtype=int8")
            if not self.out.is_float:
                raise InputError(f"out={self.out} needs dtype=int8")
            return
        if self.out.is_narrow:
            raise InputError(
                f"with dtype=int8, out is int32, float32, int8 or uint8: not {self.out}"
            )
        if self.zero_out and not self.requantizes:
            raise InputError("zero_out needs out=int8 or out=uint8")
        if self.residual and self.requantizes:
            raise InputError("with dtype=int8, residual needs out=int32 or out=float32")
        if self.act not in ("none", "relu") and self.out != FLOAT32:
            raise InputError(f"with dtype=int8, act={self.act} needs out=float32")
        largest = (255 if self.a or self.zero_a else 128) * (255 if self.zero_b else 128)
        if self.reduction > (most := (2**31 - 1) // largest):
            raise InputError(f"a sum of {self.reduction:,} terms may overflow int32; {most:,} fit")

    @property
    def channel_axis(self) -> int:
        """The output's axis that the bias runs along."""
        return -1

    @abstractmethod
    def factors(self, read: Reader, at: list[Array], terms: Array) -> tuple[Array, Array]:
        """The data and the weights in those terms, a row for each sampled output."""

    @property
    def flops(self) -> int:
        return 2 * self.tensors[-1].size * self.reduction

    @property
    def is_standard(self) -> bool:
        if self.b:
            return False
        if self.is_quantized:
            return len(self.tensors) == 3 and self.act == "none" and not (self.cold or self.clip_b)
        return not (self.residual or self.cold or self.act == "relu6")

    @property
    def is_quantized(self) -> bool:
        return self.dtype == INT8

    @property
    def largest_sum(self) -> int:
        """Of a quantized one's products."""
        weight = (CLIPPED if self.clip_b else 128) + 128 * self.zero_b
        return self.reduction * (255 if self.a or self.zero_a else 128) * weight

    @property
    def requantizes(self) -> bool:
        return self.out.bits == 8

    @property
    def data_dtype(self) -> DType:
        return self.a or self.dtype

    @property
    def weights_dtype(self) -> DType:
        return self.b or self.dtype

    @property
    def bounds(self) -> tuple[int, ...]:
        return tuple(1 << 14 if tensor.dtype == INT32 else 0 for tensor in self.tensors)

    @cached_property
    def given(self) -> dict[int, Array]:
        """Scales and zero points under which few results saturate, so that errors show."""
        names = {tensor.name: number for number, tensor in enumerate(self.tensors)}
        if "scale" not in names:
            return {}
        bits = INT8.bits if self.zero_b else self.weights_dtype.bits
        spread = 2.0 ** (6 + bits) * math.sqrt(self.reduction)
        if self.zero_a or self.a:  # then the sums of a channel lean one way
            spread += 2.0**13 * self.reduction * self.zero_b
        steps = np.linspace(0.5, 1, self.tensors[names["scale"]].size, dtype=np.float32)
        given = {names["scale"]: steps * (64 if self.requantizes else 4) / spread}
        if self.zero_out:
            given[names["zero_out"]] = np.full(1, np.iinfo(self.out).min + 117, self.out)
        return given

    def stressed(self, stress: Stress) -> tuple[int, ...]:
        """Whether the padding's zeros meet a weight that is a NaN is not defined."""
        return () if self.is_quantized else (0,) if stress <= Stress.NANS else (0, 1)

    def reference(self, read: Reader, at: list[Array]) -> tuple[Array, Array | float]:
        def optional(name: str, *index: Array, absent: float = 0) -> Array:
            names = [tensor.name for tensor in self.tensors]
            return read(names.index(name), *index) if name in names else np.full(1, absent)

        def centred(number: int, *index: Array) -> Array:
            zero = optional("zero_b", channel) if number else optional("zero_a", first)
            reach = CLIPPED if number and self.clip_b else np.inf
            if not (number and self.b == INT4):
                return np.asarray(read(number, *index).clip(-reach, reach) - zero)
            halves = read(number, *index[:-1], index[-1] // 2) // 16 ** (index[-1] % 2)
            return np.asarray((halves + 8) % 16 - 8 - zero)

        def terms(numbers: Array) -> Array:
            products = np.multiply(*self.factors(centred, at, numbers))
            return np.stack([products, np.abs(products)])

        channel, first = at[self.channel_axis], np.zeros(1, int)
        sums, sizes = total(terms, self.reduction, len(at[0]))
        scale, bias = optional("scale", channel, absent=1), optional("bias", channel)
        linear = (sums + bias) * scale if self.requantizes else sums * scale + bias
        values = _ACTIVATIONS[self.act](linear + (residual := optional("residual", *at)))
        if not self.is_quantized:
            return values, PLAIN_ERROR * (sizes + np.abs(bias) + np.abs(residual))
        if self.requantizes:
            limits = np.iinfo(self.out)
            return (values + optional("zero_out", first)).clip(limits.min, limits.max), 0.5001
        return values, 4 * self.out.epsilon * (np.abs(linear).max() + 2)

    def _arguments(self, data: Tensor, weights: Tensor, out: Tensor) -> tuple[Tensor, ...]:
        channels = (out.shape[self.channel_axis],)
        if weights.dtype == INT4:  # arrays hold it in bytes
            weights = Tensor(weights.name, (*weights.shape[:-1], weights.shape[-1] // 2), UINT8)
        bias = INT32 if self.requantizes else self.out if self.is_quantized else self.dtype
        optional = [
            (self.bias, Tensor("bias", channels, bias)),
            (self.is_quantized and self.out != INT32, Tensor("scale", channels, FLOAT32)),
            (self.zero_a, Tensor("zero_a", (1,), data.dtype)),
            (self.zero_b, Tensor("zero_b", channels, INT8)),
            (self.zero_out, Tensor("zero_out", (1,), out.dtype)),
            (self.residual, out._replace(name="residual")),
        ]
        return data, weights, *(tensor for wanted, tensor in optional if wanted), out

    def _is_implied(self, name: str) -> bool:
        return self.out == _usual_out(self.dtype) if name == "out" else super()._is_implied(name)


def _usual_out(dtype: DType) -> DType:
    return dtype if dtype.is_float else INT32
