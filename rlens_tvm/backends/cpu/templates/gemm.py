"""Cache-blocked matrix products, pointwise convolutions among them. gemm_nest.py has the loops."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from rlens_tvm.backends.blocks import ceil_div, combinations, even_block, imbalance, round_up
from rlens_tvm.backends.cpu.code import Arguments, Code
from rlens_tvm.backends.cpu.templates.gemm_nest import Nest, PackB
from rlens_tvm.backends.cpu.templates.microkernel import Microkernel, Packs
from rlens_tvm.backends.cpu.templates.moves import Block, copy
from rlens_tvm.backends.cpu.templates.product import Product, as_product
from rlens_tvm.backends.cpu.templates.tile import WAY_BYTES, WAYS
from rlens_tvm.backends.cpu.templates.tiled import Tiled, is_far
from rlens_tvm.backends.template import Packed, knob
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.ops.workload import Workload

_STREAMS = 16  # the rows of B that a hardware prefetcher follows at once
_NEW_STREAM = 15  # the cycles until it follows another piece of a row
_END_STEPS = 6  # what starting and storing a tile cost
_SHARED_LINE = 50  # the cycles that a core loses to a line of the output that another wants
_ROWS_OVERRUN = 4  # the rows past its block's last that a core prefetches
_MOST_SLICES, _LONG_SLICE = 1024, 256
_MOST_SUMS = 4  # that scratch memory holds between slices, in sizes of L2
_MOST_OF_L1 = 0.75  # for a panel of B, where a narrower or shorter one would cost more


@dataclass(frozen=True)
class Gemm(Tiled[WeightedSum]):
    family, can_vary, packs = "gemm", True, Packs.BOTH

    mr: int = knob(6, high=32)
    nv: int = knob(2, high=16)
    kc: int = knob(256)
    mc: int = knob(256)
    nc: int = knob(4096)
    unroll: int = knob(1, high=8)
    copy_a: int = knob(0, low=0, high=1)
    pack_b: int = knob(PackB.PANEL.value, low=0, high=2)
    prefetch: int = knob(0, low=0, high=1)

    @classmethod
    def computes(cls, workload: Workload, loop: type[Microkernel]) -> bool:
        p = as_product(workload)
        return p is not None and not (p.bias_per_row and loop.packs == Packs.WEIGHTS)

    def schedules(self, choices: Mapping[str, Any], threads: int) -> Iterator[Self]:
        p, target, packing = self.product, self.target, self.packings
        item_bytes = self.microkernel.data.nbytes
        # A skinny product is bound by reading B, and thin slices read it row by row.
        skinny = PackB.NEVER in packing and p.m <= choices["skinny_rows"]
        for mr, nv in self.shapes(choices, p.m, p.n):
            nr = nv * target.lanes
            depths = choices["kc"] + (choices["kc_skinny"] if skinny else [])
            depths += [int(target.l1_bytes * part) // (4 * nr) for part in choices["b_in_l1"]]
            depths += [p.k] * (4 * p.k * nr <= target.l1_bytes * _MOST_OF_L1 or p.n <= nr)
            if not self.workload.is_quantized:  # each slice costs a rounding of the whole sum
                least = min(p.k // _MOST_SLICES, math.isqrt(p.k))
                depths = [min(max(most, least), self.longest_slice) for most in depths]
            for kc in dict.fromkeys(even_block(p.k, most, min(most, 16)) for most in depths):
                rows = [
                    int(target.l2_bytes * part) // (item_bytes * kc) for part in choices["a_in_l2"]
                ]
                if not (p.b_fixed or self.narrows_sums):  # then B is packed once for each block
                    rows += [choices["a_in_l3"] // (item_bytes * kc)]
                rows += [min(rows[-1], ceil_div(p.m, threads))]
                widest = choices["nc_partial"] if kc < p.k and self.narrows_sums else p.n
                columns = [widest, min(widest, ceil_div(p.n, threads))]
                for knobs in combinations(
                    mc=[even_block(p.m, most, mr) for most in rows],
                    nc=[even_block(p.n, most, nr) for most in columns],
                    unroll=choices["unroll"],
                    copy_a=[0, 1] if self.reads_a_in_place else [1],
                    pack_b=[int(mode) for mode in packing],
                    prefetch=[0, 1] if p.b_fixed or self.loop.packs != Packs.WEIGHTS else [0],
                ):
                    yield replace(self, mr=mr, nv=nv, kc=kc, **knobs)

    @cached_property
    def product(self) -> Product:
        product = as_product(self.workload)
        assert product is not None
        return product

    @property
    def keeps_type(self) -> bool:
        return self.pack_b == PackB.FUSED and self.packs_whole_panels

    @property
    def packs_whole_panels(self) -> bool:
        """Whether no tile reads B as it lies."""
        return self.product.b_fixed or bool(self.loop.packs)

    @property
    def packings(self) -> list[PackB]:
        """Those worth trying."""
        if not self.packs_whole_panels:
            return list(PackB) if self.product.b.column == 1 else [PackB.PANEL]
        if super().keeps_type and self.loop is Microkernel:
            return [PackB.FUSED]
        wide, narrow = (replace(self, pack_b=mode) for mode in (PackB.PANEL, PackB.FUSED))
        return [PackB.PANEL, PackB.FUSED][: 1 + (wide.microkernel != narrow.microkernel)]

    @property
    def widens_a_once(self) -> bool:
        """An NCHW convolution has its weights as A."""
        return self.workload.const and not self.product.b_fixed and self.product.a.dtype.is_narrow

    @property
    def reads_a_in_place(self) -> bool:
        """Whether that is worth trying."""
        is_wide = self.widens_a_once or self.product.a.dtype == self.microkernel.data
        return is_wide and not self.must_copy_a

    @property
    def must_copy_a(self) -> bool:
        p = self.product
        return not self.microkernel.reads_in_place(p.a.dtype, p.a.column == 1, p.k)

    @property
    def copies_a(self) -> bool:
        return bool(self.copy_a) or self.must_copy_a

    @property
    def narrows_sums(self) -> bool:
        """Whether the output's type cannot hold the sums between two slices."""
        return self.workload.out != self.workload.dtype.wide

    @property
    def sums_in_output(self) -> bool:
        """Whether they wait there, which only a very large block needs.

        In scratch memory they lie in the order of use, and share no cache line with other threads.
        """
        mc, nc, kc = self.block
        is_large = 4 * mc * nc > _MOST_SUMS * self.target.l2_bytes
        return kc < self.product.k and is_large and not self.narrows_sums

    @property
    def longest_slice(self) -> int:
        k = self.product.k
        return k if self.workload.is_quantized else max(self.loop.longest_sum, math.isqrt(k))

    @cached_property
    def block(self) -> tuple[int, int, int]:
        """mc, nc and kc as whole tiles, and no larger than the product."""
        p = self.product
        steps = math.lcm(self.unroll, 2)  # so that unrolling twice needs no other packers
        kc = round_up(min(self.kc, self.longest_slice), steps * self.microkernel.depth)
        mc, nc = round_up(min(self.mc, p.m), self.mr), round_up(min(self.nc, p.n), self.nr)
        return mc, nc, min(kc, p.k)

    @cached_property
    def packed_per_column(self) -> int:
        """Fixed weights lie panel by panel, and each slice of a panel has a head of its own."""
        own, k = self.microkernel, self.product.k
        elements = own.panel_elements(k) + (ceil_div(k, self.block[2]) - 1) * own.head
        return round_up(ceil_div(elements, self.nr), own.depth)

    @property
    def mode(self) -> PackB:
        """How B that is not fixed reaches the tiles. Only B in row order can be read in place."""
        if self.product.b_fixed:
            return PackB.NEVER
        if self.product.b.column != 1 or self.loop.packs:
            return PackB.PANEL
        one_strip = self.block[0] == self.mr
        return PackB.NEVER if self.pack_b == PackB.FUSED and one_strip else PackB(self.pack_b)

    @property
    def packed(self) -> Packed:
        p = self.product
        if not p.b_fixed:
            return Packed(p.m * p.k * self.widens_a_once)
        columns = p.batch * round_up(p.n, self.nr)
        return Packed(columns * self.packed_per_column, self.microkernel.weights)

    @property
    def adds_in_place(self) -> bool:
        return not self.sums_in_output

    def estimate(self, threads: int) -> float:
        p, (mc, nc, kc), lanes = self.product, self.block, self.target.lanes
        row_blocks, column_blocks, slices = ceil_div(p.m, mc), ceil_div(p.n, nc), ceil_div(p.k, kc)
        step = self.microkernel.step_cycles(p.m, p.n)
        steps, item_bytes = p.k / self.microkernel.depth, self.microkernel.data.nbytes
        cycles = step * steps * (1 + 0.01 / self.unroll)
        cycles += step * slices * _END_STEPS * (1.5 if self.sums_in_output else 1)
        b_vectors = p.k * ceil_div(p.n, lanes)
        strips, (a_packing, b_packing) = ceil_div(p.m, self.mr), self.microkernel.packing_cycles(kc)
        may_fill = (slices == 1 or self._walks_down_b) and self.loop.packs != Packs.BOTH
        room = self.target.l1_bytes * (_MOST_OF_L1 if may_fill else 0.7)
        if strips > 1 and item_bytes * kc * self.nr > room:
            each = self.microkernel.ports(self.mr, self.nv).multiply / (self.mr * self.nv)
            cycles += 0.06 * b_vectors * strips * each / self.microkernel.depth
        kept_rows = mc if p.n > self.nr or self.copies_a else 0  # one panel reads each row once
        if item_bytes * kc * (kept_rows + 2 * self.nr) > self.target.l2_bytes * 0.7:
            cycles *= 1.05
        if p.a.column == 1 and item_bytes * p.m * p.k > self.target.l2_bytes:
            cycles += _NEW_STREAM * p.m * slices
        cycles += row_blocks * self._waits_for_b(threads)
        if threads > 1:
            # Two threads write the lines at a seam, and a prefetcher runs on past the last row.
            lines = p.m * (column_blocks > 1) + _ROWS_OVERRUN * p.n / 16 * (row_blocks > 1)
            cycles += _SHARED_LINE * lines * threads * (slices if self.sums_in_output else 1)
        cycles += step * steps * 0.005 * self.prefetch
        if self.mode == PackB.NEVER and not p.b_fixed:
            cycles += b_vectors * strips * 0.15
        elif not p.b_fixed:
            cycles += b_vectors * row_blocks * (0.7 if self.mode == PackB.FUSED else 1.5)
            cycles += b_vectors * row_blocks * b_packing
        cycles += 3 * p.m * p.k / lanes * column_blocks * bool(p.picks)
        if self.copies_a:
            cycles += (2 + a_packing) * p.m * p.k / lanes * column_blocks
        elif p.a.column != 1 or (p.a.row * item_bytes % WAY_BYTES == 0 and self.mr > WAYS):
            cycles *= 1.15  # the rows of a strip share a cache set
        if threads > 1:  # the last block is smaller than the rest
            covered = min(mc, p.m) * row_blocks * min(nc, p.n) * column_blocks
            cycles *= math.sqrt(covered / p.m / p.n)
        return p.batch * cycles * imbalance(p.batch * row_blocks * column_blocks, threads)

    @property
    def _b_bytes(self) -> int:
        """As the tiles read it."""
        p = self.product
        return (self.packed if p.b_fixed else p.b).dtype.size(p.k * p.n)

    @property
    def b_is_far(self) -> bool:
        return is_far(self.workload, self._b_bytes)

    @property
    def _walks_down_b(self) -> bool:
        """Whether panels take a line or two from each row of a B that is far larger than L2."""
        p = self.product
        return not p.b_fixed and p.b.column == 1 and self._b_bytes > 4 * self.target.l2_bytes

    def _waits_for_b(self, threads: int) -> float:
        """The cycles that a block of rows loses to a B that does not stay in L2."""
        p, (mc, _, kc), nbytes = self.product, self.block, self._b_bytes
        if not self.workload.cold and nbytes * p.batch <= self.target.l2_bytes / 2:
            return 0
        hidden, cycles = self.prefetch and p.m >= 4, 0.0  # fewer rows leave no work to hide behind
        if p.b_fixed and p.m < 4:  # the hardware keeps up with L3, but not with main memory
            cycles = nbytes * (0.15 if self.prefetch == self.b_is_far else 0.2)
        elif not p.b_fixed and p.b.column == 1:
            shares_sets = p.b.dtype.size(p.b.row) % 1024 == 0
            if kc <= (WAYS if shares_sets else _STREAMS):
                hidden = True
            elif self.mode == PackB.NEVER or self._walks_down_b:
                edge = self.mode == PackB.FUSED and p.m % self.mr > 0
                passes = ceil_div(mc, self.mr) if self.mode == PackB.NEVER else 1 + edge / 2
                # A long slice's lines are gone before their use, but threads pay for each slice.
                if_long = 4 if shares_sets else 2 if threads == 1 else 0
                each = 2 + shares_sets + if_long * (kc > _LONG_SLICE)
                cycles = p.k * ceil_div(p.n, self.target.lanes) * passes * each
        if self.loop.packs == Packs.BOTH:  # its loop has no slack, and its packer keeps up with L3
            cycles += nbytes * 0.055
            hidden = hidden if p.b_fixed else self.prefetch == self.b_is_far
        return cycles + nbytes * (0.015 if hidden else 0.04) * min(threads, 2)

    def pack(self, code: Code, arguments: Arguments) -> None:
        p, panels, own = self.product, ceil_div(self.product.n, self.nr), self.microkernel
        if self.widens_a_once:
            with code.share(p.m, arguments) as row:
                to = Block(arguments.packed + row * p.k, p.k)
                copy(code, to, p.a.block(arguments, 0, row, 0), 1, p.k)
            return
        kc = self.block[2] if own.head else p.k
        with code.share(p.batch * panels, arguments) as task:
            item, panel = code.divide(task, panels)
            column, start = panel * self.nr, task * (self.packed_per_column * self.nr)
            for _, width in code.tiles(p.n, self.nr, code.minimum(self.nr, p.n - column)):
                for k, terms in code.tiles(p.k, kc):
                    before = code.divide(k, kc)[0] * own.panel_elements(kc) if own.head else 0
                    own.open_panel(code, to := own.panel(arguments.packed + start + before))
                    own.pack(code, to, 0, p.b.block(arguments, item, k, column), terms, width)

    def run(self, code: Code, arguments: Arguments) -> None:
        Nest(self, code, arguments).write()
