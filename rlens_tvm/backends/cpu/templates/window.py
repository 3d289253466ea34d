"""How a tile's window meets the edges of the image, worked out while writing the code."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

from rlens_tvm.backends.blocks import ceil_div
from rlens_tvm.backends.cpu.code import Code, Index
from rlens_tvm.ops.conv2d import Conv2d

_WIDEST_SPAN = 32  # a filter row is unrolled, once for each way that it can meet the image's edge


def is_depthwise(w: Conv2d) -> bool:
    return w.groups == w.C == w.K and w.span[1] <= _WIDEST_SPAN and not w.residual


class Run(NamedTuple):
    """A tile's outputs along one axis, and which positions of its window lie inside the image."""

    outputs: int
    inside: range

    def __str__(self) -> str:
        return f"{self.outputs}_{self.inside.start}_{self.inside.stop}"


class Axis(NamedTuple):
    size: int
    outputs: int
    taps: int
    stride: int
    pad: int
    dilation: int

    @classmethod
    def down(cls, w: Conv2d) -> Self:
        return cls(w.H, w.OH, w.R, w.stride[0], w.pad[0], w.dilation[0])

    @classmethod
    def across(cls, w: Conv2d) -> Self:
        return cls(w.W, w.OW, w.S, w.stride[1], w.pad[1], w.dilation[1])

    def first(self, output: Index) -> Index:
        """Where an output's window starts. In the padding that is outside the image."""
        return output * self.stride - self.pad

    def window(self, outputs: int) -> int:
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def read(self) -> int:
        """How much of the image lies before the last window's end."""
        return max(0, min(self.size, self.window(self.outputs) - self.pad))

    def runs(self, code: Code, step: int) -> Iterator[tuple[Index, Run, int]]:
        """Yields (first output, run, repeats) inside one loop for each stretch of like tiles."""

        def run_at(output: int) -> Run:
            count, first = min(step, self.outputs - output), self.first(output)
            inside = range(max(0, -first), min(self.window(count), self.size - first))
            return Run(count, inside or range(0))

        for run, group in itertools.groupby(range(0, self.outputs, step), run_at):
            starts = list(group)
            with code.loop(len(starts)) as number:
                yield starts[0] + number * step, run, len(starts)

    def readers(self, run: Run, tap: int) -> range:
        """The outputs for which that tap lies inside the image."""
        low, end = (
            ceil_div(edge - tap * self.dilation, self.stride)
            for edge in (run.inside.start, run.inside.stop)
        )
        return range(max(low, 0), min(end, run.outputs))

    def share_inside(self) -> float:
        """Of all the taps of all the outputs."""
        whole = Run(self.outputs, range(self.pad, self.pad + self.size))
        inside = sum(len(self.readers(whole, tap)) for tap in range(self.taps))
        return inside / (self.taps * self.outputs)

    def users(self, run: Run) -> dict[int, list[tuple[int, int]]]:
        """For each position inside the image, in order, the (output, tap) pairs that read it."""
        found: dict[int, list[tuple[int, int]]] = {}
        for output, tap in itertools.product(range(run.outputs), range(self.taps)):
            if (position := output * self.stride + tap * self.dilation) in run.inside:
                found.setdefault(position, []).append((output, tap))
        return dict(sorted(found.items()))
