"""A program's hot functions as kernels, for the hint policies to work on and to learn from."""

import itertools
from dataclasses import replace
from functools import lru_cache
from typing import Any

from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.built import Built, Lowered
from rlens_tvm.backends.cpu.backend import BuiltForCpu
from rlens_tvm.farm.commands import Files
from rlens_tvm.farm.request import Effort
from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.cpu import core_of
from rlens_tvm.ir.decisions import Hints
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.timing import Failure, Fault, Timing
from rlens_tvm.programs.drafts import Drafts
from rlens_tvm.programs.runner import ProgramRunner
from rlens_tvm.programs.search import PROGRAM
from rlens_tvm.programs.verdicts import PADDINGS
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.runner import Candidate, Runner
from rlens_tvm.support.errors import InputError, WorkerError, quote

MAX_FUNCTIONS, SMALLEST_SHARE = 4, 0.1


class FunctionRunner(Runner):
    """It builds the one function to look at it, and its whole file to time the program."""

    def __init__(
        self,
        program: ProgramRunner,
        tools: Builder,
        target: Target,
        unit: str,
        bitcode: str,
        name: str,
    ) -> None:
        self.workload = replace(program.program, name=f"{program.program.name}:{name}")
        self.target, self.tools, self.pool = target, tools, program.pool
        self.fields = {
            **program.project.units[unit].request,
            "bitcode": bitcode,
            "only": [name],
            "core": core_of(program.pool.device.cpu),
        }
        self._lowered = Lowered("", target, Layout("", "", 0, 0), name, 1.0)
        self._program, self._unit, self._paddings = program, unit, itertools.cycle(PADDINGS)
        self.build, self._link = lru_cache(24)(self._build), lru_cache(len(PADDINGS))(self._linked)

    def checked(self, candidate: Candidate) -> Built | Failure:
        return self.build(candidate)  # every run's output is checked as it is timed

    def time(self, candidate: Candidate, baseline: Candidate, effort: Effort) -> Timing | Failure:
        try:
            padding = next(self._paddings)
            own, theirs = (self._link(each.hints, padding) for each in (candidate, baseline))
        except WorkerError as error:
            return Failure(Fault.BUILD, str(error))
        return self._program.time(own, theirs, 2 * effort.rounds)

    def _emit(self, candidate: Candidate, **fields: Any) -> Built:
        emitted = self.tools.llc.emit("", self.target, candidate.hints, **fields)
        return BuiltForCpu(self._lowered, [emitted.code], emitted.functions)

    def _linked(self, hints: Hints, padding: int) -> Files:
        fields = {"bitcode": self.fields["bitcode"], **hints.to_json()}
        return self._program.link(self._program.compile({self._unit: fields}), padding)


def hot_functions(
    program: ProgramRunner, tools: Builder, target: Target
) -> list[FixedKernel[Runner]]:
    """As rlens-cc meets them with no hints file. The counts only choose among them."""
    drafts, found = Drafts(program), list[FixedKernel[Runner]]()
    shares = drafts.shares
    for key in sorted(shares, key=lambda key: -shares[key])[:MAX_FUNCTIONS]:
        if found and shares[key] < SMALLEST_SHARE:
            break
        unit, symbol = drafts.places[key]
        (stock,) = program.compile({unit: {"optimize": True, "ask": ["bitcode"]}}).values()
        runner = FunctionRunner(program, tools, target, unit, stock.bitcode, symbol)
        built = runner.build(Candidate(PROGRAM))
        if isinstance(built, BuiltForCpu) and symbol in built.functions:
            found.append(FixedKernel(runner, PROGRAM))
    if not found:
        raise InputError(f"every hot function of {quote(program.program.name)} is inlined away")
    return found
