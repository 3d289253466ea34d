"""Reads an ONNX file, and looks up what ONNX says of its operators."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.models.graph.nodes import Node
from rlens_tvm.support.errors import InputError, quote

MICROSOFT = "com.microsoft"
_TYPES = "to", "dtype", "output_dtype", "precision", "softmax_precision"  # attributes that name one
_LARGE = 1024  # bytes of a tensor that ONNX's own passes have no need to see


def load(path: Path) -> tuple[onnx.ModelProto, dict[str, Array], bool]:
    """The model without its large weights, all its weights, and whether it had any float16.

    ONNX's passes copy a model. Only the types of its inputs and outputs still say float16.
    """
    try:
        had_halves = _widen(model := read(path))
        model, weights = _apart(model)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
    except (DecodeError, OSError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"cannot read {quote(path)} as an ONNX model: {error}") from None
    return model, weights, had_halves


def read(path: Path) -> onnx.ModelProto:
    """The model as the file has it, with any weights that other files hold."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    for tensor in filter(external_data_helper.uses_external_data, _parts(model, onnx.TensorProto)):
        place = external_data_helper.ExternalDataInfo(tensor)
        with (source := _weights_file(path, Path(place.location))).open("rb") as file:
            file.seek(place.offset or 0)
            size = source.stat().st_size
            tensor.raw_data = file.read(size if place.length is None else min(size, place.length))
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return model


def _parts(message: Any, kind: type) -> Iterator[Any]:
    if isinstance(message, kind):
        yield message
    for field, value in () if isinstance(message, onnx.TensorProto) else message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _parts(part, kind)


def _widen(model: onnx.ModelProto) -> bool:
    half, tensors = onnx.TensorProto.FLOAT16, _parts(model, onnx.TensorProto)
    for tensor in (halves := [tensor for tensor in tensors if tensor.data_type == half]):
        wide = numpy_helper.to_array(tensor).astype("float32")
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    nodes = (node for node in _parts(model, onnx.NodeProto) if node.op_type != "BitCast")
    types = [a for node in nodes for a in node.attribute if a.name in _TYPES and a.i == half]
    for attribute in types:
        attribute.i = onnx.TensorProto.FLOAT
    return bool(halves or types)


def _weights_file(model: Path, location: Path) -> Path:
    """A link to just anywhere would let a download copy a private file into the library."""
    file = Path(os.path.realpath(model.parent / location, strict=True))
    is_near = any(map(file.is_relative_to, (model.parent.resolve(), model.resolve().parent)))
    is_cached = file.parent.name == "blobs"  # as Hugging Face keeps its downloads
    if location.is_absolute() or ".." in location.parts or not (is_near or is_cached):
        raise ValueError(
            f"its weights {quote(location)} lie outside its folder, at {quote(file)}; "
            "copy them into it"
        )
    if not file.is_file():
        raise ValueError(f"its weights {quote(location)} are not a file")
    return file


def _apart(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, Array]]:
    if not (graph := model.graph).output:
        raise ValueError("it has no outputs")
    weights = {tensor.name: numpy_helper.to_array(tensor).copy() for tensor in graph.initializer}
    listed = {value.name for value in graph.input}
    for number, tensor in reversed(list(enumerate(graph.initializer))):
        if weights[tensor.name].nbytes > _LARGE:
            if tensor.name not in listed:
                described = tensor.name, tensor.data_type, tensor.dims
                graph.input.append(helper.make_tensor_value_info(*described))
            del graph.initializer[number]
    # A copy lets the old one's memory go.
    return onnx.ModelProto.FromString(model.SerializeToString()), weights


def version_of(opsets: Any, domain: str = "") -> int:
    own = domain.removeprefix("ai.onnx")
    return max((o.version for o in opsets if o.domain.removeprefix("ai.onnx") == own), default=1)


def schema_of(node: Any, opsets: Any) -> Any:
    domain = "" if node.domain == "ai.onnx" else node.domain
    with suppress(onnx.defs.SchemaError):  # ONNX has none for other domains' operators
        return onnx.defs.get_schema(node.op_type, version_of(opsets, domain), domain)
    return None


def value_of(attribute: Any) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def defaults_of(schema: Any) -> dict[str, Any]:
    attributes = schema.attributes if schema else {}
    return {k: value_of(a.default_value) for k, a in attributes.items() if a.default_value.type}


def attributes_of(node: Any) -> dict[str, Any]:
    return {attribute.name: value_of(attribute) for attribute in node.attribute}


def type_name(number: int) -> str:
    """As NumPy spells it, and so as we do."""
    if number not in helper.get_all_tensor_dtypes() or number == onnx.TensorProto.STRING:
        return "string" if number == onnx.TensorProto.STRING else "undefined"
    return helper.tensor_dtype_to_np_dtype(number).name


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
    schema, newest = schema_of(node, opsets), version_of(opsets, node.domain)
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


def reads_of(node: Any) -> Iterator[str]:
    """Its inputs, and those of the nodes inside it."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        yield from (name for inner in attribute.g.node for name in reads_of(inner))


def needed_nodes(
    nodes: Any, fed: Sequence[str], outputs: Sequence[str]
) -> tuple[list[Any], set[str]]:
    needed, wanted = [], set(outputs)
    for node in reversed(nodes):
        if wanted.intersection(node.output).difference(fed):
            needed.append(node)
            wanted.update(reads_of(node))
    return needed[::-1], wanted
