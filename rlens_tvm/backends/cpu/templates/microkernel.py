"""The record of an inner loop: its step, its packing, its registers and its cost.

This one multiplies float32, a term at a time. The others are subclasses, listed in tiled.py.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self

from rlens_tvm.backends.blocks import ceil_div, pieces, round_up
from rlens_tvm.backends.cpu.code import Code, Index, Pointer, Vector
from rlens_tvm.backends.cpu.templates.epilogue import Quantization
from rlens_tvm.backends.cpu.templates.moves import Block, clear, copy, pack_panel
from rlens_tvm.backends.cpu.templates.tile import LONGEST_SUM, Tile
from rlens_tvm.backends.template import HotLoop
from rlens_tvm.ir.cores import float_pipes
from rlens_tvm.ir.dtypes import FLOAT32, DType
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.workload import Workload

_LATENCY = 4  # of a multiply-add, in cycles


class Packs(IntEnum):
    """The operands that a loop can read only in a layout of its own."""

    NOTHING = 0
    WEIGHTS = 1
    BOTH = 2


class Ports(NamedTuple):
    """The instructions in one step of a tile, by the pair of pipes that runs them."""

    multiply: float
    load: float
    add: float = 0  # unless a core has pipes for them, they take the multipliers'
    chain: int = 1  # the multiply-adds that one sum waits for


@dataclass(frozen=True)
class Microkernel:
    """For a tile of `mr` rows by `nv` vectors.

    A packed panel is a head, and then `pitch` weights for each term of the sum.
    """

    prefix: ClassVar[str] = ""  # of its schedules' names, as in narrow_gemm
    packs: ClassVar[Packs] = Packs.NOTHING
    rounds_more: ClassVar[bool] = False  # than a plain sum does
    longest_sum: ClassVar[int] = LONGEST_SUM  # the terms that it may add up in one chain
    row_head: ClassVar[int] = 0  # the elements that a packed row needs beyond its terms

    target: Target
    mr: int
    nv: int
    weights: DType = FLOAT32  # as they are packed
    data: DType = FLOAT32  # as a tile reads it
    depth: int = 1  # the terms in one step
    shift: int = 0  # is added to the data as it is copied

    # Where it serves

    @classmethod
    def takes(cls, workload: Workload) -> bool:
        return not workload.is_quantized

    @classmethod
    def suits(cls, workload: Any, target: Target) -> bool:
        """Whether the search should try it there."""
        return True

    @classmethod
    def make(cls, workload: Any, target: Target, mr: int, nv: int, keeps_type: bool) -> Self:
        """With `keeps_type`, narrow weights are widened as they are read, and not when packed."""
        return cls(target, mr, nv, workload.weights_dtype if keeps_type else FLOAT32)

    # Its step

    def tile(self, code: Code, rows: int, width: int) -> Tile:
        return Tile(code, rows, width)

    def steps(
        self, code: Code, strip: Block, total: int, extent: Index, unroll: int
    ) -> Iterator[tuple[Index, int]]:
        """Over a slice of `extent` terms, in a sum of `total`."""
        return code.tiles(total, unroll * self.depth, extent)

    def is_unsafe(self, code: Code, strip: Block, panel: Block) -> Any:
        """Whether its step may break the rule on accuracy for these packed operands."""
        return False

    def unpack(self, code: Code, to: Block, panel: Block, terms: Index, width: int) -> Block:
        """Where it may, a plain tile reads the data as it lies, and these weights. `to` is free."""
        return panel

    def hot_loop(self, unroll: int) -> HotLoop:
        return HotLoop(self.mr * self.nv, self.nv, self.mr, unroll, chain=unroll)

    def ports(self, rows: int, vectors: int) -> Ports:
        return Ports(multiply=rows * vectors, load=rows + vectors)

    def packing_cycles(self, terms: int) -> tuple[float, float]:
        """For a vector of the data and one of the weights, beyond copying them."""
        return 0, 0

    def step_cycles(self, rows: int, width: int) -> float:
        """For one step of the sum, over a whole output."""
        return _step_cycles(self, rows, width)

    # Its packing

    @property
    def pitch(self) -> int:
        return self.nv * self.target.lanes

    @property
    def head(self) -> int:
        return 0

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

    def reads_in_place(self, dtype: DType, is_row_major: bool, terms: int) -> bool:
        """Whether its step can take such data as it lies."""
        return True

    def pack_data(self, code: Code, strip: Block, source: Block, rows: int, terms: int) -> None:
        copy(code, strip, source, rows, terms, self.shift)
        if unfilled := -terms % self.depth:
            clear(code, strip._replace(start=strip.at(0, terms)), rows, unfilled)

    def zero(self, code: Code, quantization: Quantization) -> Vector:
        """The value in the copied data that stands for 0."""
        return code.constant(0)


@cache
def _step_cycles(loop: Microkernel, rows: int, width: int) -> float:
    cycles, pipes = 0.0, float_pipes(loop.target.mcpu)
    for height, strips in pieces(rows, loop.mr):
        for vectors, panels in pieces(ceil_div(width, loop.target.lanes), loop.nv):
            ports = loop.ports(height, vectors)
            busiest = max(ports.multiply / 2, (ports.multiply + ports.add) / pipes, ports.load / 2)
            tile = max(busiest, _LATENCY * ports.chain) + ports.load / 25 + 0.1
            cycles += strips * panels * tile
    return cycles
