"""Runs of nodes that exporters write for what is one operation to us."""

import math
from dataclasses import replace

from rlens_tvm.models.graph import Graph, Node, apply, in_order


def simplify(graph: Graph) -> Graph:
    new: dict[Node, Node] = {}
    for old in in_order(list(graph.outputs.values())):
        node = replace(old, inputs=tuple(map(new.__getitem__, old.inputs))) if old.inputs else old
        new[old] = _PATTERNS.get(node.op, lambda _: None)(node) or node
    return Graph(graph.inputs, {name: new[node] for name, node in graph.outputs.items()})


def _padded_conv(conv: Node) -> Node | None:
    """Takes over the zero padding that Keras writes as a layer of its own."""
    (x, weights), window = conv.inputs, conv.attrs["window"]
    turned = x.op == "permute" and x.inputs[0].op == "pad"
    pad, axes = (x.inputs[0], x.attrs["axes"]) if turned else (x, range(4))
    if pad.op != "pad" or pad.attrs["fill"] != 0:
        return None
    for side in ("before", "after"):
        images, channels, rows, columns = (pad.attrs[side][axis] for axis in axes)
        if images or channels:
            return None
        own = getattr(window, side)
        window = replace(window, **{side: (own[0] + rows, own[1] + columns)})
    inputs = apply("permute", pad.inputs[0], axes=tuple(axes)), weights
    return replace(conv, inputs=inputs, attrs=conv.attrs | {"window": window})


def _gelu(node: Node) -> Node | None:
    """Finds x * 0.5 * (1 + erf(x / sqrt 2)), in any order. ONNX had no Gelu before opset 20."""
    for product, third in (node.inputs, node.inputs[::-1]):
        factors = [*product.inputs, third] if product.op == "multiply" else []
        for x in filter(None, map(_gated, factors)):
            if x in factors and x.shape == node.shape and any(f.number == 0.5 for f in factors):
                return apply("gelu", x)
    return None


def _gated(node: Node) -> Node | None:
    """The x of 1 + erf(x / sqrt 2)."""
    erf = _other_than(node, "add", 1.0)
    if erf is None or erf.op != "erf":
        return None
    scaled = erf.inputs[0]
    return _other_than(scaled, "divide", 2**0.5) or _other_than(scaled, "multiply", 0.5**0.5)


def _other_than(node: Node, op: str, number: float) -> Node | None:
    pairs = [node.inputs, node.inputs[::-1]][: 1 if op == "divide" else 2] if node.op == op else []
    return next((x for x, c in pairs if math.isclose(c.number or 0, number, rel_tol=1e-6)), None)


_PATTERNS = {"conv": _padded_conv, "multiply": _gelu}
