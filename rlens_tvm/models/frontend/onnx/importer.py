"""Imports an ONNX file. ONNX Runtime is the judge of every node, and folds the constant ones."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from rlens_tvm.models.frontend.onnx import files, old_opsets
from rlens_tvm.models.frontend.onnx.files import value_of
from rlens_tvm.models.frontend.selection import (
    UNNAMED,
    Dimensions,
    Selection,
    require_names,
    typed_input,
)
from rlens_tvm.models.frontend.translation import Call, translate
from rlens_tvm.models.graph.nodes import Graph, Node, Original, constant
from rlens_tvm.models.graph.refusals import Refusal, Unsupported, all_at_once
from rlens_tvm.support.errors import InputError, quote

Scope = MutableMapping[str, Node]
_IR_VERSION = 10  # of what ONNX Runtime is given, which may not know the latest
_LATEST = [helper.make_opsetid("", onnx.defs.onnx_opset_version())]
_INTEGER_PRODUCTS = {"MatMulInteger", "QLinearMatMul", "ConvInteger", "QLinearConv"}


def read_onnx(path: Path, selection: Selection) -> Graph:
    model, weights = files.load(path)
    graph = model.graph
    sources = [value.name for value in graph.input if value.name not in weights]
    require_names(selection, [*sources, *(name for node in graph.node for name in node.output)])
    outputs = selection.outputs or [value.name for value in graph.output]
    fed = list(dict.fromkeys([*selection.inputs, *sources]))
    needed, wanted = _needed(graph.node, fed, outputs)

    described = onnx.shape_inference.infer_shapes(model).graph if selection.inputs else graph
    values = *described.value_info, *graph.input, *graph.output
    types = {value.name: value.type.tensor_type for value in values}
    declared = {name: _declared(types.get(name)) for name in fed}
    sizes = Dimensions(selection, {name: shape for name, (_, shape) in declared.items()})
    # With no selection, an input that nothing uses keeps its place among the arguments.
    kept = (name for name in fed if name in wanted or not (selection.inputs or selection.outputs))
    inputs = {k: typed_input(k, declared[k][0], shape) for k, shape in sizes.shapes(kept).items()}
    nodes = {name: _constant(name, weights[name]) for name in wanted.intersection(weights)} | inputs
    _import_all(needed, nodes, wanted, model.opset_import)
    if missing := [name for name in outputs if name not in nodes]:
        raise InputError(f"nothing in {quote(path)} makes {quote(missing[0])}")
    has_integers = any(node.op_type in _INTEGER_PRODUCTS for node in needed)
    original = partial(_original, path, inputs, list(dict.fromkeys(outputs)), has_integers)
    return Graph(inputs, {name: nodes[name] for name in outputs}, sizes.dims, original)


def _original(
    path: Path, inputs: Mapping[str, Node], outputs: list[str], has_integers: bool
) -> Original:
    """ONNX Runtime on the file's own nodes, in the file's own opset."""
    settings = onnxruntime.SessionOptions()
    if has_integers:  # only its optimiser can keep their sums from saturating
        settings.add_session_config_entry("session.x64quantprecision", "1")
    else:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = _session(_part(path, inputs, outputs), settings)
    except Exception:  # its errors have no common base
        return lambda _: None

    def run(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        feeds = {name: x.contiguous().numpy() for name, x in zip(inputs, arguments, strict=True)}
        with suppress(Exception):
            return list(map(torch.tensor, session.run(outputs, feeds)))
        return None

    return run


def _part(path: Path, inputs: Mapping[str, Node], outputs: Sequence[str]) -> Any:
    """The file without what `--input` and `--output` leave out."""
    graph = (model := files.read(path)).graph
    needed, wanted = _needed(graph.node, list(inputs), outputs)
    made, stored = {name for node in needed for name in node.output}, wanted.difference(inputs)
    for number in reversed(range(len(graph.node))):
        if made.isdisjoint(filter(None, graph.node[number].output)):
            del graph.node[number]
    for number in reversed(range(len(graph.initializer))):
        if graph.initializer[number].name not in stored:
            del graph.initializer[number]
    del graph.input[:], graph.output[:], graph.value_info[:]
    for name, x in inputs.items():
        kind = files.type_of(x).tensor_type.elem_type
        graph.input.append(helper.make_tensor_value_info(name, kind, None))
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    return model


def _constant(name: str, array: Any) -> Node:
    if isinstance(array, onnx.TensorProto):
        array = numpy_helper.to_array(array).copy()
    try:
        return constant(array)
    except TypeError:
        raise InputError(f"the tensor {quote(name)} is {array.dtype}, which we lack") from None


def _import_all(needed: Any, nodes: Scope, wanted: set[str], opsets: Any) -> None:
    """It goes on after a node that it must refuse, to name all of them at once."""
    refusals, unknown = list[Refusal](), set[str]()
    for node in needed:
        try:
            if unknown.isdisjoint(_reads(node)):
                nodes.update(_import(node, nodes, wanted, opsets))
                continue
            unknown.update(filter(None, node.output))
            if not _is_known_kind(node, opsets):
                raise Refusal(_describe(node), node.op_type)
        except Refusal as refusal:
            refusal.ends = [name for name in node.input if name in nodes and nodes[name].inputs]
            refusals.append(refusal)
            for number, name in enumerate(node.output):
                if number in refusal.stand_ins:
                    nodes[name] = refusal.stand_ins[number]
                elif name:
                    unknown.add(name)
    if refusals:
        raise all_at_once(refusals)


def _reads(node: Any) -> Iterator[str]:
    """Its inputs, and those of the nodes inside it."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        yield from (name for inner in attribute.g.node for name in _reads(inner))


