"""From what the user wrote after --policy to a policy for each kernel."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path

from rlens_tvm.backends.cuda.candidate import BuiltForGpu
from rlens_tvm.ir.decisions import STOCK, Advice, Hints
from rlens_tvm.ir.target import Target
from rlens_tvm.policy import baselines, occupancy
from rlens_tvm.policy.base import Hintable, Policy
from rlens_tvm.policy.checkpoint import find_checkpoint
from rlens_tvm.support.errors import InputError
from rlens_tvm.support.interrupts import uninterrupted

_FIXED: dict[str, Callable[[Hintable], Hints]] = {
    "stock": lambda _: STOCK,
    "basic": lambda _: Hints(allocator="basic"),
    "pbqp": lambda _: Hints(allocator="pbqp"),
    "rule": baselines.rule,
    "switches": lambda kernel: Hints.of(Advice(kernel.function, baselines.BEST_SWITCHES)),
}
_SEARCHES = {search.name: search for search in (baselines.RandomSearch, baselines.HillClimbing)}


class Policies:
    """For LLVM's hints."""

    def __init__(self, given: str | Path) -> None:
        self.checkpoint = find_checkpoint(given, [*_FIXED, *_SEARCHES])
        # Stored trials belong to the weights that chose them.
        self.name = os.fspath(given).strip().lower()
        if self.checkpoint:
            self.name = f"learned:{self.checkpoint.fingerprint}"

    def require_fit(self, target: Target) -> None:
        if self.checkpoint:
            self.checkpoint.require_fit(target)

    def load(self) -> None:
        if self.checkpoint:
            with uninterrupted():  # torch is slow to load, and does not survive being stopped
                importlib.import_module("rlens_tvm.policy.learned")

    def make(self, kernel: Hintable, seed: int) -> Policy:
        if self.name in _FIXED:
            return baselines.Fixed(self.name, _FIXED[self.name](kernel))
        if self.checkpoint is None:
            return _SEARCHES[self.name](kernel, seed)
        from rlens_tvm.policy.learned import LearnedPolicy

        return LearnedPolicy(kernel, seed, self.checkpoint)


class OccupancyPolicies(Policies):
    """For ptxas's hints. What one kernel teaches the learned policy serves the next."""

    def __init__(self, given: str | Path) -> None:
        self.checkpoint, self.name, self._weights = None, os.fspath(given).strip().lower(), None
        if self.name not in ("learned", "stock", "random"):
            raise InputError("with --target cuda, --policy is learned, stock or random")
        if self.name == "learned":
            self.name, self._weights = "learned:occupancy", occupancy.first_weights()

    def make(self, kernel: Hintable, seed: int) -> Policy:
        assert isinstance(kernel.stock, BuiltForGpu)
        return occupancy.OccupancyPolicy(self.name, kernel.stock, seed, self._weights)


POLICIES: dict[str, type[Policies]] = {"llvm": Policies, "cuda": OccupancyPolicies}
