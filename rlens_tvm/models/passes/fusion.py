"""Folds an element-wise node into the layer whose output it alone uses."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlens_tvm.ir.dtypes import BFLOAT16, FLOAT32, INT32
from rlens_tvm.models import operators as ops
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.codegen.program import Layer
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph.nodes import Elementwise, Node, Operator
from rlens_tvm.models.graph.sizes import product
from rlens_tvm.models.operators import quantized
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.weighted_sum import WeightedSum

_ACTIVATIONS: dict[Operator, str] = {ops.RELU: "relu", ops.GELU: "gelu", ops.SILU: "silu"}


class OpenLayers(dict[Node, Layer[WeightedSum]]):
    """By the nodes that are the whole output of one, which nothing else has seen or will see."""

    def __init__(self, places: Places) -> None:
        self._places = places

    def fuse(self, node: Node) -> View | None:
        """The node's values, if the layer before it now computes them."""
        for source in node.inputs[::-1] if isinstance(node.op, Elementwise) else ():
            if source in self and source.shape == node.shape:
                seen = self._places.view(source)
                if _Fusion(self._places, self[source], seen).take(node, source):
                    return replace(seen, dtype=node.dtype)
        return None

    def note(self, node: Node, made: object) -> None:
        """Of a node with one use, and what it was lowered to."""
        if isinstance(made, Layer) and isinstance(made.workload, WeightedSum):
            self[node] = made
        is_whole = isinstance(node.op, Elementwise) or node.op in (ops.PERMUTE, ops.RESHAPE)
        for layer in filter(None, map(self.get, node.inputs)):
            if is_whole and isinstance(made, View) and made.buffer is layer.out.buffer:
                self[node] = layer


