"""Scores a hint policy on one kernel whose schedule is fixed, or on one program."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from rlens_tvm.cc.build_log import digest
from rlens_tvm.cc.one_compile import compile_with_policy
from rlens_tvm.farm.request import Effort
from rlens_tvm.farm.statistics import sign_interval, steadiest, unless_noisy
from rlens_tvm.ir.decisions import STOCK, Hints, RangeHint
from rlens_tvm.ir.timing import Failure, Timing
from rlens_tvm.policy.base import Policy
from rlens_tvm.programs.runner import CORES, ProgramRunner
from rlens_tvm.programs.verdicts import at_each_placement
from rlens_tvm.search import finals
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.runner import Candidate, Runner

SEARCH = Effort(rounds=4, seconds=0.01)
RUN_OFF = Effort(rounds=4, seconds=0.04)
_TIE = {"speedup": 1.0, "interval": (1.0, 1.0)}


def score(
    kernel: FixedKernel[Runner], policy: Policy, marks: Sequence[int]
) -> Iterator[dict[str, Any]]:
    """What the policy has gained after each of `marks` trials, on samples that chose nothing.

    Its first try is scored whatever it gives, as a compile with no device would have to use it.
    """
    found: dict[str, tuple[float, Hints]] = {kernel.stock.code_hash: (1.0, STOCK)}
    began = time.monotonic()
    for trial in range(1, max(marks) + 1):
        if (hints := policy.act()) is None:
            return
        if trial == 1:
            spent = time.monotonic() - began
            yield {"trials": 1, "seconds": spent, **_first_try(kernel, hints)}
            began = time.monotonic() - spent
        if max(marks) > 1 and (speedup := _try(kernel, hints, found)):
            policy.reward(hints, math.log(speedup))
        if trial > 1 and trial in marks:
            spent = time.monotonic() - began
            yield {"trials": trial, "seconds": spent, **_retimed(kernel, _run_off(kernel, found))}
            began = time.monotonic() - spent


def _try(
    kernel: FixedKernel[Runner], hints: Hints, found: dict[str, tuple[float, Hints]]
) -> float | None:
    if isinstance(built := kernel.build(hints), Failure):
        return None
    if built.code_hash not in found:
        outcome = kernel.time(hints, SEARCH)
        found[built.code_hash] = outcome.speedup if isinstance(outcome, Timing) else 0.0, hints
    return found[built.code_hash][0]


def _run_off(kernel: FixedKernel[Runner], found: dict[str, tuple[float, Hints]]) -> Hints:
    leaders = sorted(found.values(), key=lambda pair: -pair[0])[: finals.FINALISTS - 1]
    outcomes = {hints: kernel.time(hints, RUN_OFF) for _, hints in leaders if hints}
    speeds = {hints: t.speedup for hints, t in outcomes.items() if isinstance(t, Timing)}
    return max([STOCK, *speeds], key=lambda hints: speeds.get(hints, 1.0))


def _first_try(kernel: FixedKernel[Runner], hints: Hints) -> dict[str, Any]:
    whole = _retimed(kernel, hints)
    bare = Hints.of(*(replace(advice, regalloc=()) for advice in hints.functions))
    has_ranges = any(advice.regalloc for advice in hints.functions)
    whole = whole | {"actions": _actions(hints)}
    return whole | {"without_ranges": (_retimed(kernel, bare) if has_ranges else whole)["speedup"]}


def _actions(hints: Hints) -> list[str]:
    """Its switches, and the kinds of hint that any range has."""
    found = {f"allocator={hints.allocator}"} - {f"allocator={STOCK.allocator}"}
    for advice in hints.functions:
        found |= {f"{name}={value}" for name, value in advice.switches if name != "order-moves"}
        for hint in advice.regalloc:
            unasked = RangeHint(hint.live_range)._asdict().items()
            found |= {f"{name} of ranges" for name, _ in hint._asdict().items() - unasked}
    return sorted(found)


def _retimed(kernel: FixedKernel[Runner], hints: Hints) -> dict[str, Any]:
    built = kernel.build(hints)
    if not isinstance(built, Failure) and built.code_hash == kernel.stock.code_hash:
        return _TIE
    candidate = Candidate(kernel.schedule, hints)
    return _figures(finals.retime(candidate, candidate.stock, kernel.runner.time))


def score_one_compile(runner: ProgramRunner, policy: str) -> dict[str, Any]:
    """Every file as rlens-cc compiles it with no hints file, against the stock build."""
    units = {} if policy.lower() == "stock" else runner.project.units
    with ThreadPoolExecutor(CORES) as threads:
        requests = (unit.request | {"optimize": True} for unit in units.values())
        done = (
            each.compiled for each in threads.map(partial(compile_with_policy, policy), requests)
        )
        # A unit is named by the hash of its stock object.
        changed = {name: c for name, c in zip(units, done, strict=True) if digest(c.code) != name}
    if not changed:
        return _TIE
    return _figures(unless_noisy(steadiest(lambda: at_each_placement(runner, changed))))


def _figures(timing: Timing | Failure) -> dict[str, Any]:
    if isinstance(timing, Failure):
        return {"speedup": None, "interval": None, "error": timing.reason}
    return {"speedup": timing.speedup, "interval": sign_interval(timing.ratios)}
