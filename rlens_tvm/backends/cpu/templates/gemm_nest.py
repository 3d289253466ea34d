"""The loops of a cache-blocked product.

for each block of the output, mc rows by nc columns, shared among threads
  for each slice of kc steps of the sum
    copy the block's rows of A                  (if copy_a; they stay in L2)
    for each panel of nv vectors of B           (packed on first use; it stays in L1 or L2)
      for each strip of mr rows: one register tile
      for each strip that the inner loop's guard turned away: one plain tile
"""

from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from rlens_tvm.backends.blocks import ceil_div, round_up
from rlens_tvm.backends.cpu.code import Arguments, Code, Index
from rlens_tvm.backends.cpu.templates import tile
from rlens_tvm.backends.cpu.templates.epilogue import Quantization, residual_for, store_tile
from rlens_tvm.backends.cpu.templates.microkernel import Packs
from rlens_tvm.backends.cpu.templates.moves import Block, copy
from rlens_tvm.backends.cpu.templates.tile import Ahead

if TYPE_CHECKING:
    from rlens_tvm.backends.cpu.templates.gemm import Gemm

_FAR = 16  # an operand this many times the size of L2 is taken to come from main memory
_MANY_STRIPS = 16  # with fewer, a tile that asks at once for its share of fixed weights stalls


class PackB(IntEnum):
    NEVER = 0  # read B where it lies
    PANEL = 1  # copy a panel before its first strip; fixed weights are packed once, as float32
    FUSED = 2  # the first strip copies the panel as it reads it; fixed weights keep their type


class _Site(NamedTuple):
    """Where one register tile reads and writes."""

    a: Block
    b: Block
    keep: Block | None
    out: Block
    partial: Block | None
    bias: Block | None
    residual: Block | None
    ahead: Ahead | None
    quantization: Quantization


