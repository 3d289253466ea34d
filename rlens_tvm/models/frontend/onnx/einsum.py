"""ONNX's Einsum, as matrix products. torch writes its own that way."""

from rlens_tvm.models import operators as ops
from rlens_tvm.models.graph.nodes import Node
from rlens_tvm.models.graph.sizes import broadcast_shape, product
from rlens_tvm.models.operators import indexing


def einsum(*operands: Node, equation: str) -> Node:
    """Joins the operands from left to right, each pair by one matrix product."""
    sides, arrow, result = equation.replace(" ", "").partition("->")
    pairs = list(zip(sides.split(","), operands, strict=True))
    spare = "".join(map(chr, range(256, 256 + max(x.rank - len(s) + 3 for s, x in pairs))))
    dots = {s: spare[len(spare) - (x.rank - len(s) + 3) :] for s, x in pairs if "..." in s}
    every = max(dots.values(), key=len, default="")
    once = "".join(sorted(c for c in sides if c.isalpha() and sides.count(c) == 1))
    result = result.replace("...", every) if arrow else every + once
    (names, x), *rest = (_diagonals(s.replace("...", dots.get(s, "")), x) for s, x in pairs)
    while rest:
        (other, y), *rest = rest
        later = result + "".join(s for s, _ in rest)
        names, x = _contract(names, x, other, y, later)
    if summed := [axis for axis, name in enumerate(names) if name not in result]:
        x = ops.squeeze(ops.reduce(x, "sum", summed), summed)
    return ops.permute(x, map([name for name in names if name in result].index, result))


def _diagonals(names: str, x: Node) -> tuple[str, Node]:
    if (kept := "".join(dict.fromkeys(names))) == names:
        return names, x
    shape = tuple(x.shape[names.index(name)] for name in kept)
    return kept, indexing.TAKE(x, axes=tuple(map(kept.index, names)), shape=shape)


def _contract(own: str, x: Node, other: str, y: Node, later: str) -> tuple[str, Node]:
    batch, summed = ([c for c in own if c in other and (c in later) == kept] for kept in (1, 0))
    rows, columns = [c for c in own if c not in other], [c for c in other if c not in own]
    x = ops.permute(x, map(own.index, batch + rows + summed))
    y = ops.permute(y, map(other.index, batch + summed + columns))
    lead, (x_rest, y_rest) = len(batch), (side.shape[len(batch) :] for side in (x, y))
    m, n = x_rest[: len(rows)], y_rest[len(summed) :]
    left = ops.reshape(x, [*x.shape[:lead], product(m), -1])
    total = ops.matmul(left, ops.reshape(y, [*y.shape[:lead], -1, product(n)]))
    shape = [*broadcast_shape(x.shape[:lead], y.shape[:lead]), *m, *n]
    return "".join(batch + rows + columns), ops.reshape(total, shape)
