"""Imports an ONNX file. ONNX Runtime is the judge of every node, and folds the constant ones."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import torch
from onnx import helper, numpy_helper

from rlens_tvm.ir.dtypes import FLOAT16, FLOAT32
from rlens_tvm.models import operators as ops
from rlens_tvm.models.frontend.onnx import files, fused, old_opsets, sessions, signals
from rlens_tvm.models.frontend.onnx.files import value_of
from rlens_tvm.models.frontend.selection import (
    UNNAMED,
    Dimensions,
    Selection,
    require_names,
    typed_input,
)
from rlens_tvm.models.frontend.translation import Call, translate
from rlens_tvm.models.graph.nodes import Graph, Node, constant
from rlens_tvm.models.graph.refusals import Cut, Refusal, Unsupported, all_at_once
from rlens_tvm.models.operators import indexing
from rlens_tvm.support.errors import InputError, quote

Scope = MutableMapping[str, Node]
_LATEST = [helper.make_opsetid("", onnx.defs.onnx_opset_version())]
_INTEGER_PRODUCTS = {"MatMulInteger", "QLinearMatMul", "ConvInteger", "QLinearConv"}
_INTEGER_PRODUCTS |= {"MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QAttention", "QGemm"}
_NIBBLES = {"int4": "int8", "uint4": "uint8"}  # what we hold them as
_MOST_STEPS = 256  # of a Scan, each of which is imported


class _Context(NamedTuple):
    opsets: Any
    sizes: Dimensions
    wanted: Collection[str]  # the tensors that anything reads


def read_onnx(path: Path, selection: Selection) -> Graph:
    model, weights, is_half = files.load(path)
    graph = model.graph
    sources = [value.name for value in graph.input if value.name not in weights]
    require_names(selection, [*sources, *(name for node in graph.node for name in node.output)])
    outputs = selection.outputs or [value.name for value in graph.output]
    fed = list(dict.fromkeys([*selection.inputs, *sources]))
    needed, wanted = files.needed_nodes(graph.node, fed, outputs)

    described = onnx.shape_inference.infer_shapes(model).graph if selection.inputs else graph
    values = *described.value_info, *graph.input, *graph.output
    types = {value.name: value.type.tensor_type for value in values}
    declared = {name: _declared(types.get(name)) for name in fed}
    made = [name for node in needed for name in node.output]
    sizes = Dimensions(
        selection, {name: shape for name, (_, shape) in declared.items()}, None, made
    )
    halves = [name for name in (*fed, *outputs) if _declared(types.get(name))[0] == FLOAT16]
    # With no selection, an input that nothing uses keeps its place among the arguments.
    kept = (name for name in fed if name in wanted or not (selection.inputs or selection.outputs))
    stored = list(weights)
    inputs, nodes, refusals = dict[str, Node](), dict[str, Node](), list[Refusal]()
    for name, shape in sizes.shapes(kept).items():
        with _noting(refusals, f"the input {quote(name)}"):
            inputs[name] = typed_input(
                name, FLOAT32 if name in halves else declared[name][0], shape
            )
    for name in wanted.intersection(weights):
        with _noting(refusals, f"the tensor {quote(name)}"):
            nodes[name] = _constant(weights.pop(name))
    nodes |= inputs
    lacking = {name for name in (*fed, *stored) if name not in nodes}
    _import_all(needed, nodes, _Context(model.opset_import, sizes, wanted), refusals, lacking)
    for name in set(selection.dims).intersection(made).difference(d.name for d in sizes.dims):
        raise InputError(f"--dim names the tensor {quote(name)}, whose size does not need one")
    if missing := [name for name in outputs if name not in nodes]:
        raise InputError(f"nothing in {quote(path)} makes {quote(missing[0])}")
    has_integers = any(node.op_type in _INTEGER_PRODUCTS for node in needed)
    kinds = {k: x.value.half() if k in halves else x.value for k, x in inputs.items()}
    original = partial(sessions.of_file, path, kinds, list(dict.fromkeys(outputs)), has_integers)
    results, is_half = {name: nodes[name] for name in outputs}, is_half or bool(halves)
    return Graph(inputs, results, sizes.dims, original, sizes.setters, {}, is_half, halves)


@contextmanager
def _noting(refusals: list[Refusal], what: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        refusals.append(Refusal(what, "", error))


def _constant(array: Any) -> Node:
    if isinstance(array, onnx.TensorProto):
        array = numpy_helper.to_array(array).copy()
    if wider := _NIBBLES.get(array.dtype.name):
        (node := constant(array.astype(wider))).attrs["stored"] = array.dtype
        return node
    try:
        return constant(array)
    except TypeError:
        raise Unsupported(f"it is {array.dtype}, which we lack") from None


def _import_all(
    needed: Any, nodes: Scope, context: _Context, refusals: list[Refusal], unknown: set[str]
) -> None:
    """It goes on after a node that it must refuse, to name all of them at once."""
    cut = Cut(unknown)
    for node in needed:
        refused = len(refusals)
        try:
            if unknown.isdisjoint(files.reads_of(node)):
                nodes.update(_import(node, nodes, context))
            else:
                unknown.update(filter(None, node.output))
                if not _is_known_kind(node, context.opsets):
                    raise Refusal(_describe(node), node.op_type)
        except Refusal as refusal:
            refusals.append(refusal)
            for number, name in enumerate(node.output):
                if number in refusal.stand_ins:
                    nodes[name] = refusal.stand_ins[number]
                elif name:
                    unknown.add(name)
        reads = {name: name in nodes and bool(nodes[name].inputs) for name in files.reads_of(node)}
        cut.note(reads, filter(None, node.output), len(refusals) > refused)
    if refusals:
        raise all_at_once(refusals, cut)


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
    is_ours = kind in ("Constant", "If", "Scan") or old_opsets.translator_of(kind, opsets)
    return bool(is_ours) or files.is_function(node, opsets)


def _import(node: Any, nodes: Scope, context: _Context) -> dict[str, Node]:
    names = {n: k for n, k in enumerate(node.output) if k in context.wanted and k not in nodes}
    what, kind, attributes = _describe(node), _full_name(node), files.attributes_of(node)
    try:
        if lacking := [name for name in node.input if name and name not in nodes]:
            raise Unsupported(f"nothing makes {quote(lacking[0])}")
        operands: Mapping[str, Node] = {name: nodes[name] for name in node.input if name}
        if kind == "Constant" and "value" in attributes:
            return {name: _constant(attributes["value"]) for name in names.values()}
        if kind == "If" and (test := operands[node.input[0]].number) is not None:
            branch = attributes["then_branch" if test else "else_branch"]
            results = _import_inside(node, branch, ChainMap({}, nodes), names, context)
            return {name: results[n] for n, name in names.items()}
        if kind == "Scan" and files.version_of(context.opsets) > 8:
            scanned = _unrolled(node, nodes, context, **attributes)
            return {name: scanned[n] for n, name in names.items()}
        node, operands, opsets = old_opsets.runnable(node, operands, context.opsets)
    except Unsupported as error:
        raise Refusal(what, kind, error) from None
    return _import_operator(what, node, operands, names, context._replace(opsets=opsets))


def _unrolled(
    node: Any, nodes: Scope, context: _Context, body: Any, num_scan_inputs: int, **layout: Any
) -> list[Node]:
    def turned(x: Node, side: str, n: int) -> Node:
        axis, is_reversed = (
            [*layout.get(f"scan_{side}_{k}", ()), *[0] * (n + 1)][n] for k in ("axes", "directions")
        )
        if side == "input":
            return ops.flip(ops.move(x, axis, 0), [0] * is_reversed)
        return ops.move(ops.flip(x, [0] * is_reversed), 0, axis)

    states, outputs = [nodes[name] for name in node.input[:-num_scan_inputs]], list[list[Node]]()
    series = [turned(nodes[k], "input", n) for n, k in enumerate(node.input[len(states) :])]
    if (steps := ops.fixed(series[0].shape[:1], "the number of its steps")[0]) > _MOST_STEPS:
        raise Unsupported(f"it has over {_MOST_STEPS} steps")
    for step in range(steps):
        given = [*states, *(indexing.select(x, 0, step) for x in series)]
        scope = ChainMap(dict(zip((v.name for v in body.input), given, strict=True)), nodes)
        made = list(_import_inside(node, body, scope, range(len(body.output)), context).values())
        states, outputs = made[: len(states)], [*outputs, made[len(states) :]]
    stacks = (
        ops.concat([ops.unsqueeze(x, [0]) for x in own], 0) for own in zip(*outputs, strict=True)
    )
    return [*states, *(turned(x, "output", n) for n, x in enumerate(stacks))]


def _import_operator(
    what: str, node: Any, operands: Mapping[str, Node], names: Mapping[int, str], context: _Context
) -> dict[str, Node]:
    """`names` are those of the results that are wanted, by position."""
    translator = old_opsets.translator_of(kind := _full_name(node), opsets := context.opsets)
    opened: list[Any] = []

    def reference(probe: Mapping[Node, torch.Tensor]) -> dict[int, torch.Tensor]:
        opened[:] = opened or [sessions.of_node(node, operands, opsets)]
        fed = (value.name for value in opened[0].get_inputs())
        feeds = {k: probe.get(operands[k], operands[k].value).contiguous().numpy() for k in fed}
        results = opened[0].run(list(names.values()), feeds)
        return dict(zip(names, map(sessions.as_tensor, results), strict=True))

    is_fixed = all(operand.is_constant for operand in operands.values())
    if is_fixed and node.op_type != "DequantizeLinear" and not _varies(node, operands):
        with suppress(Exception):  # the translation then says what is wrong
            return {names[n]: constant(value) for n, value in reference({}).items()}
    inputs = [operands.get(name) for name in node.input]
    if not translator and (body := files.body_of(node, opsets, inputs)):
        given = {name: x for name, x in zip(body.input, inputs, strict=False) if x}
        results = _import_inside(
            node, body, given, names, context._replace(opsets=body.opset_import)
        )
        return {name: results[n] for n, name in names.items()}
    while inputs and inputs[-1] is None:
        inputs.pop()
    offered = _defaults(node, opsets) | {"output_count": len(node.output), "name": node.output[0]}
    offered["find"] = partial(context.sizes.find, node.output[0])
    call = Call(what, kind, list(operands.values()), inputs, files.attributes_of(node), offered)
    pinned = fused.PINNED[kind](inputs) if kind in fused.PINNED else {}
    call = call._replace(pinned=pinned, is_random=kind in signals.RANDOM)
    return {names[n]: x for n, x in translate(translator, call, reference).items()}


def _import_inside(
    outer: Any, body: Any, scope: Scope, positions: Collection[int], context: _Context
) -> dict[int, Node]:
    """Those results of a function or a graph."""
    ends = {n: getattr(body.output[n], "name", body.output[n]) for n in positions}
    needed, wanted = files.needed_nodes(body.node, [], list(ends.values()))
    scope.update({tensor.name: _constant(tensor) for tensor in getattr(body, "initializer", ())})
    try:
        for node in needed:
            scope.update(_import(node, scope, context._replace(wanted=wanted)))
    except Refusal as refusal:
        raise Refusal(_describe(outer), outer.op_type, refusal.cause) from None
    return {n: scope[name] for n, name in ends.items()}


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
    return (
        (fused.DEFAULTS if node.domain == files.MICROSOFT or not latest | own else {})
        | latest
        | own
    )
