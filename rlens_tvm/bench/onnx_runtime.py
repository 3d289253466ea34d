"""A model, or a workload as a model of one layer, in ONNX Runtime with all optimisations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from torch import Tensor

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ops.workload import Operator

_OPERATORS = {"matmul": "MatMul", "conv2d": "Conv", "softmax": "Softmax"}


def _session(model: bytes | str, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def model_runner(path: str, threads: int) -> Callable[[dict[str, Array]], Any]:
    return partial(_session(path, threads).run, None)


def session_forms(w: Operator, threads: int) -> dict[str, Any]:
    if w.kind == "attention":
        return {"ONNX Runtime": partial(_attention_call, threads)}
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
        inputs = ["x", "w", "b"][: len(tensors)]
        nodes.append(helper.make_node("Conv", inputs, ["y"], **_conv_shape(w)))
        out = np.empty((w.N, w.K, w.OH, w.OW), np.float32)
    else:
        nodes.append(helper.make_node(_OPERATORS[w.kind], ["x", "w"][: len(tensors)], ["y"]))
        out = np.empty(w.tensors[-1].shape, np.float32)
        if len(tensors) > 2:
            then("Add", "b")
    if getattr(w, "act", "none") == "silu":
        plain = nodes[-1].output[0]
        then("Sigmoid")
        then("Mul", plain)
    elif getattr(w, "act", "none") != "none":
        then(w.act.capitalize())
    result = out
    if is_conv and "x_stored" in arrays:
        then("Transpose", perm=[0, 2, 3, 1])
        out = np.empty((w.N, w.OH, w.OW, w.K), np.float32)
        result = out.transpose(0, 3, 1, 2)

    fed = {name: array for name, array in arrays.items() if name[0] == "x" or not w.const}
    return _bound_call(nodes, arrays, fed, out, result, threads)


def _attention_call(threads: int, w: Any, tensors: list[Tensor]) -> Callable[[], Any]:
    arrays = {name: x.numpy() for name, x in zip(("q", "k", "v", "mask"), tensors, strict=False)}
    out = np.empty_like(arrays["q"])
    if w.causal and w.T > 1 and w.S != w.T:  # its flag lines the first query up with the first key
        hidden = np.triu(np.full((w.T, w.S), -np.inf, np.float32), w.S - w.T + 1)
        arrays["mask"] = arrays.get("mask", 0) + hidden
    node = helper.make_node(
        "Attention", list(arrays), ["y"], is_causal=int(w.causal and w.S == w.T)
    )
    return _bound_call([node], arrays, arrays, out, out, threads)


def integer_call(
    w: Any, data: tuple[Tensor, int], weights: tuple[Tensor, int], threads: int, largest: float
) -> tuple[str, Callable[[], Any], float]:
    """Operands come with their zero points. Gives an operator, its call and its result's unit."""
    x, channels_last = data[0], w.kind == "conv2d" and not data[0].is_contiguous()
    arrays = {"x": (x.permute(0, 2, 3, 1) if channels_last else x).contiguous().numpy()}
    arrays["w"] = weights[0].contiguous().numpy()
    fed = {name: array for name, array in arrays.items() if name == "x" or not w.const}
    for name, zero in (("x", data[1]), ("w", weights[1])):
        arrays[f"{name}_zero"] = np.array(zero, arrays[name].dtype)
    inputs, unit = list(arrays), 0.0
    if w.kind == "matmul":
        out = np.empty(w.tensors[-1].shape, np.int32)
        node = helper.make_node("MatMulInteger", inputs, ["y"])
    elif not channels_last:
        out = np.empty((w.N, w.K, w.OH, w.OW), np.int32)
        node = helper.make_node("ConvInteger", inputs, ["y"], **_conv_shape(w))
    else:
        out, unit = np.empty((w.N, w.OH, w.OW, w.K), np.uint8), largest / 120 + 1
        arrays |= {"one": np.array(1, np.float32), "unit": np.array(unit, np.float32)}
        arrays["y_zero"] = np.array(128, np.uint8)
        inputs = ["x", "one", "x_zero", "w", "one", "w_zero", "unit", "y_zero"]
        node = helper.make_node(
            "QLinearConv", inputs, ["y"], domain="com.microsoft", channels_last=1, **_conv_shape(w)
        )
    result = out.transpose(0, 3, 1, 2) if channels_last else out
    return node.op_type, _bound_call([node], arrays, fed, out, result, threads), unit


def _conv_shape(w: Any) -> dict[str, Any]:
    return {"strides": w.stride, "pads": w.pad * 2, "dilations": w.dilation, "group": w.groups}


def _bound_call(
    nodes: list[Any],
    arrays: dict[str, Array],
    fed: dict[str, Array],
    out: Array,
    result: Array,
    threads: int,
) -> Callable[[], Any]:
    """`arrays` that are not `fed` are constants. The call returns `result`, a view of `out`."""

    def port(name: str, array: Array) -> Any:
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, kind, array.shape)

    output = nodes[-1].output[0]
    graph = helper.make_graph(
        nodes,
        "workload",
        [port(*item) for item in fed.items()],
        [port(output, out)],
        [numpy_helper.from_array(a, name) for name, a in arrays.items() if name not in fed],
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    session = _session(model.SerializeToString(), threads)
    binding = session.io_binding()
    for name, array in fed.items():
        binding.bind_input(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
    binding.bind_output(output, "cpu", 0, out.dtype.type, out.shape, out.ctypes.data)

    def call(_alive: object = fed) -> Any:  # the binding holds addresses, not the arrays
        session.run_with_iobinding(binding)
        return result

    return call
