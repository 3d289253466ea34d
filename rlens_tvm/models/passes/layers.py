"""Makes a step for a tuned kernel of each product, convolution and attention."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlens_tvm.ir.dtypes import BFLOAT16, INT8, INT32, UINT8
from rlens_tvm.models.codegen import routines
from rlens_tvm.models.codegen.program import Layer
from rlens_tvm.models.codegen.terms import Literal
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph.meanings import Shape, broadcast_shape
from rlens_tvm.models.graph.nodes import Node
from rlens_tvm.models.graph.sizes import Extent, bounds, largest, product, varies
from rlens_tvm.models.passes.places import CHANNELS_LAST, Places
from rlens_tvm.ops.attention import Attention
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.weighted_sum import CLIPPED

TYPICAL = 128  # rows or tokens, that a kernel is tuned for when their number varies
_FEW_ROWS = 4  # up to here the fastest kernels want each output's weights in one run


def _typical(size: Extent) -> int:
    low, high = bounds(size)
    return max(low, min(high, TYPICAL))


class Layers:
    """In `bfloat16`, products with fixed weights take their operands so."""

    def __init__(self, places: Places, bfloat16: bool) -> None:
        self._places, self._bfloat16 = places, bfloat16

    def conv(self, node: Node) -> Layer[Any]:
        (x, weights, *zeros), window, places = node.inputs, node.attrs["window"], self._places
        keys, more = self._types(node, weights.shape[0], narrows=node.attrs["groups"] == 1)
        dtype, pad = _data_type(x, keys), tuple(map(min, window.before, window.after))
        if pad == window.before:
            data = places.dense(x, CHANNELS_LAST, dtype)
        else:  # a kernel has its extra padding at the end
            extra = (0, 0, *(have - kept for have, kept in zip(window.before, pad, strict=True)))
            fill = places[zeros[0]] if zeros else Literal(0, torch.float32)
            source = places.dense(x, CHANNELS_LAST, dtype)
            data = places.padded(source, x.shape, extra, (0,) * 4, fill, CHANNELS_LAST)
        shape: Any = (*data.shape, *weights.shape)
        n, c, h, w, k, _, r, s = shape
        images, times = (1, n) if varies(n) else (n, 1)
        workload = Conv2d(
            *(images, c, h, w, k, r, s),
            stride=window.stride,
            pad=(pad[0], pad[1]),
            dilation=window.dilation,
            groups=node.attrs["groups"],
            layout="nhwc",
            trail=(window.after[0] - pad[0], window.after[1] - pad[1]),
            const=weights.is_constant,
            **keys,
        )
        filters = weights.value if weights.is_constant else places.dense(weights)
        out = View.new(node.shape, CHANNELS_LAST, node.dtype)
        return Layer(workload, data, out, filters, more, times=times)

    def matmul(self, node: Node) -> Layer[Any] | View:
        """A view is the result of a plain loop, for a product whose width or depth varies."""
        (a, b, *_), out = node.inputs, View.new(node.shape, None, node.dtype)
        k, n = b.shape[-2:] if b.rank > 1 else (b.shape[0], 1)
        lead: Shape = ()
        if product(b.shape[:-2]) == 1:  # one matrix serves every row
            m = product(a.shape[:-1])
        else:
            lead, m = broadcast_shape(a.shape[:-2], b.shape[:-2]), (1, *a.shape)[-2]
        batch = product(lead)
        if not (isinstance(n, int) and isinstance(k, int)):
            (left, _), (right, _) = self._matrices(a, lead, m, k), self._matrices(b, lead, k, n)
            self._places.steps.append(routines.matmul(left, right, out, batch, m, n, k))
            return out
        items, times = (batch, 1) if isinstance(batch, int) and not varies(m) else (1, batch)
        is_fixed = b.is_constant and times == 1
        keys, more = self._types(node, n, narrows=is_fixed)
        data, ta = self._matrices(a, lead, m, k, _data_type(a, keys), may_turn=not varies(m))
        weights: View | Tensor
        if is_fixed:
            tb = isinstance(m, int) and m <= _FEW_ROWS and node.op == "matmul"
            weights = b.value.reshape(*b.value.shape[:-2], k, n)
            weights = weights.expand(*lead, k, n) if lead else weights.reshape(k, n)  # type: ignore[arg-type]
            weights = weights.mT if tb else weights
        else:
            weights, tb = self._matrices(b, lead, k, n, may_turn=True)
        workload = Matmul(_typical(m), n, k, items, ta, tb, const=is_fixed, **keys)
        return Layer(workload, data, out, weights, more, (m,) * varies(m), times)

    def attention(self, node: Node) -> Layer[Any]:
        q, k, v, *masks = map(self._places.dense, node.inputs)
        shape: Any = (*q.shape, *k.shape[1:3])
        b, h, t, d, g, s = shape
        items = max(1, bounds(b)[0])
        keys = dict.fromkeys(names := node.attrs["masks"], True) | {"strict": node.attrs["strict"]}
        workload = Attention(items, h, _typical(t), d, _typical(s), g, **keys)
        more: dict[str, View | Tensor] = dict(zip(("v", *names), (v, *masks), strict=True))
        return Layer(workload, q, View.new(node.shape), k, more, (b, t, s) * varies((b, t, s)))

    def _types(
        self, node: Node, channels: Extent, narrows: bool
    ) -> tuple[dict[str, Any], dict[str, View | Tensor]]:
        """The workload's keys for its number types, and its zero points."""
        x, weights, *zeros = node.inputs
        if not zeros:
            return {
                "dtype": BFLOAT16
            } if self._bfloat16 and narrows and weights.is_constant else {}, {}
        more: dict[str, View | Tensor] = {}
        for name, zero, size in zip(("zero_a", "zero_b"), zeros, (1, channels), strict=True):
            if not zero.is_constant:
                term = self._places[zero]
                more[name] = self._places.write(term, View.new([size], None, zero.dtype))
            elif zero.value.any():
                more[name] = zero.value.flatten().expand(largest(size))
        keys: dict[str, Any] = {"dtype": INT8, "out": INT32}
        keys["a"] = UINT8 if x.dtype == torch.uint8 else None
        if narrows and weights.is_constant:  # clipping them then changes nothing
            keys["clip_b"] = (
                -CLIPPED <= int(weights.value.min()) <= int(weights.value.max()) <= CLIPPED
            )
        return keys | dict.fromkeys(more, True), more

    def _matrices(
        self,
        node: Node,
        lead: Shape,
        rows: Extent,
        columns: Extent,
        dtype: torch.dtype | None = None,
        *,
        may_turn: bool = False,
    ) -> tuple[View, bool]:
        """The operand's matrices end to end, and whether each is stored transposed."""
        places, dtype = self._places, dtype or node.dtype
        own = *(node.shape[:-2] if lead else ()), rows, columns
        term = places.view(node) if node.is_constant else places[node]
        source = term.reshape(own) if isinstance(term, View) and term.dtype == dtype else None
        source = source or places.dense(node, None, dtype).reshape(own)
        assert source is not None
        source = source.broadcast((*lead, rows, columns))
        turned = may_turn and source.strides[-2] == 1 and 1 not in (rows, columns)
        order = list(range(len(source.shape)))
        order[-2:] = order[-2:][::-1] if turned else order[-2:]
        if not source.is_dense(order):
            source = places.write(source, View.new(source.shape, order, dtype))
        return source, turned


def _data_type(x: Node, keys: dict[str, Any]) -> torch.dtype:
    return torch.bfloat16 if keys.get("dtype") == BFLOAT16 else x.dtype


def mark_cold(layers: list[Layer[Any]], most_bytes: int) -> None:
    fixed = [layer for layer in layers if layer.workload.const]
    if sum(layer.workload.tensors[1].nbytes for layer in fixed) > most_bytes:
        for layer in fixed:
            layer.workload = replace(layer.workload, cold=True)
