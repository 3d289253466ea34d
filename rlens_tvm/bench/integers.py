"""The libraries' ways to compute an int8 workload.

Each may take its operands in whichever signedness it is fastest with, at no charge for converting.
One that cannot write int32 may write float32, or int8 that is scaled to fit.
"""

import importlib.util
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from rlens_tvm.bench.libraries import LIBRARIES, as_tensors
from rlens_tvm.bench.standings import Peer
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul

_SLOW_FLOPS = 2e9  # without VNNI, torch's own int8 product is a plain loop


def integer_peers(
    w: Matmul | Conv2d, inputs: list[Array], threads: int, largest: float
) -> Iterator[Peer]:
    """`largest` is the size of the largest sum that is checked."""
    torch.set_num_threads(threads)
    libraries = LIBRARIES[w.kind]
    for layout, (data, weights) in libraries.layouts(w, as_tensors(w, inputs)):
        unsigned = _unsigned(data)
        if torch.backends.mkldnn.is_available() and getattr(w, "batch", 1) == 1:
            yield Peer("oneDNN", f"{layout} u8s8".strip(), _onednn(w, *unsigned, weights))
        if all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            from rlens_tvm.bench.onnx_runtime import integer_call

            for kinds, right in (("u8s8", (weights, 0)), ("u8u8", _unsigned(weights))):
                name, call, unit = integer_call(w, unsigned, right, threads, largest)
                yield Peer("ONNX Runtime", f"{name} {layout or 'plain'} {kinds}", call, unit=unit)
        if isinstance(w, Matmul) and w.batch == 1 and not w.a and w.flops < _SLOW_FLOPS:
            yield Peer("torch", f"{layout} s8s8".strip(), partial(torch._int_mm, data, weights))
        exact = libraries.forms(w)["torch"](w, [data.double(), weights.double()])
        yield Peer("torch", f"{layout} float64".strip(), exact)


def _unsigned(values: Tensor) -> tuple[Tensor, int]:
    """The same numbers as uint8, and their zero point."""
    return (values, 0) if values.dtype == torch.uint8 else (values.view(torch.uint8) ^ 128, 128)


def _onednn(w: Matmul | Conv2d, data: Tensor, zero: int, weights: Tensor) -> Callable[[], Any]:
    ops, channels = torch.ops.onednn, w.tensors[-1].shape[w.channel_axis]
    coding = torch.ones(channels), torch.zeros(channels, dtype=torch.int64), None
    as_float: Any = 1.0, 0, torch.float32, "none", [], ""
    if isinstance(w, Conv2d):
        shape: Any = list(w.stride), list(w.pad), list(w.dilation), w.groups
        pack = partial(
            ops.qconv_prepack, weights.contiguous(), coding[0], 1.0, zero, *shape, data.shape
        )
        multiply = ops.qconv_pointwise.default
    else:
        shape, data = (), data.contiguous()
        pack = partial(ops.qlinear_prepack, weights.T.contiguous(), data.shape)
        multiply = ops.qlinear_pointwise.default
    packed = cache(pack) if w.const else pack
    return lambda: multiply(data, 1.0, zero, packed(), *coding, *shape, *as_float)
