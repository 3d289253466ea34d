"""Gives every buffer a fixed address, and shares it between those that never live together."""

from collections.abc import Collection, Sequence

from rlens_tvm.models.program import Buffer, Layer, Program, View
from rlens_tvm.ops.workload import Workload

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def overwritten(program: Program, able: Collection[Workload]) -> dict[Buffer, Buffer]:
    """Outputs that can take the place of a residual, which spares the caches a whole tensor."""
    needed = {view.buffer for view in (*program.arguments.values(), *program.results.values())}
    ports, pairs = set(needed), []
    for step in reversed(program.steps):
        if not isinstance(step, Layer):
            needed.update(view.buffer for view in step.tensors)
            continue
        read = step.data, step.weights, step.bias
        needed.update(view.buffer for view in read if isinstance(view, View))
        if step.residual:
            out, old = step.out.buffer, step.residual.buffer
            is_free = old not in needed and old.content is None and out not in ports
            if is_free and old.nbytes == out.nbytes and step.workload in able:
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
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        (born, dies), offset = lives[buffer], 0
        others = (other for other in offsets if lives[other][0] <= dies and born <= lives[other][1])
        for other in sorted(others, key=offsets.__getitem__):
            if offset + buffer.nbytes <= offsets[other]:
                break
            offset = max(offset, aligned(offsets[other] + other.nbytes))
        offsets[buffer] = offset
    return offsets, max((aligned(at + buffer.nbytes) for buffer, at in offsets.items()), default=0)
