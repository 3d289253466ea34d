"""What a kernel computes, and the text that names it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

from rlens_tvm.ir.spec import split_spec, whole_number
from rlens_tvm.support.errors import InputError, quote

Pair = tuple[int, int]
Role = Literal["in", "out", "inout"]
KERNEL_DTYPES = ("float32", "float16")  # a C function may take any of ITEM_BYTES
ITEM_BYTES = {f"float{8 * size}": size for size in (2, 4, 8)}
ITEM_BYTES |= {f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)}
MAX_TENSORS = MAX_RANK = 8  # as in native/


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    """`str()` gives the one spelling under which a workload is stored and reported."""

    kind: ClassVar[str]
    takes_options: ClassVar[bool] = True  # whether a spec may set the fields below

    dtype: str = "float32"
    out: str = "float32"
    bias: bool = False
    residual: bool = False
    act: str = "none"
    const: bool = False
    cold: bool = False  # the weights come from main memory in every call, as in a large model

    @property
    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]:
        """The kernel's arguments in order: data, weights, any bias, any residual, the output."""

    @property
    def roles(self) -> tuple[Role, ...]:
        inputs: list[Role] = ["in" for _ in self.tensors[:-1]]
        return *inputs, "out"

    @property
    @abstractmethod
    def reduction(self) -> int:
        """How many products are summed into each output."""

    @property
    def flops(self) -> int:
        return 2 * self.tensors[-1].size * self.reduction

    @property
    def is_standard(self) -> bool:
        """Whether it keeps to what the libraries that we compare with offer in one call."""
        uneven = getattr(self, "trail", (0, 0)) != (0, 0)
        return not (self.residual or self.cold or uneven or self.act == "relu6")

    @property
    def has_float16(self) -> bool:
        return any(tensor.dtype == "float16" for tensor in self.tensors)

    def _arguments(self, data: Tensor, weights: Tensor, n: int, out: Tensor) -> tuple[Tensor, ...]:
        bias, residual = Tensor("bias", (n,), self.dtype), out._replace(name="residual")
        return data, weights, *[bias] * self.bias, *[residual] * self.residual, out

    def __str__(self) -> str:
        shown = []
        for field in sorted(fields(self), key=lambda field: field.kw_only is True):
            value = getattr(self, field.name)
            if value == (self.dtype if field.name == "out" else field.default):
                continue
            if isinstance(value, tuple):
                value = value[0] if value[0] == value[1] else f"{value[0]}x{value[1]}"
            shown.append(f"{field.name}={int(value) if isinstance(value, bool) else value}")
        return f"{self.kind}:{','.join(shown)}"


@dataclass(frozen=True)
class Matmul(Workload):
    kind = "matmul"

    M: int
    N: int
    K: int
    batch: int = 1
    ta: bool = False
    tb: bool = False

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        lead = (self.batch,) if self.batch > 1 else ()
        a = (self.K, self.M) if self.ta else (self.M, self.K)
        b = (self.N, self.K) if self.tb else (self.K, self.N)
        return self._arguments(
            Tensor("A", lead + a, self.dtype),
            Tensor("B", lead + b, self.dtype),
            self.N,
            Tensor("out", (*lead, self.M, self.N), self.out),
        )

    @property
    def reduction(self) -> int:
        return self.K


