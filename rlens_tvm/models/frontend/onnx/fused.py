"""The other operators that ONNX Runtime's optimisers and quantizers write, in ours."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from rlens_tvm.ir.dtypes import INT32, INT64
from rlens_tvm.models import operators as ops
from rlens_tvm.models.frontend.onnx import detection, fused_attention
from rlens_tvm.models.frontend.onnx.operators import TRANSLATORS as _ONNX
from rlens_tvm.models.frontend.translation import Translator, slots
from rlens_tvm.models.graph.nodes import Node
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.operators import indexing, quantized
from rlens_tvm.models.operators.blocked import Blocks, unpacked

# ONNX has no schemas for these. Those defaults are here that no translator has a parameter for.
DEFAULTS = {
    **dict.fromkeys(("transBatchA", "transBatchB", "past_present_share_buffer", "do_rotary"), 0),
    **dict.fromkeys(("smooth_softmax", "qk_output", "is_packed_batching", "mask_index_type"), 0),
    **dict.fromkeys(("kv_cache_bit_width", "weight_prepacked"), 0),
    **dict.fromkeys(("k_quant_type", "v_quant_type"), "NONE"),
    "stash_type": 1,
}
_INT8_LEVEL = 4  # of MatMulNBits's accuracy_level


def _skip_norm(x: Node, skip: Node, scale: Node, *rest: Any, epsilon: float = 1e-12) -> Any:
    shift, bias = slots(rest, 2)
    total = ops.affine(x, None, bias) + skip
    return [ops.layer_norm(total, -1, scale, shift, epsilon), None, None, total]


def _skip_rms_norm(
    x: Node, skip: Node, scale: Node, bias: Any = None, *, epsilon: float = 1e-12
) -> Any:
    total = ops.affine(x, None, bias) + skip
    return [_ONNX["RMSNormalization"](total, scale, axis=-1, epsilon=epsilon), None, None, total]


def _embedded(
    ids: Node, segments: Any, tables: Sequence[Any], mask: Any, places: Any, epsilon: float
) -> list[Node]:
    """`tables` are functions from indices to rows, and then the norm's scale and shift."""
    words, positions, kinds, scale, shift = tables
    total = words(ids) + positions(places or ops.COUNT(size=ids.shape[1]))
    total = ops.affine(total, None, segments and kinds(segments))
    ones = ops.cast(ops.EQUAL(mask, 1), INT32) if mask else ops.full(ids.shape, 0, INT32)
    lengths = ops.squeeze(ops.reduce(ones, "sum", [1]), [1])
    return [ops.layer_norm(total, -1, scale, shift, epsilon), lengths, total]


def _rows(table: Node, index: Node) -> Node:
    return indexing.select(table, 0, ops.cast(index, INT64), False)


def _embed(*inputs: Any, epsilon: float = 1e-12, mask_index_type: int = 1) -> list[Node]:
    """`mask_index_type` only says whether the lengths are wanted."""
    ids, segments, *tables, scale, shift, mask, places = slots(inputs, 9)
    lookups = [*(partial(_rows, table) for table in tables), scale, shift]
    return _embedded(ids, segments, lookups, mask, places, epsilon)


def _quantized_embed(ids: Node, segments: Any, *rest: Any, epsilon: float = 1e-12) -> list[Node]:
    coded = list(zip(rest[:5], rest[6:11], rest[11:16], strict=True))

    def rows(table: Node, step: Node, zero: Node, index: Node) -> Node:
        return quantized.dequantize(_rows(table, index), step, zero)

    lookups = [*(partial(rows, *own) for own in coded[:3]), *(_real(*own) for own in coded[3:])]
    return _embedded(ids, segments, lookups, rest[5], None, epsilon)


def _matmul(a: Node, b: Node, *, alpha: float = 1, transA: int = 0, transB: int = 0) -> Node:
    a, b = (
        ops.move(x, -1, -2) if turned and x.rank > 1 else x
        for x, turned in ((a, transA), (b, transB))
    )
    return ops.scaled(ops.matmul(a, b), alpha)


