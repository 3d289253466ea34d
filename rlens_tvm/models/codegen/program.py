"""A model as steps over buffers, before any of them has code or an address."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from rlens_tvm.ir.dtypes import FLOAT16
from rlens_tvm.ir.stages import Stage
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph.sizes import Dim, Extent, product
from rlens_tvm.ops.workload import Operator

Op = TypeVar("Op", bound=Operator)
TYPICAL = 128  # rows or tokens, that a kernel is tuned for when their number varies


def typical_sizes(dims: Sequence[Dim]) -> dict[str, int]:
    """One item of a batch, and about as many tokens as the kernels were tuned for."""
    return {
        dim.name: max(dim.low, 1 if "batch" in dim.name.lower() else min(dim.high, TYPICAL))
        for dim in dims
    }


class Kind(NamedTuple):
    """Layers of one kind share a kernel."""

    workload: Operator
    varying: bool
    plain: bool  # Winograd would lose on its few rows, or would widen its weights


@dataclass(eq=False)
class Layer(Generic[Op]):
    """A step that a tuned kernel computes. An operand is a tensor if it is fixed."""

    workload: Op
    data: View
    out: View
    weights: View | Tensor | None = None
    more: dict[str, View | Tensor] = field(default_factory=dict)  # by the workload's names
    # If it has any, the kernel reads these in place of the workload's, which are typical ones.
    sizes: tuple[Extent, ...] = ()
    times: Extent = 1  # it is called for each item of a batch whose size varies
    when: Extent = 1  # 0 at the sizes where another layer does its work
    has_few_rows: bool = False  # in most calls, though their number varies

    @property
    def kind(self) -> Kind:
        is_half = getattr(self.workload, "b", None) == FLOAT16
        return Kind(self.workload, bool(self.sizes), self.has_few_rows or is_half)

    def step(self, operand: View, name: str) -> Extent:
        """The bytes from one item of the batch to the next. Filters serve every item."""
        if self.times == 1 or name not in ("A", "B", "input", "residual", "out"):
            return 0
        return operand.dtype.nbytes * product(operand.shape) // self.times

    @property
    def tensors(self) -> list[View]:
        operands = self.data, self.weights, *self.more.values(), self.out
        return [operand for operand in operands if isinstance(operand, View)]

    @property
    def residual(self) -> View | None:
        return view if isinstance(view := self.more.get("residual"), View) else None


class Routine(NamedTuple):
    """A stage, or a step in C, over `t0`, `t1` and so on. It writes the last of them."""

    name: str
    body: Stage | str
    tensors: Sequence[View]
    work: Extent  # about the elements that it touches
    complaint: str = ""  # why the run has failed, if the step sets `*fault`

    @property
    def out(self) -> View:
        return self.tensors[-1]


class State(NamedTuple):
    """The names of an input and of the output that follows it, and where each lies."""

    input: str
    output: str
    old: View
    new: View


@dataclass
class Program:
    arguments: dict[str, View] = field(default_factory=dict)
    results: dict[str, View] = field(default_factory=dict)
    steps: list[Layer[Any] | Routine] = field(default_factory=list)
    dims: Sequence[Dim] = ()
    states: list[State] = field(default_factory=list)
    advances: Mapping[Dim, Extent] = field(default_factory=dict)  # sizes after a run

    @property
    def layers(self) -> list[Layer[Any]]:
        return [step for step in self.steps if isinstance(step, Layer)]
