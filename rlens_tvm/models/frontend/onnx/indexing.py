"""ONNX's operators that read or write at given positions."""

from collections.abc import Sequence
from typing import Any

from rlens_tvm.ir.dtypes import INT64
from rlens_tvm.models import operators as ops
from rlens_tvm.models.frontend.translation import Translator
from rlens_tvm.models.graph.nodes import Node
from rlens_tvm.models.operators import indexing

_JOINS = {"none": None, "add": ops.ADD, "mul": ops.MULTIPLY, "max": ops.MAXIMUM, "min": ops.MINIMUM}


def listed(given: Node | Sequence[float] | None) -> list[Any]:
    """An input in one opset may be an attribute in another."""
    return given.entries if isinstance(given, Node) else list(given or ())


def _top(x: Node, k: Node | int, axis: int, largest: int, sorted: int) -> list[Node]:
    """Any order will do for values that need not be `sorted`."""
    return indexing.top(x, ops.number(k), axis, bool(largest))


def _one_hot(places: Node, depth: Node, values: Node, axis: int) -> Node:
    count = ops.number(ops.cast(depth, INT64))
    places = ops.unsqueeze(ops.cast(places, INT64), [axis])
    numbers = ops.by_channel(ops.COUNT(size=count), places, axis)
    is_hot = ops.LOGICAL_OR(*(ops.EQUAL(places, numbers - n) for n in (0, count)))
    return ops.WHERE(is_hot, *(indexing.select(values, 0, n) for n in (1, 0)))


def _reverse(x: Node, lengths: Node, batch_axis: int, time_axis: int) -> Node:
    steps, lengths = ops.counter(x, time_axis), ops.by_channel(lengths, x, batch_axis)
    places = ops.WHERE(ops.LESS(steps, lengths), lengths - 1 - steps, steps)
    return indexing.gather(x, time_axis, ops.broadcast(places, x.shape), False)


def _write_cache(cache: Node, new: Node, starts: Any = None, *, axis: int, mode: str) -> Node:
    places = ops.affine(ops.counter(new, axis), None, starts and ops.by_channel(starts, new, 0))
    if mode == "circular":
        places = ops.REMAINDER(places, cache.shape[axis])
    return indexing.scatter(cache, axis, ops.broadcast(places, new.shape), new, None, False)


TRANSLATORS: dict[str, Translator] = {
    "Gather": lambda x, index, axis: indexing.select(x, axis, index),
    "GatherElements": lambda x, index, axis: indexing.gather(x, axis, index),
    "GatherND": lambda x, index, batch_dims: indexing.index(
        x, indexing.coordinates(index, batch_dims)
    ),
    "ScatterElements": lambda x, index, updates, axis, reduction="none": indexing.scatter(
        x, axis, index, updates, _JOINS[reduction]
    ),
    "ScatterND": lambda x, index, updates, reduction="none": indexing.put(
        x, indexing.coordinates(index), updates, _JOINS[reduction]
    ),
    "TensorScatter": _write_cache,
    "TopK": _top,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse,
}