class _Fusion:
    """`seen` is the layer's output as the node sees it. Each method says whether it could."""

    def __init__(self, places: Places, layer: Layer[WeightedSum], seen: View) -> None:
        self._places, self._layer, self._seen = places, layer, seen
        self._w, self._more = layer.workload, layer.more
        self._channels = self._w.tensors[-1].shape[-1]

    def take(self, node: Node, source: Node) -> bool:
        is_first = node.inputs[0] is source
        if self._w.out == INT32:
            return node.op is ops.CAST and node.dtype == FLOAT32 and self._to_float()
        if self._w.out != FLOAT32:
            return False
        if node.op is quantized.QUANTIZE:
            return is_first and self._quantize(*node.inputs[1:])
        if self._w.act != "none" or node.dtype != FLOAT32:
            return False
        if len(node.inputs) != 2:
            return is_first and self._activation(node)
        other = node.inputs[is_first]
        if other.is_constant:
            commutes = is_first or node.op in (ops.ADD, ops.MULTIPLY)
            return commutes and self._constant(node.op, other.value.float())
        if other.dtype != FLOAT32 or node.op not in (ops.ADD, ops.MULTIPLY):
            return False
        if not (self._scale(other) if node.op is ops.MULTIPLY else self._addend(other)):
            return False
        self._places.steps.remove(self._layer)  # it now needs what was made after it
        self._places.steps.append(self._layer)
        return True

    def _set(self, operands: dict[str, View | Tensor], **keys: Any) -> bool:
        keys |= {name: True for name in operands if name != "scale"}
        self._layer.workload = replace(self._w, **keys)
        self._more |= operands
        return True

    def _activation(self, node: Node) -> bool:
        is_relu6 = node.op is ops.CLIP and [bound.number for bound in node.inputs[1:]] == [0, 6]
        act = "relu6" if is_relu6 else _ACTIVATIONS.get(node.op)
        return bool(act) and self._set({}, act=act)

    def _to_float(self) -> bool:
        self._layer.out = replace(self._layer.out, dtype=FLOAT32)
        return self._set({"scale": torch.ones(self._channels)}, out=FLOAT32)

    def _quantize(self, step: Node, zero: Node) -> bool:
        """The kernel then adds its bias to the sums, so that has to be a whole number of them."""
        w, scale, bias = self._w, self._more.get("scale"), self._more.get("bias", torch.zeros(()))
        if not isinstance(scale, Tensor) or not isinstance(bias, Tensor) or zero.number is None:
            return False
        if w.residual or w.act not in ("none", "relu"):
            return False
        sums = bias.double() / scale
        room = 2**31 - 1 - w.reduction * 255**2  # that the products' sum leaves
        is_whole = ((sums - sums.round()).abs() <= 3e-7 * sums.abs()) & (sums.abs() < room)
        if not is_whole.all() or not (step.number or 0) > 0 or zero.dtype.nbytes != 1:
            return False
        operands: dict[str, View | Tensor] = {"scale": scale / step.value.flatten()}
        operands |= {"bias": sums.round().int()} if w.bias else {}
        operands |= {"zero_out": zero.value.flatten()} if zero.number else {}
        self._layer.out.buffer.size //= 4
        self._layer.out = replace(self._layer.out, dtype=zero.dtype)
        return self._set(operands, out=zero.dtype)

    def _constant(self, op: Operator, value: Tensor) -> bool:
        """A bias, or a half of batch norm."""
        layer, bias = self._layer, self._more.get("bias")
        if isinstance(bias, View) or not (own := self._by_channel(View.of(value))):
            return False
        assert own.buffer.content is not None
        shape: Any = own.shape, own.strides
        vector = own.buffer.content.flatten().contiguous().as_strided(*shape).flatten()
        vector = vector.expand(self._channels)
        if op in (ops.ADD, ops.SUBTRACT):
            vector = vector if op is ops.ADD else -vector
            return self._set({"bias": vector if bias is None else bias + vector})
        vector = vector if op is ops.MULTIPLY else 1 / vector
        factors = self._more.get("scale", layer.weights)
        foldable = op in (ops.MULTIPLY, ops.DIVIDE) and vector.isfinite().all()
        if not foldable or self._w.residual or not isinstance(factors, Tensor):
            return False
        if self._w.is_quantized:
            self._more["scale"] = factors * vector
        else:
            trailing = int(self._w.tb) if isinstance(self._w, Matmul) else 3
            layer.weights = factors * vector.view(-1, *[1] * trailing)
        return self._set({} if bias is None else {"bias": bias * vector})

    def _scale(self, factor: Node) -> bool:
        """That of a layer whose data was quantized in this run."""
        scale, w = self._more.get("scale"), self._w
        if not isinstance(scale, Tensor) or (scale != 1).any() or w.bias or w.residual:
            return False
        if not (own := self._by_channel(self._places.view(factor))):
            return False
        whole = View.new(own.shape or [self._channels])
        return self._set({"scale": self._places.write(own, whole)})

    def _addend(self, addend: Node) -> bool:
        """The fast depthwise kernels take no residual, and a pass of its own costs less."""
        w, other, seen = self._w, self._places.view(addend), self._seen
        is_alike = other.shape == seen.shape and other.is_dense(seen.order)
        if is_alike and not w.residual and not (isinstance(w, Conv2d) and w.groups > 1):
            return self._set({"residual": other})
        own = self._by_channel(other)
        if w.bias or w.dtype == BFLOAT16 or not own or product(own.shape) != self._channels:
            return False
        return own.is_dense(range(len(own.shape))) and self._set({"bias": own})

    def _by_channel(self, value: View) -> View | None:
        """`value` over the axes that make up the channels, or over none if it is one number."""
        seen, spread = self._seen, value.broadcast(self._seen.shape)
        if value.distinct == 1:
            return spread.permute([])
        inner: list[int] = []
        for axis in (axis for axis in reversed(seen.order) if seen.shape[axis] != 1):
            if product(seen.shape[a] for a in inner) != self._channels:
                inner.insert(0, axis)
            elif spread.strides[axis] != 0:
                return None
        own = spread.permute(inner)
        return own if product(own.shape) == self._channels else None
