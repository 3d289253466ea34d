"""A model as nodes, and what defines an operator. models/operators/ has most definitions.

Every node carries a value. A constant's is its own; any other's gives only its type, and its shape
at the dimensions' example sizes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rlens_tvm.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.refusals import OutOfBounds, Unsupported
from rlens_tvm.models.graph.rounding import Rounding, as_function, exact
from rlens_tvm.models.graph.sizes import Binding, Dim, Extent, Shape, Size, varies
from rlens_tvm.models.graph.torch_types import CARRIED, TORCH_TYPES, dtype_of, unsupported_type
from rlens_tvm.support.errors import InputError

if TYPE_CHECKING:
    from rlens_tvm.models.codegen.places import Lowering

_WIDE_UNSIGNED = torch.uint16, torch.uint32, torch.uint64
_SIGNLESS = {"add", "subtract", "multiply", "equal", "not_equal", "where"}
_SIGNLESS |= {f"bitwise_{name}" for name in ("and", "or", "xor", "not", "left_shift")}


@dataclass(frozen=True, eq=False, repr=False)
class Operator:
    """All that we know of one kind of node. Calling it with operands and settings makes a node."""

    name: str
    meaning: Callable[..., Tensor]  # in torch, from the operands and the settings; it sets the type
    shape: Callable[..., Shape]  # from the operands' shapes and the settings, where a size varies
    lower: Lowering
    rounding: Rounding
    _: KW_ONLY
    terms: Callable[[Node], int] = lambda _: 1  # about how many its longest sum has
    float_only: bool = False
    narrows: bool = False  # with --precision bfloat16, it may round its operands to that
    may_fail: bool = False  # it checks its operand's values as the model runs
    on_truths: Operator | None = None  # takes its place where the result is a bool
    # Exporters work out shapes with ordinary operators. These follow that for every size.
    on_sizes: Callable[..., Any] | None = None  # gives one element
    compares: bool = False  # then that is a bool
    moves: slice | None = None  # the operands whose elements it only rearranges

    def __repr__(self) -> str:
        return self.name

    def __call__(self, /, *operands: Operand, **attrs: Any) -> Node:
        return _apply(self, operands, attrs)

    def compute(self, values: Sequence[Tensor], attrs: Mapping[str, Any], at: Binding) -> Tensor:
        return self.meaning(*values, **{name: sizes.at(own, at) for name, own in attrs.items()})


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Operator):
    """native/model/elementwise.h has it as op_<name> for floats, and int_<name> for the rest."""

    shape: Callable[..., Shape] = lambda *shapes, **_: sizes.broadcast_shape(*shapes)
    lower: Lowering = lambda places, node: places.formula(node)
    rounding: Rounding = as_function

    def compute(self, values: Sequence[Tensor], attrs: Mapping[str, Any], at: Binding) -> Tensor:
        """torch has no arithmetic on these types. Ours is in int64 too, and then narrowed."""
        unsigned = next((x.dtype for x in values if x.dtype in _WIDE_UNSIGNED), None)
        if unsigned is None or "dtype" in attrs:
            return super().compute(values, attrs, at)
        if unsigned == torch.uint64 and self.name not in _SIGNLESS:
            raise Unsupported("of uint64 we have only what does not depend on the order of values")
        result = self.meaning(*(x.long() if x.dtype == unsigned else x for x in values))
        return result.to(unsigned) if result.dtype == torch.int64 else result


def first_shape(shape: Shape, *_: Shape, **__: Any) -> Shape:
    return shape


@dataclass(eq=False)
class Node:
    op: Operator
    value: Tensor
    shape: tuple[Extent, ...]
    inputs: tuple[Node, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(operand: Operand, like: DType = INT64) -> Node:
        """A whole number takes the type `like`."""
        if isinstance(operand, Node):
            return operand
        if isinstance(operand, Size):
            return size_tensor([operand], ())
        dtype = {bool: BOOL, int: like}.get(type(operand), FLOAT32)
        return constant(torch.tensor(operand, dtype=TORCH_TYPES[dtype]))

    def __add__(self, other: Operand) -> Node:
        return ADD(self, other)

    def __sub__(self, other: Operand) -> Node:
        return SUBTRACT(self, other)

    def __mul__(self, other: Operand) -> Node:
        return MULTIPLY(self, other)

    def __truediv__(self, other: Operand) -> Node:
        return DIVIDE(self, other)

    def __neg__(self) -> Node:
        return NEGATIVE(self)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.value.dtype)

    @property
    def elements(self) -> Extent:
        return sizes.product(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op is CONSTANT

    @property
    def is_known(self) -> bool:
        """Whether the dimensions alone decide its values, and it has them as `entries`."""
        return self.op in (CONSTANT, SIZES)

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
# From the inputs to the outputs, both in order; None if the file's own runtime cannot run it.
Original = Callable[[Sequence[Tensor]], list[Tensor] | None]

# What a node's own methods need. A constant and an input are given their values and their places.
CONSTANT, INPUT = (
    Operator(name, torch.clone, first_shape, lambda places, node: places[node], exact)
    for name in ("constant", "input")
)
SIZES = Operator(
    "sizes",
    lambda entries, shape, dtype: torch.tensor(entries, dtype=TORCH_TYPES[dtype]).view(shape),
    lambda entries, shape, dtype: shape,
    lambda places, node: places.numbers(node),
    exact,
)
SET_SIZE = Operator(
    "set_size", lambda x, dim: x, first_shape, lambda places, node: places.set_size(node), exact
)
LOGICAL_OR = Elementwise("logical_or", torch.logical_or)
ADD = Elementwise("add", torch.add, on_sizes=operator.add, on_truths=LOGICAL_OR)
SUBTRACT = Elementwise("subtract", torch.subtract, on_sizes=operator.sub)
MULTIPLY = Elementwise("multiply", torch.multiply, on_sizes=operator.mul)
DIVIDE = Elementwise("divide", torch.divide)
NEGATIVE = Elementwise("negative", torch.negative, rounding=exact, on_sizes=operator.neg)


@dataclass(frozen=True)
class Graph:
    inputs: dict[str, Node]
    outputs: dict[str, Node]
    dims: Sequence[Dim] = ()
    # Its file, to compare a library with. That holds a copy of the weights, and may crash on
    # inputs that the library would refuse.
    open_original: Callable[[], Original] = lambda: lambda _: None
    setters: Sequence[Node] = ()  # of the sizes that depend on values, in order
    states: Mapping[str, str] = field(default_factory=dict)  # the output that follows an input
    half: bool = False  # its weights are kept in float16, where that loses nothing
    half_ports: Collection[str] = ()  # the inputs and outputs that callers hold in float16

    @property
    def ends(self) -> list[Node]:
        """What a run computes. A node may use a size without reading its setter, so those lead."""
        return [*self.setters, *self.outputs.values()]

    def rebuilt(self, change: Callable[[Node], Node]) -> Graph:
        """`change` gets each node with its inputs changed already."""
        new = {node: node for node in self.inputs.values()}
        for old in in_order(self.ends, self.inputs.values()):
            inputs = tuple(map(new.__getitem__, old.inputs))
            new[old] = change(replace(old, inputs=inputs) if inputs else old)
        outputs = {name: new[node] for name, node in self.outputs.items()}
        return replace(self, outputs=outputs, setters=[new[node] for node in self.setters])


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
    """What torch makes of our operators, from those values. `change` sees each result first.

    The sizes that depend on values are set in `binding`.
    """
    values, order = dict(given), in_order(outputs, given)
    binding = {} if binding is None else binding
    last_user = {source: node for node in order for source in node.inputs}
    for node in order:
        inputs = [values[source] for source in node.inputs]
        is_leaf = node.op in (CONSTANT, INPUT)
        value = node.value if is_leaf else node.op.compute(inputs, node.attrs, binding)
        if node.op is SET_SIZE:
            binding[(dim := node.attrs["dim"]).name] = int(value)
            if not dim.low <= value <= dim.high:
                raise OutOfBounds(dim.name)
        values[node] = change(node, inputs, value)
        for source in {s for s in node.inputs if last_user[s] is node}.difference(outputs):
            del values[source]
    return [values[node] for node in outputs]


def constant(value: Any) -> Node:
    return Node(CONSTANT, tensor := torch.as_tensor(value), tuple(tensor.shape))


def size_tensor(entries: Sequence[Any], shape: Shape, dtype: DType = INT64) -> Node:
    attrs = {"entries": tuple(entries), "shape": tuple(shape), "dtype": dtype}
    value = SIZES.compute((), attrs, {})
    return Node(SIZES, value, tuple(shape), (), attrs) if varies(entries) else constant(value)


def new_input(name: str, shape: Shape, dtype: DType = FLOAT32) -> Node:
    if not 0 < (count := sizes.largest(sizes.product(shape))) < 1 << 29:
        raise InputError(f"the input {name} must have from 1 to 2^29 elements, not {count}")
    value = torch.zeros((), dtype=TORCH_TYPES[dtype]).expand(sizes.at(tuple(shape), {}))
    return Node(INPUT, value, tuple(shape))


def _apply(op: Operator, operands: Sequence[Operand], attrs: dict[str, Any]) -> Node:
    types = (x.dtype for x in operands[::-1] if isinstance(x, Node) and x.dtype != BOOL)
    like = next(types, INT64)
    inputs = tuple(Node.of(x, like) for x in operands)
    is_sized = varies(list(attrs.values()))
    if not is_sized and all(node.is_constant for node in inputs):
        return constant(op.compute([node.value for node in inputs], attrs, {}))
    if not is_sized and all(node.is_known for node in inputs):
        with suppress(Unsupported):  # then it is worked out as the model runs
            return _of_sizes(op, inputs, attrs)
    shapes, shape = [node.shape for node in inputs], None
    if is_sized or varies(shapes):
        shape = tuple(op.shape(*shapes, **attrs))
        for size in (size for size in shape if sizes.bounds(size)[0] < 0):
            raise Unsupported(f"its size {size} may be negative; raise --dim's lower end")
    # A value may be a stand-in, which must not fail a check.
    values = [torch.zeros_like(x.value) if op.may_fail else x.value for x in inputs]
    if not (value := op.compute(values, attrs, {})).numel():
        raise Unsupported("a tensor of it is empty")
    if value.dtype not in CARRIED:
        raise unsupported_type(value.dtype)
    # The library could not compare with wider numbers.
    if any(node.dtype == DType.FLOAT64 and node.rank for node in inputs):
        raise unsupported_type(torch.float64)
    dtype = dtype_of(value.dtype)
    if op.float_only and dtype != FLOAT32:
        raise Unsupported(f"it takes {dtype}, and we have it only for float32")
    if op.on_truths and dtype == BOOL:
        return op.on_truths(*inputs)
    shape = tuple(value.shape) if shape is None else shape
    return Node(op, value.new_zeros(()).expand(value.shape), shape, inputs, attrs)


def _of_sizes(op: Operator, inputs: Sequence[Node], attrs: Mapping[str, Any]) -> Node:
    moved = inputs[op.moves or slice(None)]
    indices = inputs[len(moved) :]
    is_whole = not any(x.dtype.is_float for x in inputs)
    if not (is_whole and (op.moves or op.on_sizes)) or varies([x.entries for x in indices]):
        raise Unsupported("it is no arithmetic on sizes")
    value = op.compute([node.value for node in inputs], attrs, {})
    if (dtype := dtype_of(value.dtype)) not in (INT32, INT64) and not op.compares:
        raise Unsupported("it gives no sizes")
    if op.on_sizes:
        arrays = (np.array(x.entries, object).reshape(x.value.shape) for x in inputs)
        return size_tensor([op.on_sizes(*own) for own in np.broadcast(*arrays)], value.shape, dtype)
    pool, places = list[Any](), []
    for node in moved:
        places.append(len(pool) + torch.arange(node.value.numel()).view(node.value.shape))
        pool += node.entries
    chosen = op.compute([*places, *(x.value for x in indices)], attrs, {})
    return size_tensor([pool[place] for place in chosen.flatten().tolist()], value.shape, dtype)
