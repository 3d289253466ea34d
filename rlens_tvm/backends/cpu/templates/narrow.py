"""The gemm and direct families for int8 and bfloat16, on the instructions of dots.py."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from rlens_tvm.backends.cpu.dots import dots_for
from rlens_tvm.backends.cpu.templates.direct import Direct
from rlens_tvm.backends.cpu.templates.gemm import Gemm, PackB
from rlens_tvm.backends.cpu.templates.product import as_product
from rlens_tvm.backends.cpu.templates.words import Words, has_words, words_for
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.ops.workload import Workload


@dataclass(frozen=True)
class NarrowGemm(Gemm):
    """B is always packed. With `pack_b=2` it keeps its type, and is widened as it is read."""

    family, space_file = "narrow_gemm", "gemm"

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        p = as_product(workload)
        return has_words(workload) and p is not None and not p.bias_per_row

    @classmethod
    def space(cls, workload: WeightedSum, target: Target, threads: int) -> Iterator[Self]:
        if dots_for(workload, target):
            every = super().space(workload, target, threads)
            yield from (t for t in every if t.product.b_fixed or not t.prefetch)

    @cached_property
    def arithmetic(self) -> Words:
        return words_for(self.workload, self.target, self.mr, self.nv, self.pack_b != PackB.FUSED)

    @property
    def packings(self) -> list[PackB]:
        widens = self.arithmetic.dots.weights != self.workload.dtype
        return [PackB.PANEL, PackB.FUSED] if widens else [PackB.PANEL]

    @property
    def mode(self) -> PackB:
        return PackB.NEVER if self.product.b_fixed else PackB.PANEL

    @property
    def reads_a_in_place(self) -> bool:
        p, own = self.product, self.arithmetic
        return self.workload.data_dtype == own.data and p.a.column == 1 and p.k % own.depth == 0

    @property
    def copies_a(self) -> bool:
        return bool(self.copy_a) or not self.reads_a_in_place


@dataclass(frozen=True)
class NarrowDirect(Direct):
    family, space_file = "narrow_direct", "direct"

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return has_words(workload) and isinstance(workload, Conv2d)

    @classmethod
    def space(cls, workload: Conv2d, target: Target, threads: int) -> Iterator[Self]:
        if dots_for(workload, target):
            yield from super().space(workload, target, threads)

    @cached_property
    def arithmetic(self) -> Words:
        return words_for(self.workload, self.target, self.mr, self.nv, True)
