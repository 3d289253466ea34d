"""What every workload provides, and what those with a spec add."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from enum import IntEnum
from typing import Any, ClassVar, Self

from rlens_tvm.ir.dtypes import FLOAT32, Array
from rlens_tvm.ir.spec import whole_number
from rlens_tvm.ir.tensor import Role, Tensor
from rlens_tvm.support.errors import InputError

# Gives elements of the input with that number, in float64, from one array of indices for each axis.
Reader = Callable[..., Array]
# The rule for every algorithm: an output errs by at most this share of its own products' sizes.
ACCURACY = 1e-4
PLAIN_ERROR = 32 * FLOAT32.epsilon  # what a plain float32 sum keeps to on the usual test inputs


class Stress(IntEnum):
    """What is done to generated inputs, as in native/harness/harness.h."""

    NONE = 0
    OUTLIERS = 1
    NANS = 2
    LARGE_MEAN = 3
    MIXED_SCALES = 4


class Domain(IntEnum):
    """Where a generated float input lies, as in native/harness/harness.h."""

    SIGNED = 0  # sizes are from 1/16 to 1
    POSITIVE = 1
    ABOVE_ONE = 2  # and under 16
    NEGATIVE = 3


class Workload(ABC):
    """`str()` gives the one spelling under which it is stored and reported."""

    kind: ClassVar[str]
    language: ClassVar[str] = "template"  # of its code; see backends/builder.py
    alignment: ClassVar[int] = 1  # of its arrays, beyond that of their elements
    is_finite: ClassVar[bool] = True  # every output is, on generated inputs
    const: bool = False  # its `packed_inputs` stay the same from call to call
    cold: bool = False  # that input comes from main memory in every call, as in a large model
    fingerprint: str = ""  # of a user's file, so that an edit makes a new workload

    @property
    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]:
        """The kernel's arguments in order."""

    @property
    @abstractmethod
    def flops(self) -> int:
        """The operations in one call, or 0 if they are unknown."""

    @property
    def reduction(self) -> int:
        """How many terms are summed for each output."""
        return 1

    @property
    def roles(self) -> tuple[Role, ...]:
        inputs: list[Role] = ["in" for _ in self.tensors[:-1]]
        return *inputs, "out"

    @property
    def packed_inputs(self) -> tuple[int, ...]:
        """What `pack` reads, if a kernel packs anything."""
        return (1,)

    @property
    def bounds(self) -> tuple[int, ...]:
        """What an integer input's generated values stay under, if not 0; or a float's Domain."""
        return (0,) * len(self.tensors)

    @property
    def given(self) -> dict[int, Array]:
        """Inputs, by number, for which generated values would make no sense."""
        return {}

    def stressed(self, stress: Stress) -> tuple[int, ...]:
        """The inputs that may take such values, and not only those between -1 and 1."""
        return ()

    def stress_period(self, tensor: int) -> int:
        """An outlier or a NaN comes once in so many elements, so that most outputs read none."""
        return min(4 * self.reduction + 1, self.tensors[tensor].size)

    @property
    def is_standard(self) -> bool:
        """Whether the libraries that we compare with offer it in one call."""
        return False

    @property
    def is_narrow(self) -> bool:
        return any(tensor.dtype.is_narrow for tensor in self.tensors)

    @property
    def is_quantized(self) -> bool:
        """Whether it sums integers. That is exact, so every schedule gives the very same sums."""
        return False


def key(read: Callable[[str, str], Any], default: Any) -> Any:
    """An operator's field, with the function that reads it in a spec. Others are whole numbers."""
    return field(default=default, metadata={"read": read})


@dataclass(frozen=True)
class Operator(Workload):
    """Its fields are the keys of its spec, as in `softmax:M=3,N=8`."""

    @classmethod
    def from_keys(cls, given: dict[str, str]) -> Self:
        if missing := [f.name for f in fields(cls) if f.default is MISSING and f.name not in given]:
            raise InputError(f"{cls.kind} needs {', '.join(missing)}")
        readers = {f.name: f.metadata.get("read", whole_number) for f in fields(cls)}
        return cls(**{name: readers[name](name, text) for name, text in given.items()})

    @abstractmethod
    def reference(self, read: Reader, at: list[Array]) -> tuple[Array, Array | float]:
        """Some outputs in float64, and the error to allow in each before their own rounding.

        `at` has a column of indices for each of the output's axes.
        """

    def _is_implied(self, name: str) -> bool:
        return bool(getattr(self, name) == self.__dataclass_fields__[name].default)

    def __str__(self) -> str:
        shown = []
        for name in (f.name for f in sorted(fields(self), key=lambda f: f.kw_only is True)):
            if isinstance(value := getattr(self, name), tuple):
                value = value[0] if value[0] == value[1] else f"{value[0]}x{value[1]}"
            if not self._is_implied(name):
                shown.append(f"{name}={int(value) if isinstance(value, bool) else value}")
        return f"{self.kind}:{','.join(shown)}"
