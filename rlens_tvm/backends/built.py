"""A candidate after each of the two steps that build it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlens_tvm.backends.cpu.llc import hot_spills
from rlens_tvm.backends.linking import link
from rlens_tvm.ir.binary import Binary, Layout
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.timing import Registers


@dataclass(frozen=True)
class Lowered:
    """A schedule as LLVM IR or CUDA source. Stock and hinted code are both made from this."""

    ir: str
    target: Target
    layout: Layout
    hot_function: str
    slack: float


@dataclass(frozen=True)
class Built:
    lowered: Lowered
    code: bytes
    functions: dict[str, dict[str, Any]]

    @cached_property
    def code_hash(self) -> str:
        return hashlib.sha256(self.code).hexdigest()[:24]

    @cached_property
    def binary(self) -> Binary:
        return Binary(self.code, link([self.code]), self.lowered.layout)

    @property
    def hot(self) -> dict[str, Any]:
        """rlens-llc's report on the function that does most of the work."""
        return self.functions[self.lowered.hot_function]

    @property
    def registers(self) -> Registers:
        # Only the greedy allocator reports pressure.
        loop, vectors = self.hot["hot_loop"], self.hot.get("pressure", {}).get("vector", {})
        return Registers(
            spills=sum(report["code"]["spills"] for report in self.functions.values()),
            reloads=sum(report["code"]["reloads"] for report in self.functions.values()),
            hot_spills=hot_spills(self.hot),
            hot_copies=loop["copies"],
            hot_pressure=vectors.get("hot_peak", 0),
        )
