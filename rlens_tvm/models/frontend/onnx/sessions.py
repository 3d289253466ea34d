"""ONNX Runtime's sessions for a file or for one node, which judge our translations."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from rlens_tvm.models.frontend.onnx import files
from rlens_tvm.models.graph.nodes import Node, Original

_IR_VERSION = 10  # of what ONNX Runtime is given, which may not know the latest


def of_file(
    path: Path, inputs: Mapping[str, Tensor], outputs: list[str], has_integers: bool
) -> Original:
    """ONNX Runtime on the file's own nodes, in the file's own opset."""
    settings = _unsaturated() if has_integers else onnxruntime.SessionOptions()
    if not has_integers:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = _session(_part(path, inputs, outputs), settings)
    except Exception:  # its errors have no common base
        return lambda _: None

    def run(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        pairs = zip(inputs.items(), arguments, strict=True)
        feeds = {name: x.to(like.dtype).contiguous().numpy() for (name, like), x in pairs}
        with suppress(Exception):
            results = map(as_tensor, session.run(outputs, feeds))
            return [x.float() if x.dtype == torch.half else x for x in results]
        return None

    return run


def _part(path: Path, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> Any:
    """The file without what `--input` and `--output` leave out."""
    graph = (model := files.read(path)).graph
    needed, wanted = files.needed_nodes(graph.node, list(inputs), outputs)
    made, stored = {name for node in needed for name in node.output}, wanted.difference(inputs)
    for number in reversed(range(len(graph.node))):
        if made.isdisjoint(filter(None, graph.node[number].output)):
            del graph.node[number]
    for number in reversed(range(len(graph.initializer))):
        if graph.initializer[number].name not in stored:
            del graph.initializer[number]
    del graph.input[:], graph.output[:], graph.value_info[:]
    for name, x in inputs.items():
        kind = helper.np_dtype_to_tensor_dtype(x.numpy().dtype)
        graph.input.append(helper.make_tensor_value_info(name, kind, None))
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    return model


def of_node(node: Any, operands: Mapping[str, Node], opsets: Any) -> Any:
    """A session for that node. It can take nibbles, or mend saturation, only in constants."""
    node, is_own = (
        onnx.NodeProto.FromString(node.SerializeToString()),
        node.domain == files.MICROSOFT,
    )
    for attribute in (own for own in node.attribute if own.name == "accuracy_level"):
        attribute.i = 0  # then it computes the product itself
    inputs, stored = [], []
    for name, x in operands.items():
        if x.is_constant and (is_own or "stored" in x.attrs):
            values = x.value.numpy()
            stored.append(
                numpy_helper.from_array(values.astype(x.attrs.get("stored", values.dtype)), name)
            )
        else:
            inputs.append(helper.make_value_info(name, files.type_of(x)))
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "node", inputs, outputs, stored)
    return _session(
        helper.make_model(graph, opset_imports=opsets), _unsaturated() if is_own else None
    )


def as_tensor(array: Any) -> Tensor:
    """NumPy has two types for uint64, and torch takes only one."""
    return torch.tensor(array.view(array.dtype.str))


def _unsaturated() -> Any:
    """Only ONNX Runtime's optimiser can keep its sums of bytes from saturating."""
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.x64quantprecision", "1")
    return settings


def _session(model: Any, settings: Any = None) -> Any:
    settings = settings or onnxruntime.SessionOptions()
    settings.enable_cpu_mem_arena = False  # a constant would keep all of it alive
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    model.ir_version = _IR_VERSION
    text = model.SerializeToString()
    del model  # a whole one is large
    return onnxruntime.InferenceSession(text, settings, ["CPUExecutionProvider"])
