"""Runs of nodes that exporters write for what is one operation to us."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from rlens_tvm.models.graph import composites as ops
from rlens_tvm.models.graph import quantized
from rlens_tvm.models.graph.meanings import ELEMENTWISE
from rlens_tvm.models.graph.nodes import Graph, Node, apply, in_order
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.passes.attention import fused_attention

_SMALL = 16  # elements of a constant that is compared by its value


def simplify(graph: Graph) -> Graph:
    """Nodes that do the same to the same operands also become one, those of patterns too."""
    return _pass(_pass(graph))


def _pass(graph: Graph) -> Graph:
    new, seen = {node: node for node in graph.inputs.values()}, dict[Any, Node]()
    for old in in_order(list(graph.outputs.values()), graph.inputs.values()):
        node = replace(old, inputs=tuple(map(new.__getitem__, old.inputs))) if old.inputs else old
        if (key := _identity(node)) not in seen:
            seen[key] = _rewritten(node)
        new[old] = seen[key]
    return replace(graph, outputs={name: new[node] for name, node in graph.outputs.items()})


def _identity(node: Node) -> Any:
    if not node.is_constant:
        return node.op, node.inputs, repr(node.attrs)
    is_small = node.value.numel() <= _SMALL and not node.attrs
    return (node.dtype, node.shape, repr(node.entries)) if is_small else node


def _rewritten(node: Node) -> Node:
    for pattern in (*_PATTERNS.get(node.op, ()), *[_before_broadcast] * (node.op in ELEMENTWISE)):
        with suppress(Unsupported):
            if found := pattern(node):
                return found
    return node


def _before_broadcast(node: Node) -> Node | None:
    """Works on a broadcast operand's own elements, and not on all their copies."""
    own = [x.inputs[0] if x.op == "broadcast" else x for x in node.inputs]
    if own == list(node.inputs) or any(
        x.rank == 0 != y.rank for x, y in zip(own, node.inputs, strict=True)
    ):
        return None  # a number with no axes would count for less when types are promoted
    return ops.broadcast(apply(node.op, *own, **node.attrs), node.shape)


def _one_reshape(node: Node) -> Node | None:
    (x,) = node.inputs
    return ops.reshape(x.inputs[0], node.shape) if x.op == "reshape" else None


def _unflattened_softmax(node: Node) -> Node | None:
    """Before opset 13, ONNX's softmax was over a matrix."""
    (softmax,) = node.inputs
    if softmax.op != "softmax" or softmax.attrs["axis"] != softmax.rank - 1:
        return None
    rows = softmax.inputs[0]
    is_back = rows.op == "reshape" and rows.inputs[0].shape == node.shape
    return (
        ops.softmax(rows.inputs[0], -1) if is_back and node.shape[-1:] == rows.shape[-1:] else None
    )


def _one_permutation(node: Node) -> Node | None:
    (x,) = node.inputs
    if x.op != "permute":
        return None
    return ops.permute(x.inputs[0], [x.attrs["axes"][axis] for axis in node.attrs["axes"]])


def _padded_conv(conv: Node) -> Node | None:
    """Takes over the zero padding that Keras writes as a layer of its own."""
    (x, weights), window = conv.inputs, conv.attrs["window"]
    turned = x.op == "permute" and x.inputs[0].op == "pad"
    pad, axes = (x.inputs[0], x.attrs["axes"]) if turned else (x, range(4))
    if pad.op != "pad" or pad.attrs["fill"] != 0:
        return None
    for side in ("before", "after"):
        sizes = ops.fixed([pad.attrs[side][axis] for axis in axes], "its padding")
        if any(sizes[:2]):
            return None
        own = getattr(window, side)
        window = replace(window, **{side: (own[0] + sizes[2], own[1] + sizes[3])})
    inputs = ops.permute(pad.inputs[0], axes), weights
    ops.fixed(inputs[0].shape[1:], "its image")
    return replace(conv, inputs=inputs, attrs=conv.attrs | {"window": window})


