"""A model in the few operators that we compile.

Every node carries a value. A constant's is its own; any other's gives only its shape and type.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlens_tvm.ir.spec import Pair
from rlens_tvm.support.errors import InputError


class Unsupported(Exception):
    """Its message says what we cannot do. The importer adds which node asked for it."""

    @classmethod
    def of_type(cls, value: Tensor) -> "Unsupported":
        kind = str(value.dtype).removeprefix("torch.") if value.numel() else "empty"
        return cls(f"a tensor of it is {kind}, and models are compiled in float32")


@dataclass(eq=False)
class Node:
    op: str
    value: Tensor
    inputs: tuple["Node", ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(operand: "Operand") -> "Node":
        if isinstance(operand, Node):
            return operand
        dtype = torch.bool if isinstance(operand, bool) else torch.float32
        return constant(torch.tensor(operand, dtype=dtype))

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("subtract", self, other)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("divide", self, other)

    def __neg__(self) -> "Node":
        return apply("negative", self)

    @property
    def rank(self) -> int:
        return self.value.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def number(self) -> float | None:
        """The value of a constant with one element."""
        return float(self.value) if self.is_constant and self.value.numel() == 1 else None


Operand = Node | float
CARRIED = (torch.float32, torch.bool)  # the types of what is not constant


@dataclass(frozen=True)
class Selection:
    """Which part of a model to take, by the names of its tensors, and its inputs' sizes."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    inputs: dict[str, Node]
    outputs: dict[str, Node]


def in_order(outputs: Sequence[Node], given: Collection[Node] = ()) -> list[Node]:
    """What the outputs need besides the `given` nodes, inputs before their users."""
    order, pending = dict.fromkeys(given), list(outputs)[::-1]
    while pending:
        if pending[-1] in order:
            pending.pop()
        elif waiting := [node for node in pending[-1].inputs if node not in order]:
            pending += waiting[::-1]
        else:
            order[pending.pop()] = None
    return list(order)[len(given) :]


def evaluate(outputs: Sequence[Node], given: Mapping[Node, Tensor]) -> list[Tensor]:
    """What torch makes of our operators, from those values."""
    values = dict(given)
    for node in in_order(outputs, given):
        inputs = (values[source] for source in node.inputs)
        values[node] = _MEANINGS[node.op](*inputs, **node.attrs) if node.inputs else node.value
    return [values[node] for node in outputs]


@dataclass(frozen=True)
class Window:
    """Of a pooling or a convolution. Each field is a height and a width."""

    stride: Pair
    dilation: Pair
    before: Pair
    after: Pair


def constant(value: Any) -> Node:
    return Node("constant", torch.as_tensor(value))


def new_input(name: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Node:
    if math.prod(shape) >> 29 or 0 in shape:
        raise InputError(
            f"the input {name} must have from 1 to 2^29 elements, not {math.prod(shape)}"
        )
    return Node("input", torch.zeros((), dtype=dtype).expand(tuple(shape)))


def apply(op: str, *operands: Operand, **attrs: Any) -> Node:
    inputs = tuple(map(Node.of, operands))
    value = _MEANINGS[op](*(node.value for node in inputs), **attrs)
    if all(node.is_constant for node in inputs):
        return constant(value)
    if value.dtype not in CARRIED or not value.numel():
        raise Unsupported.of_type(value)
    # The library computes in float32 alone: it could not compare with these, or add truth values.
    for wide in (node.value for node in inputs if node.value.dtype == torch.float64 and node.rank):
        raise Unsupported.of_type(wide)
    if op == "add" and value.dtype == torch.bool:
        return apply("logical_or", *inputs)
    return Node(op, value.new_zeros(()).expand(value.shape), inputs, attrs)


def as_float(node: Node) -> Node:
    return node if node.value.dtype == torch.float32 else apply("number", node)


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], fill: float = 0.0) -> Tensor:
    """`before` and `after` are for the last axes."""
    sides = [size for pair in zip(before[::-1], after[::-1], strict=True) for size in pair]
    return functional.pad(x, sides, value=fill)


def _conv(x: Tensor, weights: Tensor, window: Window, groups: int) -> Tensor:
    padded = _padded(x, window.before, window.after)
    return functional.conv2d(padded, weights, None, window.stride, 0, window.dilation, groups)


def _pool(
    x: Tensor, kind: str, size: Pair, window: Window, out: Pair, counts_padding: bool
) -> Tensor:
    """`kind` is max, sum or avg. What a window meets beyond the padding never counts."""
    neutral = -math.inf if kind == "max" else 0.0
    settings = size, out, window.stride, window.dilation, window.before, window.after
    for axis, (taps, count, stride, gap, before, after) in enumerate(
        zip(*settings, strict=True), 2
    ):
        length, results = x.shape[axis], []
        for start in range(-before, count * stride - before, stride):
            places = range(start, min(start + taps * gap, length + after), gap)
            inside = [place for place in places if 0 <= place < length]
            met = x.index_select(axis, torch.tensor(inside, dtype=torch.int64))
            met = _padded(met.movedim(axis, -1), [0], [1], neutral)
            total = met.amax(-1) if kind == "max" else met.sum(-1)
            counted = len(places if counts_padding else inside)
            results.append(total / counted if kind == "avg" else total)
        x = torch.stack(results, axis)
    return x


# native/model/operators.h has a function for each. There, truth is the number 1.
ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name)
        for name in (
            *("add", "subtract", "multiply", "divide", "maximum", "minimum", "negative", "abs"),
            *("sqrt", "rsqrt", "exp", "log", "sin", "cos", "erf", "tanh", "sigmoid", "relu"),
            *("expm1", "log1p"),
            *("floor", "ceil", "clip", "where", "less", "less_equal", "greater", "greater_equal"),
            *("not_equal", "logical_not", "logical_and", "logical_or"),
        )
    },
    "equal": torch.eq,
    "power": torch.pow,
    "number": Tensor.float,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
# These only change how a tensor is looked at.
VIEWS: dict[str, Callable[..., Tensor]] = {
    "permute": lambda x, axes: x.permute(axes),
    "slice": lambda x, slices: x[slices],
    "broadcast": lambda x, shape: x.expand(shape),
}
_MEANINGS: dict[str, Callable[..., Tensor]] = {
    **ELEMENTWISE,
    **VIEWS,
    "reshape": lambda x, shape: x.reshape(shape),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "pad": _padded,
    "conv": _conv,
    "matmul": torch.matmul,
    "pool": _pool,
    "reduce": lambda x, kind, axes: (x.amax if kind == "max" else x.sum)(axes, keepdim=True),
    "softmax": lambda x, axis: x.softmax(axis),
    "layer_norm": lambda x, scale, shift, epsilon: functional.layer_norm(
        x, x.shape[-1:], scale, shift, epsilon
    ),
}
