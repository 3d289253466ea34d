"""Imports what torch.export makes."""

import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from rlens_tvm.models.graph import Graph, Node, Selection, constant
from rlens_tvm.models.selecting import fixed_shape, float_input, require_names
from rlens_tvm.models.torch_nodes import (
    changes_expanded_memory,
    decompositions,
    idle_dropouts_as_aliases,
    import_node,
)
from rlens_tvm.support.errors import InputError, quote


def read_pt2(path: Path, selection: Selection) -> Graph:
    try:
        zipfile.ZipFile(path).close()  # torch would say it with two pages of traceback
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            program = torch.export.load(file)
    except Exception as error:
        raise InputError(f"cannot read {quote(path)} as a torch.export file: {error}") from None
    return read_program(program, selection)


def export_module(
    module: torch.nn.Module, inputs: Sequence[Any], **keywords: Any
) -> ExportedProgram:
    try:
        return torch.export.export(module, tuple(inputs), keywords)
    except Exception as error:
        said = str(error).strip().partition("\n")[0]
        raise InputError(f"torch.export cannot trace the module: {said}") from None


def read_program(program: ExportedProgram, selection: Selection) -> Graph:
    program = _in_core_operators(_with_fixed_shapes(program, selection))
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
        dtype, shape = str(node.meta["val"].dtype).removeprefix("torch."), node.meta["val"].shape
        inputs[node.name] = nodes[node] = float_input(node.name, dtype, shape)
    for node in program.graph.nodes:
        if node in wanted and node not in nodes:
            nodes[node] = import_node(node, nodes)
    if several := [name for name, node in outputs.items() if not isinstance(nodes[node], Node)]:
        raise InputError(f"{quote(several[0])} is not one tensor")
    return Graph(inputs, {name: nodes[node] for name, node in outputs.items()})


def _in_core_operators(program: ExportedProgram) -> ExportedProgram:
    if changes_expanded_memory(program.graph_module):
        raise InputError("the model changes an expanded tensor in place; clone it first")
    with warnings.catch_warnings(action="ignore"), idle_dropouts_as_aliases(program.graph_module):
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
    pairs = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    return {
        node: stored[spec.target].detach().cpu() for node, spec in pairs if spec.target in stored
    }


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
    return {
        name: leaf for name, leaf in zip(names, leaves, strict=True) if isinstance(leaf, fx.Node)
    }


def _with_fixed_shapes(program: ExportedProgram, selection: Selection) -> ExportedProgram:
    arguments, examples = _arguments(program), {}
    for name, value in arguments.items():
        declared = [size if isinstance(size, int) else str(size) for size in value.shape]
        examples[name] = fixed_shape(name, declared, selection)
    if not program.range_constraints:
        return program
    leaves = [
        torch.zeros(examples[leaf], dtype=arguments[leaf].dtype) if leaf in arguments else leaf
        for leaf in program.graph_signature.user_inputs
    ]
    positional, keywords = program.call_spec.in_spec.unflatten(leaves)
    return export_module(program.module(check_guards=False), positional, **keywords)
