"""A model as steps over buffers, before any of them has code or an address."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from rlens_tvm.ops.workload import Operator

Op = TypeVar("Op", bound=Operator)


@dataclass(eq=False)
class Buffer:
    nbytes: int
    content: bytes | None = None  # of a constant


class View(NamedTuple):
    """float32 values in a buffer. `form` is a tensor with no data: shape, strides and offset."""

    buffer: Buffer
    form: Tensor

    @classmethod
    def new(cls, shape: Sequence[int], order: Sequence[int] | None = None) -> "View":
        """`order` lists the axes from the outermost in memory."""
        axes = range(len(shape)) if order is None else order
        form = torch.empty_permuted(tuple(shape), tuple(axes), device="meta")
        return cls(Buffer(4 * math.prod(shape)), form)

    @classmethod
    def of(cls, value: Tensor) -> "View":
        content = value.float().contiguous().numpy().tobytes()
        return cls(Buffer(len(content), content), torch.empty(value.shape, device="meta"))

    @property
    def order(self) -> list[int]:
        return sorted(range(self.form.ndim), key=lambda axis: -self.form.stride()[axis])

    def is_dense(self, order: Sequence[int]) -> bool:
        return self.form.permute(tuple(order)).is_contiguous()


@dataclass(eq=False)
class Layer(Generic[Op]):
    """A step that a tuned kernel computes. Weights and bias are tensors if they are fixed."""

    workload: Op
    data: View
    out: View
    weights: View | Tensor | None = None
    bias: View | Tensor | None = None
    residual: View | None = None


class Routine(NamedTuple):
    """A step in C, over `t[0]`, `t[1]` and so on. It writes the last of them."""

    body: str
    tensors: Sequence[View]


@dataclass
class Program:
    arguments: dict[str, View] = field(default_factory=dict)
    results: dict[str, View] = field(default_factory=dict)
    steps: list[Layer[Any] | Routine] = field(default_factory=list)

    @property
    def layers(self) -> list[Layer[Any]]:
        return [step for step in self.steps if isinstance(step, Layer)]
