"""Hint trials for training: stored as they finish, and timed twice only if they were noisy."""

import time

from rlens_tvm.config.options import Options
from rlens_tvm.farm.request import Effort
from rlens_tvm.farm.statistics import is_steady, steadiest
from rlens_tvm.ir.decisions import Hints
from rlens_tvm.ir.records import TRAINING
from rlens_tvm.ir.timing import Failure, Tie, Timing, Trial
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.publisher import run_key
from rlens_tvm.search.runner import Runner
from rlens_tvm.store.database import Store

# Many rough rewards teach more than a few exact ones.
EFFORT = Effort(rounds=4, seconds=0.02)


class TrialCache:
    def __init__(self, store: Store | None, options: Options) -> None:
        self.policy = "environment"  # stored with each trial
        self._store, self._options = store, options
        self._known: dict[FixedKernel[Runner], tuple[int, dict[str, Timing | Failure]]] = {}

    def time(self, kernel: FixedKernel[Runner], hints: Hints) -> Timing | Failure:
        began = time.monotonic()
        if isinstance(built := kernel.build(hints), Failure):
            return built
        run, outcomes = self._known.get(kernel) or self._open(kernel)
        if built.code_hash in outcomes:
            return outcomes[built.code_hash]
        outcome = steadiest(lambda: kernel.time(hints, EFFORT))
        facts = built.registers, built.code_hash, self.policy, time.monotonic() - began
        if is_steady(trial := Trial(kernel.schedule, hints, outcome, *facts)):
            outcomes[built.code_hash] = outcome
            if self._store:
                self._store.add_trial(run, trial)
        return outcome

    def _open(self, kernel: FixedKernel[Runner]) -> tuple[int, dict[str, Timing | Failure]]:
        run, trials = 0, []
        if self._store:
            device, fixed = kernel.runner.pool.device, {"schedule": str(kernel.schedule)}
            key = run_key(kernel.runner, device, self._options, TRAINING, fixed)
            trials = list(filter(is_steady, self._store.trials(run := self._store.run(key))))
        outcomes = {t.code_hash: t.outcome for t in trials if not isinstance(t.outcome, Tie)}
        return self._known.setdefault(kernel, (run, outcomes))
