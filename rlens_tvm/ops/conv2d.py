"""Convolution of N images of C channels with K filters of R by S."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from rlens_tvm.ir.dtypes import INT4, Array
from rlens_tvm.ir.spec import MAX_NUMBER, Pair, choice, pair
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.ops.workload import Reader, key
from rlens_tvm.support.errors import InputError


@dataclass(frozen=True)
class Conv2d(WeightedSum):
    kind = "conv2d"

    N: int
    C: int
    H: int
    W: int
    K: int
    R: int
    S: int
    stride: Pair = key(pair, (1, 1))
    pad: Pair = key(partial(pair, low=0), (0, 0))
    dilation: Pair = key(pair, (1, 1))
    groups: int = 1
    layout: str = key(choice({name: name for name in ("nchw", "nhwc")}), "nchw")
    trail: Pair = key(partial(pair, low=0), (0, 0))  # more padding, below and to the right only

    @classmethod
    def from_keys(cls, given: dict[str, str]) -> Self:
        """`pad=same` keeps the size over the stride. An odd row or column goes at the end."""
        if given.get("pad") != "same":
            return super().from_keys(given | ({"pad": "0"} if given.get("pad") == "valid" else {}))
        if "trail" in given:
            raise InputError("pad=same sets trail itself")
        w = super().from_keys(given | {"pad": str(MAX_NUMBER)})
        axes = zip((w.H, w.W), w.stride, w.span, strict=True)
        down, across = (
            divmod(max(0, span - 1 - (size - 1) % step), 2) for size, step, span in axes
        )
        return replace(w, pad=(down[0], across[0]), trail=(down[1], across[1]))

    def __post_init__(self) -> None:
        for name, channels in (("C", self.C), ("K", self.K)):
            if channels % self.groups:
                raise InputError(f"groups={self.groups} does not divide {name}={channels}")
        if self.b == INT4:
            raise InputError("b=int4 is for matmul")
        if self.residual and self.layout != "nhwc":
            raise InputError("residual=1 needs layout=nhwc")
        if self.OH < 1 or self.OW < 1:
            raise InputError(
                f"the filter spans {self.span[0]}x{self.span[1]}, more than the padded input's "
                f"{self.padded[0]}x{self.padded[1]}"
            )
        super().__post_init__()

    @property
    def padded(self) -> Pair:
        return self.H + 2 * self.pad[0] + self.trail[0], self.W + 2 * self.pad[1] + self.trail[1]

    @property
    def is_pointwise(self) -> bool:
        return (self.R, self.S, *self.stride) == (1, 1, 1, 1) and self.padded == (self.H, self.W)

    @property
    def span(self) -> Pair:
        """The height and width of the input that one output pixel depends on."""
        return (self.R - 1) * self.dilation[0] + 1, (self.S - 1) * self.dilation[1] + 1

    @property
    def OH(self) -> int:
        return (self.padded[0] - self.span[0]) // self.stride[0] + 1

    @property
    def OW(self) -> int:
        return (self.padded[1] - self.span[1]) // self.stride[1] + 1

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        def image(c: int, h: int, w: int) -> tuple[int, ...]:
            return (self.N, c, h, w) if self.layout == "nchw" else (self.N, h, w, c)

        return self._arguments(
            Tensor("input", image(self.C, self.H, self.W), self.data_dtype),
            Tensor("weights", (self.K, self.C // self.groups, self.R, self.S), self.weights_dtype),
            Tensor("out", image(self.K, self.OH, self.OW), self.out),
        )

    @property
    def reduction(self) -> int:
        return self.C // self.groups * self.R * self.S

    @property
    def channel_axis(self) -> int:
        return 1 if self.layout == "nchw" else -1

    @property
    def is_standard(self) -> bool:
        return super().is_standard and self.trail == (0, 0)

    def factors(self, read: Reader, at: list[Array], terms: Array) -> tuple[Array, Array]:
        n, k, oh, ow = at if self.layout == "nchw" else (at[0], at[3], at[1], at[2])
        per_group = self.C // self.groups
        c, r, s = np.unravel_index(terms[0], (per_group, self.R, self.S))
        channel = k // (self.K // self.groups) * per_group + c
        y = oh * self.stride[0] + r * self.dilation[0] - self.pad[0]
        x = ow * self.stride[1] + s * self.dilation[1] - self.pad[1]
        inside = (y >= 0) & (y < self.H) & (x >= 0) & (x < self.W)
        data = read(0, *((n, channel, y, x) if self.layout == "nchw" else (n, y, x, channel)))
        return np.where(inside, data, 0), read(1, k, c, r, s)
