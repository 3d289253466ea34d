"""A candidate after each of the two steps that build it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from rlens_tvm.ir.binary import Binary, Layout
from rlens_tvm.ir.gpu import Launch
from rlens_tvm.ir.report import Report
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.timing import Registers

UNNAMED = "rlens_unnamed_for_now_"  # as long as a kernel's name, so that it can be replaced in code
PACK, RUN = f"{UNNAMED}_pack", f"{UNNAMED}_run"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Generated(NamedTuple):
    """What TVM's helper process makes of a template. Its symbols are still placeholders."""

    ir: str  # optimised LLVM IR, or CUDA source
    hot_function: str
    scratch_bytes: int = 0
    launches: Sequence[Sequence[int]] = ()  # of a GPU's kernels
    separable: bool = False  # as in Lowered


@dataclass(frozen=True)
class Lowered:
    """A schedule as LLVM IR or CUDA source. Stock and hinted code are both made from this."""

    ir: str
    target: Target
    layout: Layout
    hot_function: str
    slack: float
    tensors: int = 0
    launches: tuple[Launch, ...] = ()  # on a GPU: of `pack`, `run`, and any that joins its sums
    separable: bool = False  # its functions need nothing but each other


@dataclass(frozen=True)
class Built(ABC):
    lowered: Lowered
    pieces: Sequence[bytes]  # what the compiler made of the whole, or of each function

    @cached_property
    def code_hash(self) -> str:
        return hashlib.sha256(b"".join(self.pieces)).hexdigest()[:24]

    @property
    @abstractmethod
    def code(self) -> bytes:
        """One relocatable object, for linking into other programs."""

    @property
    @abstractmethod
    def binary(self) -> Binary: ...

    @property
    @abstractmethod
    def registers(self) -> Registers: ...

    @property
    @abstractmethod
    def counts(self) -> dict[str, float]:
        """What one call of the hot function runs, for a reward to judge."""

    @property
    def hot(self) -> Report:
        """rlens-llc's report on the function that does most of the work."""
        raise NotImplementedError("only code from LLVM has one")
