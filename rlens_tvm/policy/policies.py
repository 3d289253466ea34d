"""From what the user wrote after --policy to a policy for each kernel."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path

from rlens_tvm.backends.built import Built
from rlens_tvm.backends.cuda.building import BuiltForGpu
from rlens_tvm.ir.decisions import STOCK, Advice, Hints
from rlens_tvm.ir.target import Target
from rlens_tvm.policy import baselines, occupancy
from rlens_tvm.policy.base import Policy
from rlens_tvm.policy.checkpoint import find_checkpoint
from rlens_tvm.support.errors import InputError
from rlens_tvm.support.interrupts import uninterrupted
from rlens_tvm.tuning.fixed_kernel import FixedKernel

_FIXED: dict[str, Callable[[FixedKernel], Hints]] = {
    "stock": lambda _: STOCK,
    "basic": lambda _: Hints(allocator="basic"),
    "pbqp": lambda _: Hints(allocator="pbqp"),
    "rule": baselines.rule,
    "switches": lambda kernel: Hints.of(Advice(kernel.function, baselines.BEST_SWITCHES)),
}
_SEARCHES = {search.name: search for search in (baselines.RandomSearch, baselines.HillClimbing)}


class Policies:
    def __init__(self, given: str | Path) -> None:
        self.checkpoint = find_checkpoint(given, [*_FIXED, *_SEARCHES])
        # Stored trials belong to the weights that chose them.
        self.name = os.fspath(given).strip().lower()
        if self.checkpoint:
            self.name = f"learned:{self.checkpoint.fingerprint}"
        self._is_shipped = isinstance(given, str) and given.strip().lower() == "learned"
        self._gpu_weights = occupancy.first_weights() if self._is_shipped else None

    def name_for(self, target: Target) -> str:
        return "learned:occupancy" if target.gpu and self._is_shipped else self.name

    def require_fit(self, target: Target) -> None:
        if target.gpu and not (self._is_shipped or self.name in ("stock", "random")):
            raise InputError("with --target cuda, --policy is learned, stock or random")
        if self.checkpoint:
            self.checkpoint.require_fit(target)

    def load(self) -> None:
        if self.checkpoint:
            with uninterrupted():  # torch is slow to load, and does not survive being stopped
                importlib.import_module("rlens_tvm.policy.learned")

    def for_gpu(self, stock: Built, seed: int) -> Policy:
        assert isinstance(stock, BuiltForGpu)
        name = self.name_for(stock.lowered.target)
        return occupancy.OccupancyPolicy(name, stock, seed, self._gpu_weights)

    def make(self, kernel: FixedKernel, seed: int) -> Policy:
        if kernel.runner.target.gpu:
            return self.for_gpu(kernel.stock, seed)
        if self.name in _FIXED:
            return baselines.Fixed(self.name, _FIXED[self.name](kernel))
        if self.checkpoint is None:
            return _SEARCHES[self.name](kernel, seed)
        from rlens_tvm.policy.learned import LearnedPolicy

        return LearnedPolicy(kernel, seed, self.checkpoint)