def _either_way(node: Node, op: str) -> Iterator[tuple[Node, ...]]:
    if node.op == op:
        yield node.inputs
        if op != "divide":
            yield node.inputs[::-1]


def _other_than(node: Node, op: str, number: float) -> Node | None:
    pairs = _either_way(node, op)
    return next((x for x, c in pairs if math.isclose(c.number or 0, number, rel_tol=1e-6)), None)


def _is_like(x: Node, node: Node) -> bool:
    return (x.shape, x.dtype) == (node.shape, torch.float32)


def _silu(node: Node) -> Node | None:
    pairs = _either_way(node, "multiply")
    gated = (x for x, gate in pairs if gate.op == "sigmoid" and gate.inputs == (x,))
    return next((apply("silu", x) for x in gated if _is_like(x, node)), None)


def _gelu(node: Node) -> Node | None:
    """Finds x * 0.5 * (1 + erf(x / sqrt 2)), in any order. ONNX had no Gelu before opset 20."""
    for product, third in _either_way(node, "multiply"):
        factors = [*product.inputs, third] if product.op == "multiply" else []
        for x in filter(None, map(_gated, factors)):
            if x in factors and _is_like(x, node) and any(f.number == 0.5 for f in factors):
                return apply("gelu", x)
    return None


def _gated(node: Node) -> Node | None:
    """The x of 1 + erf(x / sqrt 2)."""
    erf = _other_than(node, "add", 1.0)
    if erf is None or erf.op != "erf":
        return None
    scaled = erf.inputs[0]
    return _other_than(scaled, "divide", 2**0.5) or _other_than(scaled, "multiply", 0.5**0.5)


def _row_mean_of(node: Node) -> Node | None:
    if node.op != "divide" or (total := node.inputs[0]).op != "reduce":
        return None
    x, is_row = total.inputs[0], total.attrs == {"kind": "sum", "axes": (total.rank - 1,)}
    return x if is_row and node.inputs[1].number == x.shape[-1] and x.rank == node.rank else None


def _layer_norm(node: Node) -> Node | None:
    """Finds d / sqrt(mean(d * d) + epsilon) with d = x - mean(x). ONNX had none before opset 17."""
    centred, root = node.inputs
    if centred.op != "subtract" or root.op != "sqrt":
        return None
    x, mean = centred.inputs
    for variance, epsilon in _either_way(root.inputs[0], "add"):
        squares = _row_mean_of(variance)
        is_square = squares and (squares.op, squares.inputs) == ("multiply", (centred, centred))
        if is_square and _row_mean_of(mean) is x and epsilon.number and _is_like(x, node):
            return ops.layer_norm(x, x.rank - 1, None, None, epsilon.number)
    return None


def _into_layer_norm(node: Node) -> Node | None:
    """Its scale, and then its shift."""
    for norm, vector in _either_way(node, node.op):
        if norm.op == "layer_norm" and _is_like(norm, node) and vector.shape == norm.shape[-1:]:
            x, scale, shift = norm.inputs
            is_plain = shift.is_constant and not shift.value.any() and vector.dtype == norm.dtype
            if is_plain and node.op == "add":
                return replace(norm, inputs=(x, scale, vector))
            if is_plain and scale.is_constant and (scale.value == 1).all():
                return replace(norm, inputs=(x, vector, shift))
    return None


_PATTERNS: dict[str, tuple[Callable[[Node], Node | None], ...]] = {
    "reshape": (_one_reshape, _unflattened_softmax),
    "permute": (_one_permutation,),
    "conv": (quantized.on_integers, _padded_conv),
    "matmul": (quantized.on_integers, fused_attention),
    "multiply": (_gelu, _silu, _into_layer_norm),
    "add": (_into_layer_norm,),
    "divide": (_layer_norm,),
}
