"""Reads an ONNX file, and looks up what ONNX says of its operators."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.models.graph import Node
from rlens_tvm.support.errors import InputError, quote

OLDEST_OPSET = 13  # that the translators know; an older model is upgraded first
_LARGE = 1024  # bytes of a tensor that ONNX's own passes have no need to see


def load(path: Path) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model without its large weights, and all its weights. ONNX's passes copy a model."""
    try:
        model, weights = _apart(path)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        if _version(model.opset_import, "") < OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except (DecodeError, OSError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"cannot read {quote(path)} as an ONNX model: {error}") from None
    added = (tensor for tensor in model.graph.initializer if tensor.name not in weights)
    return model, weights | {t.name: numpy_helper.to_array(t).copy() for t in added}


def _apart(path: Path) -> tuple[onnx.ModelProto, dict[str, Array]]:
    graph = (model := onnx.load(path, format="protobuf")).graph
    if not graph.output:
        raise ValueError("it has no outputs")
    weights = {tensor.name: numpy_helper.to_array(tensor).copy() for tensor in graph.initializer}
    listed = {value.name for value in graph.input}
    for number, tensor in reversed(list(enumerate(graph.initializer))):
        if weights[tensor.name].nbytes > _LARGE:
            if tensor.name not in listed:
                graph.input.append(
                    helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
            del graph.initializer[number]
    return onnx.ModelProto.FromString(
        model.SerializeToString()
    ), weights  # frees the old one's memory


def _version(opsets: Any, domain: str) -> int:
    own = domain.removeprefix("ai.onnx")
    return max((o.version for o in opsets if o.domain.removeprefix("ai.onnx") == own), default=1)


def schema_of(node: Any, opsets: Any) -> Any:
    with suppress(onnx.defs.SchemaError):  # ONNX has none for other domains' operators
        return onnx.defs.get_schema(node.op_type, _version(opsets, node.domain), node.domain)
    return None


def type_of(x: Node) -> onnx.TypeProto:
    dtype = helper.np_dtype_to_tensor_dtype(x.value.numpy().dtype)
    return helper.make_tensor_type_proto(dtype, x.value.shape)


def is_function(node: Any, opsets: Any) -> bool:
    schema = schema_of(node, opsets)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def body_of(node: Any, opsets: Any, inputs: Sequence[Node | None]) -> Any:
    """ONNX's own definition of the node by other operators, with its attributes filled in."""
    if not is_function(node, opsets):
        return None
    schema, newest = schema_of(node, opsets), _version(opsets, node.domain)
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((v for v in versions if v <= newest), default=min(versions))
    if schema.has_context_dependent_function:
        # A size that varies must not be built in.
        types = [(_open_type(x) if x else onnx.TypeProto()).SerializeToString() for x in inputs]
        text = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    else:
        text = schema.get_function_with_opset_version(version)
    if not (body := onnx.FunctionProto.FromString(text)).node:
        return None
    settings = {k: a.default_value for k, a in schema.attributes.items() if a.default_value.type}
    absent = set(body.input) - {name for name, x in zip(body.input, inputs, strict=False) if x}
    _fill_in(body.node, settings | {a.name: a for a in node.attribute}, absent)
    return body


def _open_type(x: Node) -> onnx.TypeProto:
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return helper.make_tensor_type_proto(type_of(x).tensor_type.elem_type, shape)


def _fill_in(nodes: Any, settings: dict[str, Any], absent: set[str]) -> None:
    for node in nodes:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for number, attribute in reversed(list(enumerate(node.attribute))):
            _fill_in(attribute.g.node, settings, absent)
            if (source := attribute.ref_attr_name) in settings:
                name = attribute.name
                attribute.CopyFrom(settings[source])
                attribute.name = name
            elif source:
                del node.attribute[number]
