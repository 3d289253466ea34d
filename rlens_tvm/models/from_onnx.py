"""Imports an ONNX file. ONNX Runtime is the judge of every node, and folds the constant ones."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from rlens_tvm.models.graph import Graph, Node, Selection, constant
from rlens_tvm.models.onnx_operators import TRANSLATORS
from rlens_tvm.models.selecting import fixed_shape, float_input, require_names
from rlens_tvm.models.translating import Call, translate
from rlens_tvm.support.errors import InputError, quote

OLDEST_OPSET = 13  # that the translators know; an older model is upgraded first
_OF_SHAPE_ALONE = ("Shape", "Size")


def read_onnx(path: Path, selection: Selection) -> Graph:
    model = _load(path)
    graph, nodes = model.graph, dict[str, Node]()
    weights = {tensor.name: tensor for tensor in graph.initializer}
    sources = [value.name for value in graph.input if value.name not in weights]
    require_names(selection, [*sources, *(name for node in graph.node for name in node.output)])
    outputs = selection.outputs or [value.name for value in graph.output]
    fed = list(dict.fromkeys([*selection.inputs, *sources]))
    needed, wanted = _needed(graph.node, fed, outputs)

    described = onnx.shape_inference.infer_shapes(model).graph if selection.inputs else graph
    types = {
        v.name: v.type.tensor_type for v in (*described.value_info, *graph.input, *graph.output)
    }
    # With no selection, an input that nothing uses keeps its place among the arguments.
    for name in (n for n in fed if n in wanted or not (selection.inputs or selection.outputs)):
        dtype, declared = _declared(types.get(name))
        nodes[name] = float_input(name, dtype, fixed_shape(name, declared, selection))
    inputs = dict(nodes)
    for name in wanted.intersection(weights):
        nodes[name] = constant(numpy_helper.to_array(weights[name]).copy())
    for node in needed:
        nodes |= _import(model, node, nodes, wanted)
    if missing := [name for name in outputs if name not in nodes]:
        raise InputError(f"nothing in {quote(path)} makes {quote(missing[0])}")
    return Graph(inputs, {name: nodes[name] for name in outputs})


def _load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
        if not model.graph.output:
            raise ValueError("it has no outputs")
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        if _opset(model) < OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except (DecodeError, OSError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"cannot read {quote(path)} as an ONNX model: {error}") from None
    return model


def _opset(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=1)


def _needed(nodes: Any, fed: Sequence[str], outputs: Sequence[str]) -> tuple[list[Any], set[str]]:
    needed, wanted = [], set(outputs)
    for node in reversed(nodes):
        if wanted.intersection(node.output).difference(fed):
            needed.append(node)
            wanted.update(filter(None, node.input))
    return needed[::-1], wanted


def _declared(kind: Any) -> tuple[str, list[int | str] | None]:
    if kind is None:
        return "float32", None
    dtype = onnx.TensorProto.DataType.Name(kind.elem_type).lower()
    sizes = [d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in kind.shape.dim]
    return "float32" if dtype == "float" else dtype, sizes if kind.HasField("shape") else None


def _import(model: Any, node: Any, nodes: dict[str, Node], wanted: set[str]) -> dict[str, Node]:
    attributes = {attribute.name: _value(attribute) for attribute in node.attribute}
    domain = node.domain.removeprefix("ai.onnx") and f"{node.domain}."
    shown = " ".join([domain + node.op_type, *(f"{k}={v}" for k, v in attributes.items())])
    what = f"node {quote(node.name or node.output[0])} ({quote(shown)})"
    names = {n: name for n, name in enumerate(node.output) if name in wanted and name not in nodes}
    try:
        operands = {name: nodes[name] for name in node.input if name}
        session = _session(model, node, operands)

        def reference(probe: Mapping[Node, torch.Tensor]) -> dict[int, torch.Tensor]:
            feeds = {k: probe.get(x, x.value).contiguous().numpy() for k, x in operands.items()}
            asked = {0: node.output[0], **names} if node.output[0] else names
            results = session.run(list(asked.values()), feeds)
            return dict(zip(asked, map(torch.from_numpy, results), strict=True))

        known = reference({})
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise InputError(f"cannot import {what}: ONNX Runtime cannot run it: {error}") from None
    fixed = all(operand.is_constant for operand in operands.values())
    if node.op_type in _OF_SHAPE_ALONE or (fixed and not _varies(node, operands)):
        return {name: constant(known[n]) for n, name in names.items()}
    inputs = [operands.get(name) for name in node.input]
    while inputs and inputs[-1] is None:
        inputs.pop()
    call = Call(list(operands.values()), inputs, attributes, _defaults(node, _opset(model)))
    found = translate(what, TRANSLATORS.get(domain + node.op_type), call, reference)
    return {name: found[n] for n, name in names.items()}


def _varies(node: Any, operands: Mapping[str, Node]) -> bool:
    """Whether it may draw random numbers, and so cannot be folded into a constant."""
    if node.op_type == "Dropout":
        return any(name and operands[name].number for name in node.input[2:])
    inner = (step for attribute in node.attribute for step in attribute.g.node)
    draws = node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
    return draws or any(step.op_type == "Dropout" or _varies(step, {}) for step in inner)


def _value(attribute: Any) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _defaults(node: Any, opset: int) -> dict[str, Any]:
    with suppress(onnx.defs.SchemaError):  # ONNX has none for other domains' operators
        attributes = onnx.defs.get_schema(node.op_type, opset, node.domain).attributes
        return {k: _value(a.default_value) for k, a in attributes.items() if a.default_value.type}
    return {}


def _session(model: Any, node: Any, operands: Mapping[str, Node]) -> Any:
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.value.numpy().dtype), x.shape
        )
        for name, x in operands.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "node", inputs, outputs)
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(
        alone.SerializeToString(), options, ["CPUExecutionProvider"]
    )
