"""One kernel with its schedule fixed, on which only hints vary."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from rlens_tvm.backends.built import Built
from rlens_tvm.backends.cpu.backend import BuiltForCpu
from rlens_tvm.backends.llc import Advisor
from rlens_tvm.farm.request import Effort
from rlens_tvm.farm.statistics import sign_interval
from rlens_tvm.ir.decisions import STOCK, Advice, Hints, Schedule
from rlens_tvm.ir.measurement import Measurement
from rlens_tvm.ir.report import Report
from rlens_tvm.ir.timing import Failure, Timing
from rlens_tvm.policy import one_pass
from rlens_tvm.policy.checkpoint import Checkpoint
from rlens_tvm.search.runner import Candidate, CandidateBuilder, Runner
from rlens_tvm.support.errors import InputError

Candidates = TypeVar("Candidates", bound=CandidateBuilder)


class FixedKernel(Generic[Candidates]):
    def __init__(self, runner: Candidates, schedule: Schedule) -> None:
        self.runner, self.schedule = runner, schedule

    @cached_property
    def stock(self) -> Built:
        built = self.build(STOCK)
        if isinstance(built, Failure):
            raise InputError(f"no kernel for {self.runner.workload}: {built.reason}")
        return built

    @property
    def function(self) -> str:
        """The one that does most of the work."""
        return self.stock.lowered.hot_function

    def build(self, hints: Hints) -> Built | Failure:
        return self.runner.build(Candidate(self.schedule, hints))

    def look(self, advice: Advice) -> Report | None:
        """The function under that advice, with its live ranges unless they are hinted already."""
        built = self.build(Hints.of(advice))
        return None if isinstance(built, Failure) else built.hot

    def consult(self, advisor: Advisor) -> Hints:
        """What `advisor` settles on in one compile, for the functions that spill."""
        stock, runner = self.stock, self.runner
        assert isinstance(stock, BuiltForCpu)
        if not (spilling := [name for name, own in stock.functions.items() if own.is_spilling]):
            return STOCK
        lowered, fields = stock.lowered, {"only": spilling, **runner.fields}
        return runner.tools.llc.converse(lowered.ir, lowered.target, advisor, **fields)[1]

    def one_compile(self, policy: Checkpoint | None) -> Hints:
        """The policy's advice with no timing, if the hot loop spills."""
        if not (policy and self.stock.registers.hot_spills):
            return STOCK
        return self.consult(partial(one_pass.advise, policy))

    def time(self: "FixedKernel[Runner]", hints: Hints, effort: Effort) -> Timing | Failure:
        return self.runner.time(Candidate(self.schedule, hints), Candidate(self.schedule), effort)

    def describe(self, hints: Hints, outcome: Timing | Failure | None) -> Measurement:
        names = {"workload": str(self.runner.workload), "schedule": str(self.schedule)}
        given: dict[str, Any] = {**names, "hints": hints.to_json()}
        if isinstance(built := self.build(hints), Failure):
            outcome = built
        if isinstance(outcome, Failure):
            return Measurement(**given, status=outcome.fault.value, reason=outcome.reason)
        assert isinstance(built, Built)
        found = Measurement(
            **given,
            status="untimed",
            registers=built.registers.to_json(),
            code=built.counts,
            stock_code=self.stock.counts,
        )
        if outcome is None:
            return found
        tied = built.code_hash == self.stock.code_hash
        return replace(
            found,
            status="tie" if tied else "timed",
            speedup=1.0 if tied else outcome.speedup,
            interval=(1.0, 1.0) if tied else sign_interval(outcome.ratios),
            seconds=outcome.seconds,
            cycles=outcome.cycles,
            clock=outcome.clock.value,
        )
