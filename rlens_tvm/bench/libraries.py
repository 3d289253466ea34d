"""Each installed library's fastest ways to compute a workload.

A peer gets every advantage that a careful user would give it: weights packed beforehand where
they are fixed, whichever memory format it prefers, and float32 in place of slow float16.
"""

import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlens_tvm.bench import convnet
from rlens_tvm.bench.cuda import conv_layouts, matmul_layouts
from rlens_tvm.bench.standings import Peer
from rlens_tvm.ir.dtypes import BFLOAT16, Array
from rlens_tvm.ops.attention import Attention
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.softmax import Softmax
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.ops.workload import Operator

# Takes the operator and its inputs, and returns a call that gives the output. Convolutions are
# handed tensors of NCHW shape, with the strides of either memory format.
Form = Callable[[Any, list[Tensor]], Callable[[], Any]]
Layouts = Iterator[tuple[str, list[Tensor]]]

_SLOW_NARROW_FLOPS = 2e9  # some float16 paths run at 1 GFLOP/s; past this they are not tried


class Libraries(NamedTuple):
    """How others compute one operator."""

    forms: Callable[[Any], dict[str, Form]]  # by library; torch is always among them
    layouts: Callable[[Any, list[Tensor]], Layouts] = lambda _, inputs: iter([("", inputs)])
    as_output: Callable[[Any, Tensor], Tensor] = lambda _, result: result  # in our own layout


def peers(w: Operator, inputs: list[Array], threads: int) -> Iterator[Peer]:
    torch.set_num_threads(threads)
    libraries = LIBRARIES[w.kind]
    forms, out = libraries.forms(w), w.tensors[-1].dtype
    if not torch.backends.mkldnn.is_available():
        forms.pop("oneDNN", None)
    if all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        from rlens_tvm.bench.onnx_runtime import session_forms

        forms |= session_forms(w, threads)
    for layout, tensors in libraries.layouts(w, as_tensors(w, inputs)):
        wide = [tensor.float() for tensor in tensors]
        # Fixed weights are widened beforehand.
        pairs = zip(wide, tensors[: 1 if w.const else None], strict=False)
        widened = [(to, source) for to, source in pairs if to is not source]
        narrow = None
        for library, form in forms.items():
            call = form(w, wide)
            if not w.is_narrow:
                yield Peer(library, layout, call)
                continue
            if narrow is None and out.is_narrow:
                narrow = torch.as_tensor(call()).to(getattr(torch, out))
            yield Peer(library, f"{layout} via float32".strip(), _converting(widened, call, narrow))
            if library == "NumPy":
                yield Peer("NumPy on float32", layout, call, ranked=False)
            if w.tensors[0].dtype == out and _takes_narrow(library, w):
                yield Peer(library, f"{layout} {out}".strip(), form(w, tensors), rounds=True)
    if convnet.is_layer(w):  # narrow operands are widened beforehand, and the result stays wide
        data, *fixed = (tensor.float().numpy() for tensor in tensors)
        yield from convnet.peers(convnet.of_layer(w, *fixed), data, threads)


def _takes_narrow(library: str, w: Operator) -> bool:
    mkldnn = torch.backends.mkldnn.is_available()
    if w.tensors[0].dtype == BFLOAT16 and mkldnn and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return library in ("torch", "oneDNN")
    return library == "torch" and w.flops < _SLOW_NARROW_FLOPS


def as_tensors(w: Operator, arrays: list[Array]) -> list[Tensor]:
    pairs = zip(arrays, w.tensors, strict=False)
    return [torch.from_numpy(array).view(getattr(torch, tensor.dtype)) for array, tensor in pairs]


def _converting(
    widened: list[tuple[Tensor, Tensor]], call: Callable[[], Any], narrow: Tensor | None
) -> Callable[[], Any]:
    def convert_and_call() -> Any:
        for to, source in widened:
            to.copy_(source)
        return call() if narrow is None else narrow.copy_(torch.as_tensor(call()))

    return convert_and_call


def _then_activate(w: WeightedSum, call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    if w.act == "none":
        return call
    activate = torch.relu_ if w.act == "relu" else getattr(torch.ops.aten, f"{w.act}_")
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


def _attention_layouts(w: Attention, inputs: list[Tensor]) -> Layouts:
    yield "", inputs
    if w.sharing > 1 and (w.T == 1 or not (w.causal or w.mask)):
        yield "heads as queries", [inputs[0].view(w.B, w.G, -1, w.D), *inputs[1:]]


def _torch_attention(w: Attention, tensors: list[Tensor]) -> Callable[[], Any]:
    (q, k, v), mask = tensors[:3], tensors[3] if w.mask else None
    # Its own flag lines the first query up with the first key, and takes no mask beside it.
    by_flag = w.causal and w.S == w.T and not w.mask
    if w.causal and w.T > 1 and not by_flag:
        hidden = torch.full((w.T, w.S), -math.inf).triu(w.S - w.T + 1)
        mask = hidden if mask is None else mask + hidden
    attend, grouped = functional.scaled_dot_product_attention, q.shape[1] > w.G
    return lambda: attend(q, k, v, mask, is_causal=by_flag, enable_gqa=grouped)


def _fusion(w: WeightedSum) -> tuple[str, list[float], str]:
    return "swish" if w.act == "silu" else w.act, [], "none" if w.act == "gelu" else ""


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


LIBRARIES = {
    "matmul": Libraries(
        lambda w: (
            {"NumPy": _numpy_matmul, "torch": _torch_matmul}
            | ({"oneDNN": _onednn_matmul} if w.batch == 1 else {})
        ),
        matmul_layouts,
    ),
    "conv2d": Libraries(
        lambda _: {"torch": _torch_conv, "oneDNN": _onednn_conv},
        conv_layouts,
        lambda w, result: result.permute(0, 2, 3, 1) if w.layout == "nhwc" else result,
    ),
    "softmax": Libraries(lambda _: {"torch": _torch_softmax}),
    "attention": Libraries(lambda _: {"torch": _torch_attention}, _attention_layouts),
}
