"""A convnet in XNNPACK, as a LiteRT model with channels last."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from rlens_tvm.bench.convnet import Step
from rlens_tvm.ir.dtypes import Array


def forms(steps: Sequence[Step], x: Array, threads: int) -> Iterator[tuple[str, Callable[[], Any]]]:
    interpreter = Interpreter(model_content=_Model(steps).content(), num_threads=threads)
    interpreter.allocate_tensors()
    (data,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.set_tensor(data["index"], np.ascontiguousarray(_channels_last(x)))

    def read() -> Array:
        out = np.asarray(interpreter.get_tensor(result["index"]))
        return np.moveaxis(out, -1, 1)

    def call() -> Any:
        interpreter.invoke()
        return read

    yield "NHWC", call


def _channels_last(x: Array) -> Array:
    return np.moveaxis(x, 1, -1)


def _made(kind: str, **fields: Any) -> Any:
    own = getattr(schema, f"{kind}T")()
    vars(own).update(fields)
    return own


class _Model:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps, self._buffers = steps, [_made("Buffer")]
        self._tensors, self._operators, self._codes = list[Any](), list[Any](), list[str]()
        for step in steps:  # so a step's number is its tensor's
            self._tensor((step.shape[0], *step.shape[2:], step.shape[1]))
        for number, step in list(enumerate(steps))[1:]:
            self._add(*self._operator(step), number)

    def content(self) -> bytes:
        ports = {"inputs": [0], "outputs": [len(self._steps) - 1]}
        graph = _made("SubGraph", tensors=self._tensors, operators=self._operators, **ports)
        numbers = (getattr(schema.BuiltinOperator, name) for name in self._codes)
        codes = [_made("OperatorCode", builtinCode=n, deprecatedBuiltinCode=n) for n in numbers]
        parts = {"operatorCodes": codes, "subgraphs": [graph], "buffers": self._buffers}
        builder = flatbuffers.Builder()
        builder.Finish(_made("Model", version=3, **parts).Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _tensor(self, shape: Sequence[int], **fields: int) -> int:
        self._tensors.append(_made("Tensor", shape=list(shape), **fields))
        return len(self._tensors) - 1

    def _constant(self, values: Array) -> int:
        self._buffers.append(_made("Buffer", data=np.frombuffer(values.tobytes(), np.uint8)))
        kind = getattr(schema.TensorType, values.dtype.name.upper())
        return self._tensor(values.shape, type=kind, buffer=len(self._buffers) - 1)

    def _add(self, name: str, inputs: list[int], options: Any, output: int) -> None:
        self._codes.append(name)
        kind = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        fields = {"builtinOptionsType": kind, "builtinOptions": options}
        fields |= {"opcodeIndex": len(self._codes) - 1, "inputs": inputs, "outputs": [output]}
        self._operators.append(_made("Operator", **fields))

    def _padded(self, step: Step) -> tuple[int, int]:
        """The source and its kind of padding. XNNPACK folds a pad of zeros into a convolution."""
        (source,), (down, across) = step.sources, step.pad
        spans = tuple((taps - 1) * gap for taps, gap in zip(step.taps, step.dilation, strict=True))
        if step.stride == (1, 1) and spans == (2 * down, 2 * across):
            return source, schema.Padding.SAME
        if down or across:  # zeros serve a maximum too, after the ReLU that comes before one
            n, h, w, c = self._tensors[source].shape
            amounts = self._constant(np.array([[0, 0], [down] * 2, [across] * 2, [0, 0]], np.int32))
            inputs, source = [source, amounts], self._tensor((n, h + 2 * down, w + 2 * across, c))
            self._add("PAD", inputs, _made("PadOptions"), source)
        return source, schema.Padding.VALID

    def _operator(self, step: Step) -> tuple[str, list[int], Any]:
        fields = {"fusedActivationFunction": vars(schema.ActivationFunctionType)[step.act.upper()]}
        if step.kind == "add":
            return "ADD", list(step.sources), _made("AddOptions", **fields)
        if step.kind == "mean":
            axes = self._constant(np.array([1, 2], np.int32))
            return "MEAN", [*step.sources, axes], _made("ReducerOptions")
        source, fields["padding"] = self._padded(step)
        fields |= {"strideH": step.stride[0], "strideW": step.stride[1]}
        if step.kind == "max_pool":
            fields |= {"filterHeight": step.taps[0], "filterWidth": step.taps[1]}
            return "MAX_POOL_2D", [source], _made("Pool2DOptions", **fields)
        fields |= {"dilationHFactor": step.dilation[0], "dilationWFactor": step.dilation[1]}
        name, options, weights = "CONV_2D", "Conv2DOptions", _channels_last(step.weights)
        if step.kind == "dense":
            name, options = "FULLY_CONNECTED", "FullyConnectedOptions"
        elif step.groups == len(weights) and weights.shape[-1] == 1:
            name, options = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
            weights, fields["depthMultiplier"] = weights.swapaxes(0, 3), 1
        bias = np.zeros(step.shape[1], np.float32) if step.bias is None else step.bias
        return name, [source, *map(self._constant, (weights, bias))], _made(options, **fields)