def _activated(x: Node, kind: str, *settings: float) -> Node:
    counts = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softplus": 0, "Softsign": 0, "HardSwish": 0}
    counts |= {"LeakyRelu": 1, "Elu": 1, "ThresholdedRelu": 1, "HardSigmoid": 2, "Clip": 2}
    if kind not in counts:
        raise Unsupported(f"the activation {kind} is not supported")
    made: Node = _ONNX[kind](x, *settings[: counts[kind]])
    return made


def _gemm(
    *inputs: Node,
    activation: str,
    activation_alpha: float = 0,
    activation_beta: float = 0,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    product = _ONNX["Gemm"](*inputs, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(product, activation, activation_alpha, activation_beta)


def _conv(
    *inputs: Any,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Sequence[int] = (),  # the weights have it too
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> Node:
    window = {"pads": pads, "strides": strides, "dilations": dilations}
    sums = _ONNX["Conv"](*inputs[:3], auto_pad=auto_pad, group=group, **window)
    total = ops.affine(sums, None, (*inputs[3:], None)[0])
    return _activated(total, activation, *activation_params) if activation else total


def _fixed(*nodes: Node | None) -> list[Any]:
    if not all(x.is_constant for x in nodes if x):
        raise Unsupported("its weights, scales and zero points must be fixed")
    return [x and x.value for x in nodes]


def _in_bytes(q: torch.Tensor, scales: torch.Tensor, zeros: Any, bits: int) -> Blocks:
    """Each has a row for each output, and `zeros` are packed as `q` is."""
    if bits not in (4, 8) or (zeros is not None and zeros.dtype != torch.uint8):
        raise Unsupported("it must have 4 or 8 bits, and zero points of those")
    middle = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
    own = middle if zeros is None else unpacked(zeros.view(len(q), -1), bits)[:, : scales.shape[1]]
    return Blocks(q, scales, own.contiguous(), bits)


def _n_bits(
    x: Node, *rest: Any, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0
) -> Node:
    """Its shapes say `K` and `block_size` again."""
    *coded, order, bias = slots(rest, 5)
    if order:
        raise Unsupported("its terms are in an order of their own")
    q, scales, zeros = _fixed(*coded)
    weights = _in_bytes(q.view(N, -1), scales.view(N, -1), zeros, bits)
    return ops.affine(weights.times(x, accuracy_level == _INT8_LEVEL), None, bias)


def _gather_blocks(
    table: Node,
    index: Node,
    *coding: Any,
    block_size: int = 128,
    bits: int = 4,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    if (table.rank, gather_axis % 2, quantize_axis % 2) != (2, 0, 1):
        raise Unsupported("it must take rows of a matrix, which has its blocks along them")
    values, scales, zeros = _fixed(table, *slots(coding, 2))
    if "stored" not in table.attrs:
        width = values.shape[1] * 8 // bits
        values = torch.nn.functional.pad(values, (0, -width % block_size * bits // 8))
        return _in_bytes(values, scales, zeros, bits).rows(index, width)
    zeros = torch.zeros_like(scales, dtype=values.dtype) if zeros is None else zeros
    return Blocks.of_values(values, scales, zeros, 4, block_size).rows(index, values.shape[1])


def _dynamic_matmul(x: Node, b: Node, steps: Node, zeros: Any = None, bias: Any = None) -> Node:
    a, step, zero = quantized.dynamically(x)
    return quantized.scaled_matmul(a, b, step, steps, zero, zeros, bias)


def _real(x: Node, step: Node, zero: Node | None) -> Node:
    return quantized.dequantize(x, ops.reshape(step, []), quantized.one_zero(x, zero))


def _coded(x: Node, like: Node, step: Node, zero: Node | None = None) -> Node:
    return quantized.QUANTIZE(x, ops.reshape(step, []), quantized.one_zero(like, zero))


def _binary(kind: str) -> Translator:
    return lambda *xs: _coded(_ONNX[kind](_real(*xs[:3]), _real(*xs[3:6])), xs[0], *xs[6:])


def _unary(inputs: Sequence[Any], function: Any, channels_last: int = 0) -> Node:
    x = _real(*inputs[:3])
    y = ops.move(function(ops.move(x, -1, 1)), 1, -1) if channels_last else function(x)
    return _coded(y, inputs[0], *inputs[3:])


def _average_pool(
    *inputs: Any,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    window: Mapping[str, Any] = {"kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    modes = {"auto_pad": auto_pad, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    pool = partial(_ONNX["AveragePool"], results=[0], **window, **modes)
    return _unary(inputs, lambda x: pool(x)[0], channels_last)


def _softmax(*inputs: Any, opset: int, axis: int = -1) -> Node:
    def softmax(x: Node) -> Node:
        rows = x if opset >= 13 else ops.reshape(x, [*x.shape[:axis], -1])
        return ops.reshape(ops.softmax(rows, axis if opset >= 13 else -1), x.shape)

    return _unary(inputs, softmax)


def _concat(step: Node, zero: Node, *rest: Any, axis: int) -> Node:
    parts = [_real(*rest[n : n + 3]) for n in range(0, len(rest), 3)]
    return _coded(ops.concat(parts, axis), zero, step, zero)


def _quantized_gemm(*inputs: Any, alpha: float = 1, transA: int = 0, transB: int = 0) -> Node:
    a, step, zero, b, steps, zeros, bias, *out = slots(inputs, 9)
    a, b = (ops.permute(x, (1, 0)) if turned else x for x, turned in ((a, transA), (b, transB)))
    steps = ops.scaled(steps, alpha)
    y = quantized.scaled_matmul(
        a, b, step, steps, zero, zeros, bias and ops.as_float(bias) * (steps * step)
    )
    return _coded(y, a, *out) if any(out) else y


_MICROSOFT: dict[str, Translator] = {
    **fused_attention.TRANSLATORS,
    "Gelu": ops.GELU,
    "BiasGelu": lambda x, bias: ops.gelu(x + bias),
    "FastGelu": lambda x, bias=None: ops.gelu(ops.affine(x, None, bias), "tanh"),
    "QuickGelu": lambda x, alpha=1.702: x * ops.SIGMOID(ops.scaled(x, alpha)),
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "EmbedLayerNormalization": _embed,
    "QEmbedLayerNormalization": _quantized_embed,
    "FusedMatMul": _matmul,
    "FusedGemm": _gemm,
    "FusedConv": _conv,
    "MatMulNBits": _n_bits,
    "GatherBlockQuantized": _gather_blocks,
    "MatMulIntegerToFloat": quantized.scaled_matmul,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "QGemm": _quantized_gemm,
    "QuantizeLinear": partial(_ONNX["QuantizeLinear"], axis=1),
    "DequantizeLinear": partial(_ONNX["DequantizeLinear"], axis=1),
    "QLinearAdd": _binary("Add"),
    "QLinearMul": _binary("Mul"),
    "QLinearSigmoid": lambda *inputs: _unary(inputs, ops.SIGMOID),
    "QLinearLeakyRelu": lambda *inputs, alpha=0.01: _unary(inputs, partial(ops.leaky, slope=alpha)),
    "QLinearGlobalAveragePool": lambda *inputs, channels_last=0: _unary(
        inputs, _ONNX["GlobalAveragePool"], channels_last
    ),
    "QLinearAveragePool": _average_pool,
    "QLinearSoftmax": _softmax,
    "QLinearConcat": _concat,
    "QLinearWhere": lambda test, *xs: _coded(
        ops.WHERE(test, _real(*xs[:3]), _real(*xs[3:6])), xs[0], *xs[6:]
    ),
}
TRANSLATORS: dict[str, Translator] = {
    **{f"com.microsoft.{kind}": translator for kind, translator in _MICROSOFT.items()},
    "SimplifiedLayerNormalization": partial(_ONNX["RMSNormalization"], axis=-1, epsilon=1e-5),
}


def _rows_in_range(inputs: Sequence[Node]) -> dict[Node, torch.Tensor]:
    table, index = (x.value for x in inputs[:2])
    return {
        inputs[1]: (torch.arange(index.numel()) * 7 % len(table)).view(index.shape).to(index.dtype)
    }


# The values to probe some operands with. ONNX Runtime takes others, which a library refuses.
PINNED: dict[str, Callable[[Sequence[Any]], dict[Node, torch.Tensor]]] = {
    "com.microsoft.GroupQueryAttention": fused_attention.whole_lengths,
    "com.microsoft.GatherBlockQuantized": _rows_in_range,
    "Range": detection.cast_sizes,
}
