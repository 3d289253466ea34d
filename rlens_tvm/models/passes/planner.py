"""Turns a graph into steps, by the passes in PASSES."""

from collections import Counter
from dataclasses import replace

from rlens_tvm.backends.cpu.templates.paired import LEAST_SIDE
from rlens_tvm.ir.dtypes import BFLOAT16, FLOAT16
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.codegen.program import Layer, Program, Routine, typical_sizes
from rlens_tvm.models.codegen.terms import Literal
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph.nodes import Graph, Node, in_order
from rlens_tvm.models.graph.sizes import at, bounds
from rlens_tvm.models.graph.torch_types import CARRIED
from rlens_tvm.models.passes.bands import run_depth_first
from rlens_tvm.models.passes.fusion import OpenLayers
from rlens_tvm.models.passes.narrow import keep_halves
from rlens_tvm.models.passes.patterns import match_patterns
from rlens_tvm.models.passes.state import place_states, replace_states
from rlens_tvm.search.chosen import COLD_BYTES
from rlens_tvm.support.errors import InputError, quote


def place_arguments(places: Places) -> None:
    for name, node in places.graph.inputs.items():
        if name not in places.graph.states:
            places[node] = places.program.arguments[name] = _port(places, name, node)
            places[node] = places.dense(node, None, node.dtype)


def _port(places: Places, name: str, node: Node) -> View:
    return View.new(node.shape, None, FLOAT16 if name in places.graph.half_ports else node.dtype)


def lower_and_fuse(places: Places) -> None:
    """One pass, since whether a node can join a layer depends on how its operands were laid out."""
    outputs, layers = places.graph.ends, OpenLayers(places)
    order = in_order(outputs, places.graph.inputs.values())
    uses = Counter([*outputs, *(source for node in order for source in node.inputs)])
    for node in (node for node in order if not node.is_constant):
        made = layers.fuse(node) or node.op.lower(places, node)
        if isinstance(made, Layer | Routine):
            places.steps.append(made)
        places[node] = made.out if isinstance(made, Layer | Routine) else made
        if uses[node] == 1:
            layers.note(node, made)
        elif not isinstance(made, Literal):
            places.view(node)


def place_results(places: Places) -> None:
    program = places.program
    for name, node in places.graph.outputs.items():
        if name in places.graph.states.values():
            continue
        if node.value.dtype not in CARRIED or not node.value.numel():
            raise InputError(f"the output {quote(name)} is empty, or of a type that we lack")
        view, own = places.dense(node), _port(places, name, node)
        taken = [v.buffer for v in (*program.arguments.values(), *program.results.values())]
        taken += [state.old.buffer for state in program.states]
        # A caller's array takes the buffer's place, so that must be no larger at any size.
        is_whole = view.offset == 0 and (view.buffer.size, view.dtype) == (
            own.buffer.size,
            own.dtype,
        )
        is_free = is_whole and view.buffer not in taken and not view.is_constant
        program.results[name] = view if is_free else places.write(view, own)


def mark_cold(places: Places) -> None:
    fixed = [layer for layer in places.program.layers if layer.workload.const]
    if sum(layer.workload.tensors[1].nbytes for layer in fixed) > COLD_BYTES:
        for layer in fixed:
            layer.workload = replace(layer.workload, cold=True)


def mark_few_rows(places: Places) -> None:
    """Paired tiles gain a tenth on many rows. On few they lose less, unless they must pack B."""
    layers, typical = places.program.layers, typical_sizes(places.graph.dims)
    writes_tokens = any(layer.when != 1 for layer in layers)
    for layer in layers:
        goes_by_typical = layer.workload.const and not writes_tokens
        rows = (at(size, typical) if goes_by_typical else bounds(size)[0] for size in layer.sizes)
        layer.has_few_rows = any(count < LEAST_SIDE for count in rows)


# Buffers get their addresses later, for each target, in backends/arena.py.
PASSES = (
    match_patterns,  # attention, layer norm, GELU, SiLU, products of integers; twins become one
    match_patterns,  # again, for the nodes that the first round made
    place_arguments,
    place_states,
    lower_and_fuse,  # a node joins the layer before it, or else its operator lowers it
    place_results,
    replace_states,
    keep_halves,
    mark_cold,
    mark_few_rows,
    run_depth_first,
)


def plan(graph: Graph, precision: str = "float32", threads: int = 1) -> Program:
    places = Places(graph, bfloat16=precision == BFLOAT16, threads=threads)
    for run in PASSES:
        run(places)
    return places.program
