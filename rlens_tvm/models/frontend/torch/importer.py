"""Imports what torch.export makes."""

import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from rlens_tvm.models.frontend.selection import Selection, require_names, typed_input
from rlens_tvm.models.frontend.torch import aliases
from rlens_tvm.models.frontend.torch.decompositions import decompositions
from rlens_tvm.models.frontend.torch.dims import read_sizes, sizes_from_zero
from rlens_tvm.models.frontend.torch.nodes import (
    Symbols,
    describe,
    import_node,
    size_of,
    translator_of,
)
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.nodes import Graph, Node, constant, evaluate
from rlens_tvm.models.graph.refusals import Cut, Refusal, Unsupported, all_at_once
from rlens_tvm.models.graph.torch_types import type_name
from rlens_tvm.support.errors import InputError, quote


def export_module(module: torch.nn.Module, inputs: Sequence[Any]) -> ExportedProgram:
    try:
        return torch.export.export(module, tuple(inputs))
    except Exception as error:
        said = str(error).strip().partition("\n")[0]
        raise InputError(f"torch.export cannot trace the module: {said}") from None


def read_program(program: ExportedProgram, selection: Selection) -> Graph:
    """A Dim with no `min` also starts at 0, so a range does only if the model can take that."""
    arguments, core = _arguments(program), _in_core_operators(program)

    def read(emptiable: Collection[str]) -> Graph:
        graph = _read(core, selection, *read_sizes(program, arguments, selection, emptiable))
        if emptiable:
            _try_empty(graph)
        return graph

    if wanted := sizes_from_zero(program, arguments, selection):
        with suppress(InputError):
            return read(wanted)
    graph, kept = read(()), list[str]()
    for name in wanted if wanted[1:] else ():
        with suppress(InputError):
            graph = read([*kept, name])
            kept.append(name)
    return graph


def _try_empty(graph: Graph) -> None:
    for binding in ({dim.name: 0} for dim in graph.dims if dim.low == 0):
        inputs = graph.inputs.values()
        given = {x: torch.ones(sizes.at(x.shape, binding), dtype=x.value.dtype) for x in inputs}
        try:
            evaluate(list(graph.outputs.values()), given, binding)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            raise InputError(f"the model cannot take an empty input: {error}") from None


def _read(
    program: ExportedProgram, selection: Selection, dims: Sequence[sizes.Dim], symbols: Symbols
) -> Graph:
    by_name = {node.name: node for node in program.graph.nodes if node.op != "output"}
    results = _results(program)
    require_names(selection, [*results, *by_name])
    outputs = {name: (by_name | results)[name] for name in selection.outputs} or results
    fed = [by_name[name] for name in dict.fromkeys([*selection.inputs, *_arguments(program)])]
    wanted = set(outputs.values())
    for node in reversed(program.graph.nodes):
        if node in wanted and node not in fed:
            wanted.update(node.all_input_nodes)

    nodes: dict[fx.Node, Any] = {node: constant(value) for node, value in _weights(program).items()}
    inputs: dict[str, Node] = {}
    for node in (n for n in fed if n in wanted or not (selection.inputs or selection.outputs)):
        value = node.meta["val"]
        shape = [size_of(size, symbols) for size in value.shape]
        try:
            inputs[node.name] = nodes[node] = typed_input(node.name, type_name(value.dtype), shape)
        except Unsupported as error:
            raise Refusal(f"the input {quote(node.name)}", "", error) from None
    _import_all([n for n in program.graph.nodes if n in wanted and n not in nodes], nodes, symbols)
    if several := [name for name, node in outputs.items() if not isinstance(nodes[node], Node)]:
        raise InputError(f"{quote(several[0])} is not one tensor")
    return Graph(inputs, {name: nodes[node] for name, node in outputs.items()}, dims)


def _import_all(needed: Sequence[fx.Node], nodes: dict[fx.Node, Any], symbols: Symbols) -> None:
    """It goes on after a node that it must refuse, to name all of them at once."""
    refusals = list[Refusal]()
    cut = Cut()
    for node in needed:
        refused = len(refusals)
        try:
            if all(source in nodes for source in node.all_input_nodes):
                nodes[node] = import_node(node, nodes, symbols)
            elif isinstance(node.target, torch._ops.OpOverload) and not translator_of(node):
                is_size = isinstance(node.meta.get("val"), torch.SymInt)
                refusals += [Refusal(*describe(node))] * (not is_size)
        except Refusal as refusal:
            refusals.append(refusal)
            if refusal.stand_ins:
                is_one = isinstance(node.meta.get("val"), Tensor)
                nodes[node] = refusal.stand_ins[0] if is_one else refusal.stand_ins
        reads = {n.name: bool(getattr(nodes.get(n), "inputs", ())) for n in node.all_input_nodes}
        cut.note(reads, [node.name], len(refusals) > refused)
    if refusals:
        raise all_at_once(refusals, cut)


def _in_core_operators(program: ExportedProgram) -> ExportedProgram:
    if aliases.changes_uneven_view(program.graph_module):
        raise InputError(
            "the model changes an expanded or unfolded tensor in place; clone it first"
        )
    with warnings.catch_warnings(action="ignore"), aliases.for_idle_dropouts(program.graph_module):
        try:
            program = program.run_decompositions(dict(decompositions()))
        except Exception as error:
            raise InputError(f"torch cannot make the model functional: {error!s:.200}") from None
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            advice = "; if it is in training mode, call eval() first" * ("running_" in spec.target)
            raise InputError(
                f"the model changes {quote(spec.target)} as it runs, and a library cannot{advice}"
            )
    return program


def _weights(program: ExportedProgram) -> dict[fx.Node, Tensor]:
    stored = {**program.state_dict, **program.constants}
    nodes, specs = program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
    names = {node: spec.target for node, spec in zip(nodes, specs, strict=True)}
    return {node: stored[name].detach().cpu() for node, name in names.items() if name in stored}


def _arguments(program: ExportedProgram) -> dict[str, Any]:
    specs = program.graph_signature.input_specs
    given = {spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT}
    nodes = (node for node in program.graph.find_nodes(op="placeholder") if node.name in given)
    return {n.name: n.meta["val"] for n in nodes if isinstance(n.meta.get("val"), Tensor)}


def _results(program: ExportedProgram) -> dict[str, fx.Node]:
    """By the keys of the dictionary that the model returns, if it does."""
    leaves = program.graph.output_node().args[0]
    tree = program.call_spec.out_spec
    is_flat = isinstance(tree.context, list) and len(tree.context) == len(leaves)
    names = map(str, tree.context) if is_flat else (f"output{n}" for n in range(len(leaves)))
    pairs = zip(names, leaves, strict=True)
    return {name: leaf for name, leaf in pairs if isinstance(leaf, fx.Node)}
