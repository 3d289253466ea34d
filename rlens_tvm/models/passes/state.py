"""Outputs that become inputs of the next run, in buffers that the library keeps.

A state's buffer is laid out for its largest sizes. So one that only grows at its end, as a cache of
keys does, is extended in place. Any other is replaced once the run can no longer fail.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlens_tvm.ir.spec import MAX_LENGTH
from rlens_tvm.models import operators as ops
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.codegen.program import State
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph.nodes import Graph
from rlens_tvm.models.graph.sizes import Dim, Extent, largest
from rlens_tvm.support.errors import InputError, quote, suggest


def with_states(graph: Graph, patterns: Sequence[str]) -> Graph:
    pairs = [pair for pattern in patterns for pair in _pairs(graph, pattern)]
    if len(states := dict(pairs)) < len(set(pairs)):
        raise InputError("--state gives one input two outputs")
    if not graph.outputs.keys() - set(states.values()):
        raise InputError("--state leaves the model no output")
    _advances(graph := replace(graph, states=states))
    return graph


def _pairs(graph: Graph, pattern: str) -> Iterator[tuple[str, str]]:
    sides = [side.strip().split("*") for side in pattern.split("=")]
    if len(sides) != 2 or not len(sides[0]) == len(sides[1]) <= 3 or len(pattern) > MAX_LENGTH:
        raise InputError(f"--state must be like 'past.*=present.*', not {quote(pattern)}")
    form = re.compile("(.*)".join(map(re.escape, sides[0])), re.DOTALL)
    if not (matches := list(filter(None, map(form.fullmatch, graph.inputs)))):
        name = "*".join(sides[0])
        raise InputError(f"--state: no input is like {quote(name)}{suggest(name, graph.inputs)}")
    for match in matches:
        name = "".join(map("".join, zip(sides[1], [*match.groups(), ""], strict=True)))
        if name not in graph.outputs:
            hint = suggest(name, graph.outputs)
            raise InputError(f"--state: {quote(match[0])} has no output {quote(name)}{hint}")
        yield match[0], name


def _advances(graph: Graph) -> dict[Dim, Extent]:
    """What each size that grows becomes after a run."""
    dims, advances = {dim.size: dim for dim in graph.dims}, dict[Dim, Extent]()
    axes = []
    for old, new in graph.states.items():
        x, y = graph.inputs[old], graph.outputs[new]
        unlike = f"--state: {quote(new)} is {y.dtype} {list(y.shape)}, which cannot follow "
        unlike += f"{quote(old)}, {x.dtype} {list(x.shape)}"
        if (x.dtype, x.rank) != (y.dtype, y.rank):
            raise InputError(unlike)
        axes += [(*pair, unlike) for pair in zip(x.shape, y.shape, strict=True)]
    for size, following, _ in axes:
        if size != following and size in dims:
            advances[dims[size]] = following
    for size, following, unlike in axes:
        if following != (advances.get(dims[size], size) if size in dims else size):
            raise InputError(unlike)
    for dim in (dim for dim in advances if dim.low):
        raise InputError(f"a state starts empty, so --dim {quote(dim.name)} must start at 0")
    return advances


def place_states(places: Places) -> None:
    graph, program = places.graph, places.program
    program.advances = _advances(graph)
    for old, new in graph.states.items():
        x, y = graph.inputs[old], graph.outputs[new]
        room = [max(map(largest, pair)) for pair in zip(x.shape, y.shape, strict=True)]
        whole = View.new(room, None, x.dtype)
        places[x], following = (replace(whole, shape=own.shape) for own in (x, y))
        program.states.append(State(old, new, places.view(x), following))
        if y.op is ops.CONCAT and y.inputs[0] is x:
            places.extended[y] = following


def replace_states(places: Places) -> None:
    """One may be made from another's old values, so all are computed before any is written."""
    graph, moves = places.graph, []
    kept = {state.old.buffer for state in places.program.states}
    for state in places.program.states:
        if (view := places.view(node := graph.outputs[state.output])) != state.new:
            is_old = view.buffer in kept
            moves.append((places.write(view, View.like(node)) if is_old else view, state.new))
    for move in moves:
        places.write(*move)