def _needed(nodes: Any, fed: Sequence[str], outputs: Sequence[str]) -> tuple[list[Any], set[str]]:
    needed, wanted = [], set(outputs)
    for node in reversed(nodes):
        if wanted.intersection(node.output).difference(fed):
            needed.append(node)
            wanted.update(_reads(node))
    return needed[::-1], wanted


def _declared(kind: Any) -> tuple[str, list[int | str] | None]:
    if kind is None:
        return "float32", None
    sizes = [d.dim_value if d.dim_value > 0 else d.dim_param or UNNAMED for d in kind.shape.dim]
    return files.type_name(kind.elem_type), sizes if kind.HasField("shape") else None


def _full_name(node: Any) -> str:
    return f"{node.domain.removeprefix('ai.onnx') and node.domain + '.'}{node.op_type}"


def _describe(node: Any) -> str:
    settings = (f"{a.name}={value_of(a)}" for a in node.attribute if not a.HasField("g"))
    shown = " ".join([_full_name(node), *settings])
    return f"node {quote(node.name or node.output[0])} ({quote(shown)})"


def _is_known_kind(node: Any, opsets: Any) -> bool:
    kind = _full_name(node)
    is_ours = kind in ("Constant", "If") or old_opsets.translator_of(kind, opsets)
    return bool(is_ours) or files.is_function(node, opsets)


def _import(node: Any, nodes: Scope, wanted: set[str], opsets: Any) -> dict[str, Node]:
    names = {n: name for n, name in enumerate(node.output) if name in wanted and name not in nodes}
    what, kind, attributes = _describe(node), _full_name(node), files.attributes_of(node)
    if lacking := [name for name in node.input if name and name not in nodes]:
        raise Refusal(what, kind, Unsupported(f"nothing makes {quote(lacking[0])}"))
    operands: Mapping[str, Node] = {name: nodes[name] for name in node.input if name}
    if kind == "Constant" and "value" in attributes:
        return {name: _constant(name, attributes["value"]) for name in names.values()}
    if kind == "If" and (test := operands[node.input[0]].number) is not None:
        branch = attributes["then_branch" if test else "else_branch"]
        own = {tensor.name: _constant(tensor.name, tensor) for tensor in branch.initializer}
        ends = {branch.output[n].name: name for n, name in names.items()}
        return _import_inside(node, branch.node, ChainMap(own, nodes), ends, opsets)
    try:
        node, operands, opsets = old_opsets.runnable(node, operands, opsets)
    except Unsupported as error:
        raise Refusal(what, kind, error) from None
    return _import_operator(what, node, operands, names, opsets)


