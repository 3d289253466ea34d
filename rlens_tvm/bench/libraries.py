"""Each installed library's fastest ways to compute a workload.

A peer gets every advantage that a careful user would give it: weights packed beforehand where
they are fixed, whichever memory format it prefers, and float32 in place of slow float16.
"""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlens_tvm.bench.standings import Peer
from rlens_tvm.ops.reference import Array
from rlens_tvm.ops.workload import Conv2d, Matmul, Softmax, Workload

# Takes the data, weights and bias, and returns a call that gives the output. Convolutions are
# handed tensors of NCHW shape, with the strides of either memory format.
Form = Callable[[Any, list[Tensor]], Callable[[], Any]]

_SLOW_FLOAT16_FLOPS = 2e9  # some float16 paths run at 1 GFLOP/s; past this they are not tried


def peers(w: Workload, inputs: list[Array], threads: int) -> Iterator[Peer]:
    torch.set_num_threads(threads)
    for layout, tensors in layouts(w, [torch.from_numpy(array) for array in inputs]):
        wide = [tensor.float() for tensor in tensors]
        # Fixed weights are widened beforehand.
        pairs = zip(wide, tensors[: 1 if w.const else None], strict=False)
        widened = [(to, source) for to, source in pairs if to is not source]
        narrow = None
        for library, form in _forms(w, threads):
            call = form(w, wide)
            if not w.has_float16:
                yield Peer(library, layout, call)
                continue
            if narrow is None and w.out == "float16":
                narrow = torch.as_tensor(call()).half()
            yield Peer(library, f"{layout} via float32".strip(), _converting(widened, call, narrow))
            if library == "NumPy":
                yield Peer("NumPy on float32", layout, call, ranked=False)
            if library == "torch" and w.dtype == w.out and w.flops < _SLOW_FLOAT16_FLOPS:
                yield Peer(library, f"{layout} float16".strip(), form(w, tensors))


def as_output(workload: Workload, result: Any) -> Array:
    array = np.asarray(result)
    nhwc = isinstance(workload, Conv2d) and workload.layout == "nhwc"
    return array.transpose(0, 2, 3, 1) if nhwc else array


def layouts(w: Workload, inputs: list[Tensor]) -> Iterator[tuple[str, list[Tensor]]]:
    if isinstance(w, Softmax):
        yield "", inputs
        return
    data, weights, *bias = inputs
    if isinstance(w, Matmul):
        data, weights = data.mT if w.ta else data, weights.mT if w.tb else weights
        yield "", [data, weights, *bias]
        if w.const:
            other = weights.contiguous() if w.tb else weights.mT.contiguous().mT
            yield "B transposed", [data, other, *bias]
    elif isinstance(w, Conv2d):
        data = data.permute(0, 3, 1, 2) if w.layout == "nhwc" else data
        yield "NCHW", [data.contiguous(), weights, *bias]
        last = torch.channels_last
        weights = weights.contiguous(memory_format=last) if w.const else weights
        yield "NHWC", [data.contiguous(memory_format=last), weights, *bias]


def _forms(w: Workload, threads: int) -> Iterator[tuple[str, Form]]:
    if isinstance(w, Matmul):
        yield "NumPy", _numpy_matmul
    yield "torch", TORCH[w.kind]
    if w.kind in _ONEDNN and torch.backends.mkldnn.is_available() and getattr(w, "batch", 1) == 1:
        yield "oneDNN", _ONEDNN[w.kind]
    if all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))) and not getattr(
        w, "backward", 0
    ):
        from rlens_tvm.bench.onnx_runtime import session_call

        yield "ONNX Runtime", lambda workload, tensors: session_call(workload, tensors, threads)


def _converting(
    widened: list[tuple[Tensor, Tensor]], call: Callable[[], Any], narrow: Tensor | None
) -> Callable[[], Any]:
    def convert_and_call() -> Any:
        for to, source in widened:
            to.copy_(source)
        return call() if narrow is None else narrow.copy_(torch.as_tensor(call()))

    return convert_and_call


def _then_activate(w: Workload, call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    if w.act == "none":
        return call
    activate = torch.relu_ if w.act == "relu" else torch.ops.aten.gelu_
    return lambda: activate(call())


def _numpy_matmul(w: Matmul, tensors: list[Tensor]) -> Callable[[], Any]:
    a, b, *bias = (tensor.numpy() for tensor in tensors)
    out = np.empty(w.tensors[-1].shape, a.dtype)
    if not bias and w.act == "none":
        return lambda: np.matmul(a, b, out=out)
    shared = torch.from_numpy(out)  # NumPy has no erf

    def product() -> Tensor:
        np.matmul(a, b, out=out)
        return shared.add_(tensors[2]) if bias else shared

    return _then_activate(w, product)


def _torch_matmul(w: Matmul, tensors: list[Tensor]) -> Callable[[], Any]:
    a, b, *bias = tensors
    out = a.new_empty(w.tensors[-1].shape)
    if bias:
        fused = torch.addmm if w.batch == 1 else torch.baddbmm
        return _then_activate(w, lambda: fused(bias[0], a, b, out=out))
    return _then_activate(w, lambda: torch.matmul(a, b, out=out))


def _torch_conv(w: Conv2d, tensors: list[Tensor]) -> Callable[[], Any]:
    data, weights, bias = tensors[0], tensors[1], tensors[2] if w.bias else None
    shape = w.stride, w.pad, w.dilation, w.groups
    return _then_activate(w, lambda: functional.conv2d(data, weights, bias, *shape))


def _torch_softmax(w: Softmax, tensors: list[Tensor]) -> Callable[[], Any]:
    if w.backward:
        return lambda: torch._softmax_backward_data(tensors[1], tensors[0], -1, tensors[0].dtype)
    out = torch.empty_like(tensors[0])
    return lambda: torch.softmax(tensors[0], -1, out=out)


def _fusion(w: Workload) -> tuple[str, list[float], str]:
    return w.act, [], "none" if w.act == "gelu" else ""


def _onednn_matmul(w: Matmul, tensors: list[Tensor]) -> Callable[[], Any]:
    a, weights, bias = tensors[0], tensors[1].T, tensors[2] if w.bias else None
    if w.const:
        weights = torch.ops.mkldnn._reorder_linear_weight(weights.contiguous(), w.M)
    linear, fusion = torch.ops.mkldnn._linear_pointwise.default, _fusion(w)
    return lambda: linear(a, weights, bias, *fusion)


def _onednn_conv(w: Conv2d, tensors: list[Tensor]) -> Callable[[], Any]:
    data, weights, bias = tensors[0], tensors[1], tensors[2] if w.bias else None
    shape = list(w.pad), list(w.stride), list(w.dilation), w.groups
    if w.const:
        weights = torch.ops.mkldnn._reorder_convolution_weight(weights, *shape, list(data.shape))
    convolve, fusion = torch.ops.mkldnn._convolution_pointwise.default, _fusion(w)
    return lambda: convolve(data, weights, bias, *shape, *fusion)


TORCH: dict[str, Form] = {
    "matmul": _torch_matmul,
    "conv2d": _torch_conv,
    "softmax": _torch_softmax,
}
_ONEDNN: dict[str, Form] = {"matmul": _onednn_matmul, "conv2d": _onednn_conv}
