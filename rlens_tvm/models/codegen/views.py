"""Buffers, and the ways to look at one without moving its data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from rlens_tvm.ir.dtypes import FLOAT32, DType
from rlens_tvm.models.graph.nodes import Node
from rlens_tvm.models.graph.sizes import Extent, Shape, changed, largest, product
from rlens_tvm.models.graph.torch_types import dtype_of

Order = Sequence[int] | None  # the axes from the outermost in memory, if not as they come
CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(eq=False)
class Buffer:
    size: Extent  # in bytes
    content: Tensor | None = None  # of a constant

    @property
    def nbytes(self) -> int:
        return largest(self.size)


@dataclass(frozen=True)
class View:
    """Strides and the offset are in elements."""

    buffer: Buffer
    dtype: DType
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    offset: Extent = 0

    @classmethod
    def new(cls, shape: Shape, order: Order = None, dtype: DType = FLOAT32) -> Self:
        strides = _dense_strides(shape, range(len(shape)) if order is None else order)
        return cls(Buffer(dtype.nbytes * product(shape)), dtype, tuple(shape), strides)

    @classmethod
    def like(cls, node: Node, order: Order = None) -> Self:
        return cls.new(node.shape, order, node.dtype)

    @classmethod
    def of(cls, value: Tensor) -> "View":
        """What a constant only repeats is stored once."""
        own = value[tuple(slice(None if stride else 1) for stride in value.stride())]
        view = cls.new(own.shape, None, dtype_of(value.dtype))
        view.buffer.content = own
        return view.broadcast(tuple(value.shape))

    @property
    def is_constant(self) -> bool:
        return self.buffer.content is not None

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -abs(largest(self.strides[axis])))

    @property
    def distinct(self) -> Extent:
        """How many elements it has besides the repeats of a broadcast."""
        return product(n for n, stride in zip(self.shape, self.strides, strict=True) if stride != 0)

    def is_dense(self, order: Sequence[int]) -> bool:
        axes = zip(self.shape, self.strides, _dense_strides(self.shape, order), strict=True)
        return all(size == 1 or have == want for size, have, want in axes)

    def permute(self, axes: Sequence[int]) -> Self:
        """Axes that are left out stay at their first element."""
        shape, strides = (tuple(own[axis] for axis in axes) for own in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def slice(self, axis: int, start: Extent, count: Extent, step: int = 1) -> Self:
        return replace(
            self,
            shape=tuple(changed(self.shape, axis, count)),
            strides=tuple(changed(self.strides, axis, self.strides[axis] * step)),
            offset=self.offset + start * self.strides[axis],
        )

    def broadcast(self, shape: Shape) -> Self:
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        added = [0] * (len(shape) - len(self.shape))
        return replace(self, shape=tuple(shape), strides=(*added, *own))

    def reshape(self, shape: Shape) -> Self | None:
        """None if the elements would have to move."""
        strides: list[Extent] = [0] * len(shape)
        left = [axis for axis, size in enumerate(shape) if size != 1]
        for length, (stride,) in reversed(runs(self.shape, [self.strides])):
            covered: Extent = 1
            while covered != length:
                if not left:
                    return None
                strides[axis := left.pop()] = stride * covered
                covered *= shape[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides))


def _dense_strides(shape: Shape, order: Sequence[int]) -> tuple[Extent, ...]:
    inner = {axis: product(shape[a] for a in order[n + 1 :]) for n, axis in enumerate(order)}
    return tuple(inner[axis] for axis in range(len(shape)))


def runs(shape: Shape, strides: Sequence[Shape]) -> list[tuple[Extent, list[Extent]]]:
    """The fewest loops over `shape` that suit several tensors: each one's length and strides."""
    loops: list[tuple[Extent, list[Extent]]] = []
    for length, *steps in zip(shape, *strides, strict=True):
        if length != 1:
            if loops and loops[-1][1] == [step * length for step in steps]:
                length *= loops.pop()[0]
            loops.append((length, steps))
    return loops
