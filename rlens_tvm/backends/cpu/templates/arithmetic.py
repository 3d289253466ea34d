"""How a product's operands are laid out and multiplied: here as float32, one term at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlens_tvm.backends.blocks import round_up
from rlens_tvm.backends.cpu.templates import tile
from rlens_tvm.backends.cpu.templates.moves import Block, pack_panel
from rlens_tvm.backends.cpu.templates.tile import Tile
from rlens_tvm.backends.template import HotLoop
from rlens_tvm.ir.dtypes import FLOAT32, DType

if TYPE_CHECKING:
    from rlens_tvm.backends.cpu.code import Code, Index, Pointer, Vector
    from rlens_tvm.backends.cpu.templates.epilogue import Quantization


@dataclass(frozen=True)
class Arithmetic:
    """A packed panel is a head, and then `pitch` weights for each term of the sum."""

    pitch: int
    weights: DType = FLOAT32  # as they are packed
    data: DType = FLOAT32  # as a tile reads it
    depth: int = 1  # the terms in one step
    shift: int = 0  # is added to the data as it is copied
    head: int = 0
    effort: float = 1.0  # cycles for a term, over those in float32

    def panel(self, start: Pointer) -> Block:
        """Its rows can be addressed at multiples of `depth`."""
        return Block(start + self.head, self.pitch, self.depth)

    def panel_elements(self, terms: int) -> int:
        return self.head + round_up(terms, self.depth) * self.pitch

    def open_panel(self, code: Code, panel: Block) -> None:
        """Comes before its first `pack`."""

    def pack(
        self, code: Code, panel: Block, first: Index, source: Block, terms: int, width: int
    ) -> None:
        """Fills so many of a panel's rows, from row `first` on."""
        pack_panel(code, panel._replace(start=panel.at(first)), source, terms, width)

    def zero(self, code: Code, quantization: Quantization) -> Vector:
        """The value in the copied data that stands for 0."""
        return code.constant(0)

    def tile(self, code: Code, rows: int, width: int) -> Tile:
        return Tile(code, rows, width)

    def hot_loop(self, rows: int, vectors: int, unroll: int) -> HotLoop:
        return tile.hot_loop(rows, vectors, unroll)
