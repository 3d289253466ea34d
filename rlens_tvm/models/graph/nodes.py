"""A model in the few operators that we compile; meanings.py defines them.

Every node carries a value. A constant's is its own; any other's gives only its type, and its shape
at the dimensions' example sizes.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.meanings import COMPARISONS, MEANINGS, SHAPES, Shape
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import Binding, Dim, Extent, Size, varies
from rlens_tvm.support.errors import InputError

# The types of what is not constant.
CARRIED = torch.float32, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_FLOAT_ONLY = "conv", "matmul", "pool", "softmax", "layer_norm"
_ON_TRUTHS = {"add": "logical_or", "bitwise_not": "logical_not"}


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def unsupported_type(value: Tensor) -> Unsupported:
    if not value.numel():
        return Unsupported("a tensor of it is empty")
    return Unsupported(
        f"a tensor of it is {type_name(value.dtype)}, and models are compiled in float32, "
        "bool, uint8 and signed integers"
    )


@dataclass(eq=False)
class Node:
    op: str
    value: Tensor
    shape: tuple[Extent, ...]
    inputs: tuple["Node", ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(operand: "Operand", like: torch.dtype = torch.int64) -> "Node":
        """A whole number takes the type `like`."""
        if isinstance(operand, Node):
            return operand
        if isinstance(operand, Size):
            return size_tensor([operand], ())
        kinds = {bool: torch.bool, int: like}
        return constant(torch.tensor(operand, dtype=kinds.get(type(operand), torch.float32)))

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
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def elements(self) -> Extent:
        return sizes.product(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def is_known(self) -> bool:
        """Whether the dimensions alone decide its values, and it has them as `entries`."""
        return self.op in ("constant", "sizes")

    @property
    def entries(self) -> list[Any]:
        if not self.is_known:
            raise Unsupported("its sizes, axes or settings depend on the model's inputs")
        return self.value.flatten().tolist() if self.is_constant else list(self.attrs["entries"])

    @property
    def number(self) -> float | None:
        """The value of a constant with one element."""
        return self.value.item() if self.is_constant and self.value.numel() == 1 else None


Operand = Node | float | Size


@dataclass(frozen=True)
class Graph:
    inputs: dict[str, Node]
    outputs: dict[str, Node]
    dims: Sequence[Dim] = ()


def in_order(outputs: Sequence[Node], given: Collection[Node] = ()) -> list[Node]:
    """What the outputs need besides the `given` nodes, inputs before their users."""
    order, pending = dict.fromkeys(given), list(outputs)[::-1]
    known = len(order)
    while pending:
        if pending[-1] in order:
            pending.pop()
        elif waiting := [node for node in pending[-1].inputs if node not in order]:
            pending += waiting[::-1]
        else:
            order[pending.pop()] = None
    return list(order)[known:]


def evaluate(
    outputs: Sequence[Node],
    given: Mapping[Node, Tensor],
    binding: Binding | None = None,
    change: Callable[[Node, Sequence[Tensor], Tensor], Tensor] = lambda _, __, value: value,
) -> list[Tensor]:
    """What torch makes of our operators, from those values. `change` sees each result first."""
    values, order = dict(given), in_order(outputs, given)
    last_user = {source: node for node in order for source in node.inputs}
    for node in order:
        inputs = [values[source] for source in node.inputs]
        is_leaf = node.op in ("constant", "input")
        value = node.value if is_leaf else _compute(node.op, inputs, node.attrs, binding)
        values[node] = change(node, inputs, value)
        for source in {s for s in node.inputs if last_user[s] is node}.difference(outputs):
            del values[source]
    return [values[node] for node in outputs]


def _compute(op: str, inputs: Sequence[Tensor], attrs: Any, binding: Binding | None) -> Tensor:
    return MEANINGS[op](*inputs, **{k: sizes.at(v, binding or {}) for k, v in attrs.items()})


def constant(value: Any) -> Node:
    return Node("constant", tensor := torch.as_tensor(value), tuple(tensor.shape))


def size_tensor(entries: Sequence[Any], shape: Shape, dtype: torch.dtype = torch.int64) -> Node:
    attrs = {"entries": tuple(entries), "shape": tuple(shape), "dtype": dtype}
    value = _compute("sizes", (), attrs, None)
    return Node("sizes", value, tuple(shape), (), attrs) if varies(entries) else constant(value)


def new_input(name: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Node:
    if not 0 < (count := sizes.largest(sizes.product(shape))) < 1 << 29:
        raise InputError(f"the input {name} must have from 1 to 2^29 elements, not {count}")
    value = torch.zeros((), dtype=dtype).expand(sizes.at(tuple(shape), {}))
    return Node("input", value, tuple(shape))


def apply(op: str, *operands: Operand, **attrs: Any) -> Node:
    types = (x.dtype for x in operands[::-1] if isinstance(x, Node) and x.dtype != torch.bool)
    like = next(types, torch.int64)
    inputs = tuple(Node.of(x, like) for x in operands)
    is_sized = varies(list(attrs.values()))
    if not is_sized and all(node.is_constant for node in inputs):
        return _folded(op, inputs, attrs)
    if not is_sized and all(node.is_known for node in inputs):
        with suppress(Unsupported):  # then it is worked out as the model runs
            return _of_sizes(op, inputs, attrs)
    shapes, shape = [node.shape for node in inputs], None
    if is_sized or varies(shapes):
        shape = tuple(SHAPES[op](*shapes, **attrs) if op in SHAPES else shapes[0])
        for size in (size for size in shape if sizes.bounds(size)[0] < 0):
            raise Unsupported(f"its size {size} may be negative; raise --dim's lower end")
    # An index's own value may be a stand-in.
    values = [node.value * 0 if op == "index" else node.value for node in inputs]
    value = _compute(op, values, attrs, None)
    if value.dtype not in CARRIED or not value.numel():
        raise unsupported_type(value)
    # The library could not compare with wider numbers.
    for wide in (node.value for node in inputs if node.dtype == torch.float64 and node.rank):
        raise unsupported_type(wide)
    if op in _FLOAT_ONLY and value.dtype != torch.float32:
        raise Unsupported(f"it takes {type_name(value.dtype)}, and we have it only for float32")
    if op in _ON_TRUTHS and value.dtype == torch.bool:
        return apply(_ON_TRUTHS[op], *inputs)
    shape = tuple(value.shape) if shape is None else shape
    return Node(op, value.new_zeros(()).expand(value.shape), shape, inputs, attrs)


def _folded(op: str, inputs: Sequence[Node], attrs: Mapping[str, Any]) -> Node:
    """Weights remember the integers that they were made from, for patterns.py."""
    node = constant(_compute(op, [node.value for node in inputs], attrs, None))
    if op == "dequantize":
        node.attrs["quantized"] = [source.value.expand(node.value.shape) for source in inputs]
    elif op == "permute" and (parts := inputs[0].attrs.get("quantized")):
        node.attrs["quantized"] = [part.permute(attrs["axes"]) for part in parts]
    return node


def _equal(a: Extent, b: Extent) -> bool:
    return a == b or not (a < b or a > b)


def _quotient(a: Extent, b: Extent) -> Extent:
    if a < 0 or b < 1:
        raise Unsupported("it does not round down")
    return a // b


_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul},
    **{"negative": operator.neg, "maximum": sizes.most, "minimum": sizes.least},
    **{"floor_divide": _quotient, "trunc_divide": _quotient},
    **dict.fromkeys(("remainder", "fmod"), lambda a, b: a - _quotient(a, b) * b),
    **{"less": operator.lt, "less_equal": operator.le, "greater": operator.gt},
    **{"greater_equal": operator.ge, "equal": _equal, "not_equal": lambda a, b: not _equal(a, b)},
    "abs": lambda a: sizes.most(a, -a),
    "where": lambda test, a, b: a if test else b,
    "cast": lambda a: a,
}
_MOVES = "permute", "slice", "broadcast", "reshape", "concat", "take"


def _of_sizes(op: str, inputs: Sequence[Node], attrs: Mapping[str, Any]) -> Node:
    """Exporters work out shapes with ordinary operators. This follows them for every size."""
    moved = inputs[:1] if op == "take" else inputs
    if any(x.dtype.is_floating_point for x in inputs) or varies(
        [index.entries for index in inputs[len(moved) :]]
    ):
        raise Unsupported("they are no sizes")
    value = _compute(op, [node.value for node in inputs], attrs, None) if op != "index" else None
    if value is None or not (op in COMPARISONS or value.dtype in (torch.int32, torch.int64)):
        raise Unsupported("it gives no sizes")
    if op in _MOVES:
        pool, places = list[Any](), []
        for node in moved:
            places.append(len(pool) + torch.arange(node.value.numel()).view(node.value.shape))
            pool += node.entries
        chosen = _compute(op, [*places, *(x.value for x in inputs[len(moved) :])], attrs, None)
        entries = [pool[place] for place in chosen.flatten().tolist()]
    elif op in _ON_SIZES:
        arrays = (np.array(x.entries, object).reshape(x.value.shape) for x in inputs)
        entries = [_ON_SIZES[op](*each) for each in np.broadcast(*arrays)]
    else:
        raise Unsupported("it is no arithmetic")
    return size_tensor(entries, value.shape, value.dtype)


def cast(node: Node, dtype: torch.dtype) -> Node:
    return node if node.dtype == dtype else apply("cast", node, dtype=dtype)


def as_float(node: Node) -> Node:
    return cast(node, torch.float32)
