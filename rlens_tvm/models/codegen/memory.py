"""Gives every buffer a fixed address, and shares it between those that never live together."""

from collections.abc import Collection, Sequence

from rlens_tvm.models.codegen.program import Kind, Layer, Program
from rlens_tvm.models.codegen.views import Buffer, View

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def overwritten(program: Program, able: Collection[Kind]) -> dict[Buffer, Buffer]:
    """Outputs that can take the place of a residual, which spares the caches a whole tensor."""
    needed = {view.buffer for view in (*program.arguments.values(), *program.results.values())}
    ports, pairs = set(needed), []
    for step in reversed(program.steps):
        if not isinstance(step, Layer):
            needed.update(view.buffer for view in step.tensors)
            continue
        read = step.data, step.weights, *(v for k, v in step.more.items() if k != "residual")
        needed.update(view.buffer for view in read if isinstance(view, View))
        if step.residual:
            out, old = step.out.buffer, step.residual.buffer
            is_free = old not in needed and old.content is None and out not in ports
            if is_free and old.size == out.size and step.kind in able:
                pairs.append((out, old))
            needed.add(old)
    homes: dict[Buffer, Buffer] = {}
    for out, old in reversed(pairs):
        homes[out] = homes.get(old, old)
    return homes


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
