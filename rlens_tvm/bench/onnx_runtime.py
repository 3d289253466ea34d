"""A model, or a workload as a model of one layer, in ONNX Runtime with all optimisations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from rlens_tvm.ops.workload import Operator

_OPERATORS = {"matmul": "MatMul", "conv2d": "Conv", "softmax": "Softmax"}


def _session(model: bytes | str, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def model_call(path: str, feeds: dict[str, Tensor], threads: int) -> Callable[[], Any]:
    return partial(_session(path, threads).run, None, {k: v.numpy() for k, v in feeds.items()})


def session_forms(w: Operator, threads: int) -> dict[str, Any]:
    known = w.kind in _OPERATORS and not getattr(w, "backward", False)
    return {"ONNX Runtime": partial(_session_call, threads)} if known else {}


def _session_call(threads: int, w: Any, tensors: list[Tensor]) -> Callable[[], Any]:
    nodes, arrays = [], {}
    for name, tensor in zip(("x", "w", "b"), tensors, strict=False):
        # The graph takes an array in its own memory order, and says how to turn it.
        order = [
            int(axis) for axis in np.argsort([-step for step in tensor.stride()], kind="stable")
        ]
        if tensor.is_contiguous() or (w.const and name != "x"):
            arrays[name] = tensor.contiguous().numpy()
        else:
            arrays[f"{name}_stored"] = tensor.permute(order).numpy()
            back = np.argsort(order).tolist()
            nodes.append(helper.make_node("Transpose", [f"{name}_stored"], [name], perm=back))

    def then(operator: str, *more: str, **attributes: Any) -> None:
        source, result = nodes[-1].output[0], f"y{len(nodes)}"
        nodes.append(helper.make_node(operator, [source, *more], [result], **attributes))

    if is_conv := w.kind == "conv2d":
        shape: dict[str, Any] = {"strides": w.stride, "pads": w.pad * 2, "dilations": w.dilation}
        inputs = ["x", "w", "b"][: len(tensors)]
        nodes.append(helper.make_node("Conv", inputs, ["y"], group=w.groups, **shape))
        out = np.empty((w.N, w.K, w.OH, w.OW), np.float32)
    else:
        nodes.append(helper.make_node(_OPERATORS[w.kind], ["x", "w"][: len(tensors)], ["y"]))
        out = np.empty(w.tensors[-1].shape, np.float32)
        if len(tensors) > 2:
            then("Add", "b")
    if getattr(w, "act", "none") != "none":
        then(w.act.capitalize())
    result = out
    if is_conv and "x_stored" in arrays:
        then("Transpose", perm=[0, 2, 3, 1])
        out = np.empty((w.N, w.OH, w.OW, w.K), np.float32)
        result = out.transpose(0, 3, 1, 2)

    fed = {name: array for name, array in arrays.items() if name[0] == "x" or not w.const}
    output = nodes[-1].output[0]
    graph = helper.make_graph(
        nodes,
        "workload",
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, a.shape)
            for name, a in fed.items()
        ],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, out.shape)],
        [numpy_helper.from_array(a, name) for name, a in arrays.items() if name not in fed],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    session = _session(model.SerializeToString(), threads)
    binding = session.io_binding()
    for name, array in fed.items():
        binding.bind_input(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    binding.bind_output(output, "cpu", 0, np.float32, out.shape, out.ctypes.data)

    def call(_alive: object = fed) -> Any:  # the binding holds addresses, not the arrays
        session.run_with_iobinding(binding)
        return result

    return call