class Nest:
    """Writes the loops of the module's docstring, from the outside in."""

    def __init__(self, gemm: "Gemm", code: Code, arguments: Arguments) -> None:
        self.gemm, self.code, self.arguments, self.p = gemm, code, arguments, gemm.product
        self.mc, self.nc, self.kc = gemm.block
        self.m, self.sliced = (*arguments.sizes, self.p.m)[0], self.kc < self.p.k
        self.microkernel = own = gemm.microkernel
        # An odd number of cache lines between rows spreads a strip over the cache's sets.
        line = tile.LINE_BYTES // own.data.nbytes
        self.pitch = round_up(round_up(self.kc, own.depth) + own.row_head, line) | line
        self.a_copy = code.scratch(self.mc * self.pitch * gemm.copies_a, own.data)
        self.picked = None
        if self.p.picks:
            self.picked = Block(code.scratch(self.mc * self.pitch, self.p.a.dtype), self.pitch)
        elements = own.panel_elements(self.kc) * (gemm.mode != PackB.NEVER)
        self.panel = own.panel(code.scratch(elements, own.weights))
        self.unpacked = Block(code.scratch(self.kc * gemm.nr), gemm.nr) if own.rounds_more else None
        self.partial = None
        if self.sliced and not gemm.sums_in_output:
            self.partial = Block(code.scratch(self.mc * self.nc, own.data.wide), gemm.nr)

    def write(self) -> None:
        code, p = self.code, self.p
        row_blocks, column_blocks, mc = code.cover(self.m, self.mc), ceil_div(p.n, self.nc), self.mc
        if self.arguments.sizes:  # even blocks, so that no thread is left with a sliver
            mc = code.cover(self.m, code.maximum(row_blocks, 1) * self.gemm.mr) * self.gemm.mr
        with code.share(p.batch * row_blocks * column_blocks, self.arguments) as task:
            outer, column_block = code.divide(task, column_blocks)
            self.item, row_block = code.divide(outer, row_blocks)
            self.row, self.column = row_block * mc, column_block * self.nc
            self.rows = code.minimum(mc, self.m - self.row)
            with code.loop(ceil_div(p.k, self.kc)) as self.slice:
                self.k = self.slice * self.kc
                self.depth = code.minimum(self.kc, p.k - self.k)
                if self.picked:
                    self._pick_a(self.picked)
                if self.gemm.copies_a:
                    self._copy_a()
                columns = code.minimum(self.nc, p.n - self.column)
                for j, width in code.tiles(p.n, self.gemm.nr, columns):
                    self._use_panel(j, width)

    def _strip(self, i: Index, *, copied: bool) -> Block:
        if not copied and self.picked:
            return self.picked._replace(start=self.picked.at(i))
        if not copied and self.gemm.widens_a_once:
            return Block(self.arguments.packed + ((self.row + i) * self.p.k + self.k), self.p.k)
        if not copied:
            return self.p.a.block(self.arguments, self.item, self.row + i, self.k)
        along_rows = self.p.a.column == 1 or self.microkernel.depth > 1
        strides = (self.pitch, 1) if along_rows else (1, self.gemm.mr)
        return Block(self.a_copy + i * self.pitch, *strides)

    def _pick_a(self, to: Block) -> None:
        code, p = self.code, self.p
        for _, count in code.tiles(p.k, self.kc, self.depth):
            with code.loop(self.rows) as i:
                source = p.a.block(self.arguments, 0, p.pixel(code, self.row + i), self.k)
                copy(code, to._replace(start=to.at(i)), source, 1, count)

    def _copy_a(self) -> None:
        for _, count in self.code.tiles(self.p.k, self.kc, self.depth):
            for i, height in self.code.tiles(self.m, self.gemm.mr, self.rows):
                to, source = self._strip(i, copied=True), self._strip(i, copied=False)
                self.microkernel.pack_data(self.code, to, source, height, count)

    def _source_panel(self, j: Index) -> Block:
        p, nr = self.p, self.gemm.nr
        if not p.b_fixed:
            return p.b.block(self.arguments, self.item, self.k, self.column + j)
        before = (self.item * round_up(p.n, nr) + self.column + j) * self.gemm.packed_per_column
        before += self.k * self.microkernel.pitch + self.slice * self.microkernel.head
        return self.microkernel.panel(self.arguments.packed + before)

    def _use_panel(self, j: Index, width: int) -> None:
        code, p, gemm, own = self.code, self.p, self.gemm, self.microkernel
        source, following = self._source_panel(j), self._source_panel(j + gemm.nr)
        # B's rows need not start on a cache line, and we hold their first already.
        if not p.b_fixed and source.column == 1:
            following = following._replace(start=following.start + 15)
        if gemm.mode == PackB.PANEL:
            own.open_panel(code, self.panel)
            for _, count in code.tiles(p.k, self.kc, self.depth):
                own.pack(code, self.panel, 0, source, count, width)
        turned_away = code.cell(code.indicator(False))
        for i, height in code.tiles(self.m, gemm.mr, self.rows):
            site = self._site(i, j)
            self._fetch_next_slice(i, height, code.divide(j, gemm.nr)[0])
            for is_unsafe in code.cases(own.is_unsafe(code, site.a, site.b)):
                if is_unsafe:
                    code.assign(turned_away, code.indicator(True))
                else:
                    self._use_tile(site._replace(ahead=self._ahead(following, i)), i, height, width)
        if self.unpacked:
            with code.when(turned_away.value > 0):
                self._use_plain_tiles(self.unpacked, following, j, width)

    def _site(self, i: Index, j: Index) -> _Site:
        p, gemm, arguments = self.p, self.gemm, self.arguments
        out = p.output(arguments, self.item, self.row + i, self.column + j)
        return _Site(
            a=self._strip(i, copied=gemm.copies_a),
            b=self.panel if gemm.mode == PackB.PANEL else self._source_panel(j),
            keep=None,
            out=out,
            partial=self.partial and self.partial._replace(start=self.partial.at(i, j * self.mc)),
            bias=p.bias(arguments, self.row + i, self.column + j),
            residual=residual_for(arguments, out),
            ahead=None,
            quantization=Quantization.at(arguments, self.column + j),
        )

    def _use_tile(self, site: _Site, i: Index, height: int, width: int) -> None:
        mode = self.gemm.mode
        # An edge strip may be its block's only one, so it cannot count on a fused copy.
        if mode == PackB.NEVER or (mode == PackB.FUSED and height < self.gemm.mr):
            self._call_tile("source", site, height, width)
            return
        for packs in self.code.cases(self.code.all(mode == PackB.FUSED, i == 0)):
            if packs:
                self._call_tile("packing", site._replace(keep=self.panel), height, width)
            else:
                self._call_tile("panel", site._replace(b=self.panel), height, width)

    def _use_plain_tiles(self, spare: Block, following: Block, j: Index, width: int) -> None:
        """They follow all the others, since L1 has no room for the panel in both forms."""
        code, own = self.code, self.microkernel
        weights = own.unpack(code, spare, self._site(0, j).b, self.depth, width)
        for i, height in code.tiles(self.m, self.gemm.mr, self.rows):
            site = self._site(i, j)
            with code.when(own.is_unsafe(code, site.a, site.b)):
                a, ahead = self._strip(i, copied=False), self._ahead(following, i)
                self._call_tile("plain", site._replace(a=a, b=weights, ahead=ahead), height, width)

    def _ahead(self, following: Block, i: Index) -> Ahead | None:
        code, gemm, own = self.code, self.gemm, self.microkernel
        if not gemm.prefetch:
            return None
        strip = code.divide(i, gemm.mr)[0]
        strips = code.cover(self.rows if self.arguments.sizes else self.mc, gemm.mr)
        has_many = isinstance(strips, int) and strips >= _MANY_STRIPS
        if gemm.loop.packs == Packs.BOTH and (has_many or not self.p.b_fixed):
            self._fetch_next_panel(following, strip, strips)
        elif self.p.b_fixed:
            return tile.share_run(code, following, self.kc, own.depth, strips, strip)
        elif following.column == own.depth:
            width, far = own.pitch * own.depth, gemm.b_is_far
            return tile.share_columns(code, following, width, self.mc // gemm.mr, strip, far)
        return None

    def _fetch_next_panel(self, panel: Block, strip: Index, strips: Index) -> None:
        """Each tile asks for its share before it starts, where its loop has no slot to spare."""
        code, own = self.code, self.microkernel
        rows, length = (self.kc, self.gemm.nr) if panel.column == 1 else (self.gemm.nr, self.kc)
        if self.p.b_fixed:
            panel, rows, length = Block(panel.start + -own.head, 0), 1, own.panel_elements(self.kc)
        line, pitch = panel.start.dtype.held_by(tile.LINE_BYTES), max(panel.row, panel.column)
        across = ceil_div(length, line)
        each = code.cover(rows * across, strips)
        with code.loop(each) as number:
            row, part = 0, strip * each + number
            if rows > 1:
                row, part = code.divide(part, across)
            code.prefetch(panel.start + (row * pitch + part * line), level=2)

    def _fetch_next_slice(self, i: Index, height: int, panel: Index) -> None:
        """Copying a slice of A from main memory is all waiting, so each tile asks for one row."""
        code, p, gemm = self.code, self.p, self.gemm
        item_bytes = p.a.dtype.nbytes
        far = p.m * p.k * item_bytes > _FAR * gemm.target.l2_bytes
        if (
            far
            and gemm.prefetch
            and gemm.copies_a
            and self.sliced
            and p.a.column == 1
            and not p.picks
        ):
            line = tile.LINE_BYTES // item_bytes
            with code.when(panel < height), code.loop(self.kc // line + 1) as number:
                at = self._strip(i, copied=False).at(panel, self.kc + number * line)
                code.prefetch(at, level=2)

    def _call_tile(self, role: str, site: _Site, height: int, width: int) -> None:
        code, p, gemm = self.code, self.p, self.gemm

        def body(site: _Site, k: Index, depth: Index) -> None:
            own = self.microkernel
            sums = (tile.Tile if role == "plain" else own.tile)(code, height, width)
            between = site.partial or site.out
            if self.sliced:
                sums.prefetch(between)
            if site.residual:
                sums.prefetch(site.residual)
            if role == "plain":
                steps = code.tiles(p.k, 1, depth)
            else:
                steps = own.steps(code, site.a, p.k, depth, gemm.unroll)
            sums.multiply(
                site.a,
                site.b,
                steps,
                padded=role in ("panel", "plain") or p.b_fixed,
                keep=site.keep,
                ahead=site.ahead,
            )
            sums.finish(site.b, site.quantization)
            if self.sliced:
                with code.when(k > 0):
                    sums.add(between)
            act = gemm.workload.act
            plain = not (site.partial or site.bias or site.residual or act != "none")
            for last in code.cases(plain or not self.sliced or k + depth >= p.k):
                if last:
                    last_steps = site.bias, act, site.residual, site.quantization
                    store_tile(code, sums.values, site.out, width, *last_steps)
                else:
                    store_tile(code, sums.values, between, width)

        strips = 0.5 if site.keep else p.m // gemm.mr if height == gemm.mr else 1
        work = height * strips * width * (p.n // gemm.nr if width == gemm.nr else 1)
        work *= role != "plain"
        depth = self.depth if self.sliced else None  # so that schedules with any kc share a tile
        code.call(f"tile_{height}x{width}_{role}", body, site, self.k, depth, work=work)