def _import_operator(
    what: str, node: Any, operands: Mapping[str, Node], names: Mapping[int, str], opsets: Any
) -> dict[str, Node]:
    """`names` are those of the results that are wanted, by position."""
    translator = old_opsets.translator_of(kind := _full_name(node), opsets)
    sessions: list[Any] = []

    def reference(probe: Mapping[Node, torch.Tensor]) -> dict[int, torch.Tensor]:
        sessions[:] = sessions or [_session(_alone(node, operands, opsets))]
        feeds = {k: probe.get(x, x.value).contiguous().numpy() for k, x in operands.items()}
        results = sessions[0].run(list(names.values()), feeds)
        return dict(zip(names, map(torch.from_numpy, results), strict=True))

    is_fixed = all(operand.is_constant for operand in operands.values())
    if is_fixed and kind != "DequantizeLinear" and not _varies(node, operands):
        with suppress(Exception):  # the translation then says what is wrong
            return {names[n]: constant(value) for n, value in reference({}).items()}
    inputs = [operands.get(name) for name in node.input]
    if not translator and (body := files.body_of(node, opsets, inputs)):
        given = {name: x for name, x in zip(body.input, inputs, strict=False) if x}
        ends = {body.output[n]: name for n, name in names.items()}
        return _import_inside(node, body.node, given, ends, body.opset_import)
    while inputs and inputs[-1] is None:
        inputs.pop()
    offered = _defaults(node, opsets) | {"output_count": len(node.output)}
    call = Call(what, kind, list(operands.values()), inputs, files.attributes_of(node), offered)
    return {names[n]: x for n, x in translate(translator, call, reference).items()}


def _import_inside(
    outer: Any, inner: Any, scope: Scope, ends: Mapping[str, str], opsets: Any
) -> dict[str, Node]:
    """`ends` gives the outer node's name for each result of the inner ones."""
    needed, wanted = _needed(inner, [], list(ends))
    try:
        for node in needed:
            scope.update(_import(node, scope, wanted, opsets))
    except Refusal as refusal:
        raise Refusal(_describe(outer), outer.op_type, refusal.cause) from None
    return {name: scope[own] for own, name in ends.items()}


def _varies(node: Any, operands: Mapping[str, Node]) -> bool:
    """Whether it may draw random numbers, and so cannot be folded into a constant."""
    if node.op_type == "Dropout":
        return any(name and operands[name].number for name in node.input[2:])
    inner = (step for attribute in node.attribute for step in attribute.g.node)
    draws = node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
    return draws or any(step.op_type == "Dropout" or _varies(step, {}) for step in inner)


def _defaults(node: Any, opsets: Any) -> dict[str, Any]:
    """The latest opset's serve for attributes, or whole operators, that the file's own lacks."""
    latest, own = (files.defaults_of(files.schema_of(node, o)) for o in (_LATEST, opsets))
    return latest | own


def _alone(node: Any, operands: Mapping[str, Node], opsets: Any) -> Any:
    inputs = [helper.make_value_info(name, files.type_of(x)) for name, x in operands.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "node", inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets)


def _session(model: Any, settings: Any = None) -> Any:
    settings = settings or onnxruntime.SessionOptions()
    settings.enable_cpu_mem_arena = False  # a constant would keep all of it alive
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    model.ir_version = _IR_VERSION
    text = model.SerializeToString()
    del model  # a whole one is large
    return onnxruntime.InferenceSession(text, settings, ["CPUExecutionProvider"])
