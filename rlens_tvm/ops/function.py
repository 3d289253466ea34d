"""A function in C, C++ or LLVM IR as a workload."""

from dataclasses import dataclass
from typing import NamedTuple

from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.tensor import FUNCTION_ALIGNMENT, Role, Tensor
from rlens_tvm.ops.workload import Workload

IR_SUFFIXES = (".ll", ".bc")


class Argument(NamedTuple):
    """An array if it has a shape, and otherwise a number."""

    dtype: DType
    shape: tuple[int, ...] = ()
    role: Role = "in"
    value: int | float = 0
    below: int = 0  # an integer input's values stay under this; 0 allows any


@dataclass(frozen=True)
class Function(Workload):
    """`result` and `fingerprint` are known only once the source has been read."""

    kind, language, alignment = "function", "C", FUNCTION_ALIGNMENT
    flops = 0

    path: str
    name: str
    cflags: tuple[str, ...] = ()
    arguments: tuple[Argument, ...] = ()
    result: DType | None = None  # the type that it returns, which is checked as one more output
    fingerprint: str = ""

    @property
    def arrays(self) -> tuple[Argument, ...]:
        returned = [Argument(self.result, (1,), "out")] if self.result else []
        return *(argument for argument in self.arguments if argument.shape), *returned

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        names = [f"argument {n}" for n, given in enumerate(self.arguments, 1) if given.shape]
        pairs = zip([*names, "result"], self.arrays, strict=False)
        return tuple(Tensor(name, array.shape, array.dtype) for name, array in pairs)

    @property
    def roles(self) -> tuple[Role, ...]:
        return tuple(array.role for array in self.arrays)

    @property
    def bounds(self) -> tuple[int, ...]:
        return tuple(array.below for array in self.arrays)

    def __str__(self) -> str:
        return " ".join([f"{self.path}:{self.name}", *self.cflags])
