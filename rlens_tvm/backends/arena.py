"""Gives every buffer a fixed address, and shares it between those that never live together."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

ALIGNMENT = 64


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Buffer = TypeVar("Buffer", bound=_Sized)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place(uses: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """From the buffers of each step in order, their offsets and the bytes that all need."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            lives[buffer] = lives.get(buffer, (step,))[0], step
    offsets: dict[Buffer, int] = {}
    alive: list[list[tuple[int, int]]] = [[] for _ in uses]  # the spans that are taken at each step
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        steps, offset = alive[lives[buffer][0] : lives[buffer][1] + 1], 0
        for start, end in sorted(set().union(*steps)):
            if offset + buffer.nbytes <= start:
                break
            offset = max(offset, aligned(end))
        offsets[buffer] = offset
        for taken in steps:
            taken.append((offset, offset + buffer.nbytes))
    return offsets, max((aligned(at + buffer.nbytes) for buffer, at in offsets.items()), default=0)
