"""A convolutional network as a list of steps, for the peers that cannot read ONNX."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlens_tvm.bench.standings import Peer
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.spec import Pair
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.workload import Operator

_LIBRARIES = {"ncnn": ("ncnn", "ncnn_peer"), "XNNPACK": ("ai_edge_litert", "xnnpack_peer")}


class NoConvnet(Exception):
    """The model has something that no step stands for."""


@dataclass(frozen=True)
class Step:
    kind: str  # input, conv, dense, add, max_pool or mean
    shape: tuple[int, ...]  # of its result: NCHW, or rows by columns
    sources: tuple[int, ...] = ()  # earlier steps
    weights: Array = field(default_factory=lambda: np.zeros(0))  # a row for each filter
    bias: Array | None = None
    taps: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    pad: Pair = (0, 0)
    groups: int = 1
    act: str = "none"  # or relu, or relu6


def is_layer(w: Operator) -> bool:
    if not isinstance(w, Conv2d | Matmul) or not w.const or w.act not in ("none", "relu"):
        return False
    return (w.N if isinstance(w, Conv2d) else w.batch) == 1


def of_layer(w: Any, weights: Array, bias: Array | None = None) -> list[Step]:
    if isinstance(w, Matmul):
        dense = Step("dense", (w.M, w.N), (0,), weights.T, bias, act=w.act)
        return [Step("input", (w.M, w.K)), dense]
    window = (w.R, w.S), w.stride, w.dilation, w.pad, w.groups
    conv = Step("conv", (1, w.K, w.OH, w.OW), (0,), weights, bias, *window, w.act)
    return [Step("input", (1, w.C, w.H, w.W)), conv]


def of_model(path: str) -> list[Step]:
    """For one image in and one result out. Each activation joins the step before it."""
    import onnx

    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    fixed = {own.name: onnx.numpy_helper.to_array(own) for own in graph.initializer}
    shapes = {
        value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    image, uses = graph.input[0].name, [name for node in graph.node for name in node.input]
    if graph.input[1:] or graph.output[1:] or len(shapes[image]) != 4 or shapes[image][0] != 1:
        raise NoConvnet
    steps, numbers = [Step("input", shapes[image])], {image: 0}
    for node in graph.node:
        keys = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        sources = tuple(numbers[name] for name in node.input if name in numbers)
        given = [fixed[name] for name in node.input if name in fixed]
        if node.op_type in ("Constant", "Identity") and (given or "value" in keys):
            fixed[node.output[0]] = given[0] if given else onnx.numpy_helper.to_array(keys["value"])
            continue
        if not sources or node.output[0] not in shapes:
            raise NoConvnet
        before, bounds = steps[sources[0]], [own.tolist() for own in given if not own.ndim]
        if node.op_type == "Relu" or (node.op_type == "Clip" and bounds == [0, 6]):
            if uses.count(node.input[0]) > 1 or before.kind not in ("conv", "dense", "add"):
                raise NoConvnet
            steps[sources[0]] = replace(before, act="relu6" if bounds else "relu")
        elif not (node.op_type in ("Reshape", "Flatten") and before.kind == "mean"):
            steps.append(_step(node.op_type, keys, given, sources, shapes[node.output[0]]))
            sources = (len(steps) - 1,)
        numbers[node.output[0]] = sources[0]
    return steps


def _step(
    operator: str,
    keys: dict[str, Any],
    given: list[Array],
    sources: tuple[int, ...],
    shape: tuple[int, ...],
) -> Step:
    """Any attribute that this passes over shows when the peer's result is checked."""
    if operator == "Add" and not given:
        return Step("add", shape, sources)
    if operator in ("GlobalAveragePool", "ReduceMean") and shape[2:] in ((), (1, 1)):
        return Step("mean", shape[:2], sources)
    weights, bias = [*given, None, None][:2]
    if operator == "Gemm" and weights is not None:
        return Step("dense", shape, sources, weights if keys.get("transB") else weights.T, bias)
    window: dict[str, Any] = {
        "stride": tuple(keys.get("strides", (1, 1))),
        "dilation": tuple(keys.get("dilations", (1, 1))),
        "pad": tuple(keys.get("pads", (0, 0))[:2]),
    }
    if operator == "MaxPool":
        return Step("max_pool", shape, sources, taps=tuple(keys["kernel_shape"]), **window)
    if operator != "Conv" or weights is None:
        raise NoConvnet
    window |= {"taps": weights.shape[2:], "groups": keys.get("group", 1)}
    return Step("conv", shape, sources, weights, bias, **window)


def peers(steps: list[Step], x: Array, threads: int) -> Iterator[Peer]:
    """Each form of those that are installed. They take `x` in their own layout, at no charge."""
    for library, (package, module) in _LIBRARIES.items():
        if importlib.util.find_spec(package):
            forms = importlib.import_module(f"rlens_tvm.bench.{module}").forms
            yield from (Peer(library, *form) for form in forms(steps, x, threads))
