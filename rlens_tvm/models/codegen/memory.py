"""Finds the layers that can write over their residual."""

from collections.abc import Collection

from rlens_tvm.models.codegen.program import Kind, Layer, Program
from rlens_tvm.models.codegen.views import Buffer, View
from rlens_tvm.models.graph.sizes import product


def overwritten(program: Program, able: Collection[Kind]) -> dict[Buffer, Buffer]:
    """Outputs that can take the place of a residual, which spares the caches a whole tensor."""
    needed = {view.buffer for view in (*program.arguments.values(), *program.results.values())}
    needed.update(state.old.buffer for state in program.states)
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
            is_whole = product(step.out.shape) * step.out.dtype.nbytes == out.size == old.size
            if is_free and is_whole and step.kind in able:
                pairs.append((out, old))
            needed.add(old)
    homes: dict[Buffer, Buffer] = {}
    for out, old in reversed(pairs):
        homes[out] = homes.get(old, old)
    return homes