@dataclass(frozen=True)
class Conv2d(Workload):
    kind = "conv2d"

    N: int
    C: int
    H: int
    W: int
    K: int
    R: int
    S: int
    stride: Pair = (1, 1)
    pad: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    layout: str = "nchw"
    trail: Pair = (0, 0)  # more padding, below and to the right only

    def __post_init__(self) -> None:
        for name, channels in (("C", self.C), ("K", self.K)):
            if channels % self.groups:
                raise InputError(f"groups={self.groups} does not divide {name}={channels}")
        if self.residual and self.layout != "nhwc":
            raise InputError("residual=1 needs layout=nhwc")
        if self.OH < 1 or self.OW < 1:
            raise InputError(
                f"the filter spans {self.span[0]}x{self.span[1]}, more than the padded input's "
                f"{self.padded[0]}x{self.padded[1]}"
            )

    @property
    def padded(self) -> Pair:
        return self.H + 2 * self.pad[0] + self.trail[0], self.W + 2 * self.pad[1] + self.trail[1]

    @property
    def is_pointwise(self) -> bool:
        return (self.R, self.S, *self.stride) == (1, 1, 1, 1) and self.padded == (self.H, self.W)

    @property
    def span(self) -> Pair:
        """The height and width of the input that one output pixel depends on."""
        return (self.R - 1) * self.dilation[0] + 1, (self.S - 1) * self.dilation[1] + 1

    @property
    def OH(self) -> int:
        return (self.padded[0] - self.span[0]) // self.stride[0] + 1

    @property
    def OW(self) -> int:
        return (self.padded[1] - self.span[1]) // self.stride[1] + 1

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        def image(c: int, h: int, w: int) -> tuple[int, ...]:
            return (self.N, c, h, w) if self.layout == "nchw" else (self.N, h, w, c)

        return self._arguments(
            Tensor("input", image(self.C, self.H, self.W), self.dtype),
            Tensor("weights", (self.K, self.C // self.groups, self.R, self.S), self.dtype),
            self.K,
            Tensor("out", image(self.K, self.OH, self.OW), self.out),
        )

    @property
    def reduction(self) -> int:
        return self.C // self.groups * self.R * self.S


@dataclass(frozen=True)
class Softmax(Workload):
    kind = "softmax"
    takes_options = False

    M: int
    N: int
    backward: bool = False  # from the softmax and its gradient, the gradient of its input

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        inputs = ("softmax", "gradient") if self.backward else ("input",)
        return tuple(Tensor(name, (self.M, self.N), "float32") for name in (*inputs, "out"))

    @property
    def reduction(self) -> int:
        return self.N

    @property
    def flops(self) -> int:
        # Multiply, add, subtract and multiply; or compare, subtract, exponentiate, add and scale.
        return (4 if self.backward else 5) * self.M * self.N


@dataclass(frozen=True)
class UserSchedule(Workload):
    """A Python file that makes a TVM schedule. What it computes is known only once it has run."""

    kind = "user"

    path: str
    fingerprint: str = ""  # of the schedule's function, so that an edit is a new workload
    buffers: tuple[Tensor, ...] = ()
    operations: int = 0

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.buffers

    @property
    def reduction(self) -> int:
        return max(1, self.operations // (2 * self.buffers[-1].size))

    @property
    def flops(self) -> int:
        return self.operations

    def __str__(self) -> str:
        return self.path


def _choice(meanings: Mapping[str, object], key: str, text: str) -> object:
    if text not in meanings:
        raise InputError(f"{key} cannot be {quote(text)}; choose from {', '.join(meanings)}")
    return meanings[text]


def _pair(key: str, text: str, low: int = 1) -> Pair:
    parts = text.replace("×", "x").split("x", maxsplit=1)
    return whole_number(key, parts[0].strip(), low), whole_number(key, parts[-1].strip(), low)


DTYPE_NAMES = dict.fromkeys(("float32", "fp32", "f32"), "float32")
DTYPE_NAMES |= dict.fromkeys(("float16", "fp16", "f16", "half"), "float16")
_FLAG = partial(_choice, {"0": False, "1": True, "false": False, "true": True})
_READERS: dict[str, Callable[[str, str], Any]] = {
    **dict.fromkeys(("ta", "tb", "bias", "residual", "const", "cold", "backward"), _FLAG),
    **dict.fromkeys(("dtype", "out"), partial(_choice, DTYPE_NAMES)),
    **dict.fromkeys(("stride", "dilation"), _pair),
    **dict.fromkeys(("pad", "trail"), partial(_pair, low=0)),
    "act": partial(_choice, {name: name for name in ("none", "relu", "relu6", "gelu")}),
    "layout": partial(_choice, {name: name for name in ("nchw", "nhwc")}),
}
KINDS: dict[str, type[Workload]] = {kind.kind: kind for kind in (Matmul, Conv2d, Softmax)}


def parse_workload(text: str) -> Workload:
    keys = {
        name: [f.name for f in fields(kind) if kind.takes_options or not f.kw_only]
        for name, kind in KINDS.items()
    }
    name, given = split_spec(text, "workload", keys)
    required = [field.name for field in fields(KINDS[name]) if field.default is MISSING]
    if missing := [key for key in required if key not in given]:
        raise InputError(f"{name} needs {', '.join(missing)}")
    values = {key: _READERS.get(key, whole_number)(key, value) for key, value in given.items()}
    if "dtype" in values:
        values.setdefault("out", values["dtype"])
    return KINDS[name](**values)
