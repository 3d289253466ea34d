"""Runs an instrumented build once, and says from its counts where the program's work is."""

from collections import Counter
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np

from rlens_tvm.backends.llc_protocol import Source, compile_once
from rlens_tvm.cc.hints_file import FunctionHints, ProgramHints
from rlens_tvm.ir.timing import Failure
from rlens_tvm.programs.runner import ProgramRunner
from rlens_tvm.support.errors import InputError, WorkerError, quote

Key = tuple[str, str, str]
HOT_SHARE = 0.99  # of all counts is in blocks that are hot, as in LLVM's own profiles
LEAD = 0.3  # of an indirect call's runs, by which its usual target must outnumber all others
SMALLEST_SHARE = 1e-4  # of the work; a function with less is left out of the hints file


class Profile(NamedTuple):
    hints: ProgramHints  # the counts, and no advice
    sources: dict[Key, Source]  # of the functions in `hints`
    ran: dict[str, list[str]]  # every function that ran, by unit

    @property
    def heat(self) -> float:
        return sum(source.heat for source in self.sources.values())


def take_profile(runner: ProgramRunner) -> Profile:
    units, counted, called = runner.project.units, dict[Key, np.ndarray](), dict[Key, np.ndarray]()
    numbers, names = iter(_count(runner)), dict[int, str]()
    for unit in units.values():
        for source in unit.sources:
            own, (address,), votes = np.split(
                np.fromiter(numbers, np.int64, source.words), [source.counters, source.counters + 1]
            )
            if own.any():
                key = unit.key(source)
                counted[key] = counted.get(key, 0) + own.astype(float)
                names[address], votes = source.name, votes.reshape(-1, 3)
                called[key] = max(called.get(key, votes), votes, key=lambda own: own[:, 0].sum())
    ran = {
        name: symbols
        for name, unit in units.items()
        if (symbols := [source.name for source in unit.sources if unit.key(source) in counted])
    }
    if not counted:
        raise InputError(f"{quote(runner.program.run)} runs no code that rlens-cc compiled")
    ordered = np.sort(np.concatenate(list(counted.values())))[::-1]
    hot = int(ordered[np.searchsorted(ordered.cumsum(), HOT_SHARE * ordered.sum())])
    functions = [
        FunctionHints(*key, counts=_spelled(own), targets=_targets(called[key], names, hot))
        for key, own in counted.items()
    ]
    hints = ProgramHints(max(1, hot), function=functions)

    survey = {"quick": True, "only": [], "ask": ["sources"]}
    asked = {unit: own | survey for unit, own in runner.requests(hints, ran).items()}
    sources = {
        units[unit].key(source): source
        for unit, compiled in runner.compile(asked).items()
        for source in compiled.sources
    }
    heat = Counter({key: sources[key].heat for key in counted})
    least = SMALLEST_SHARE * sum(heat.values())
    kept = sorted((f for f in functions if heat[f.key] >= least), key=lambda f: -heat[f.key])
    return Profile(hints._replace(function=kept), {f.key: sources[f.key] for f in kept}, ran)


def _targets(votes: np.ndarray, names: dict[int, str], hot: int) -> list[dict[str, Any]]:
    """Of the indirect calls that are hot, and mostly reach one function."""
    return [
        {"site": site, "callee": names[address], "share": int(50 + 50 * lead / runs)}
        for site, (runs, address, lead) in enumerate(votes)
        if runs >= max(1, hot / 10) and lead >= LEAD * runs and address in names
    ]


def unadvised_heat(runner: ProgramRunner) -> dict[str, float | None]:
    """The work of each file that takes no advice, or None where that cannot be counted."""
    parts = runner.project.unadvised
    requests = {
        part: each.request | {"optimize": True, "quick": True}
        for part, each in parts.items()
        if each.request
    }
    try:
        heat = _heat_of(runner, requests) if requests else {}
    except WorkerError:
        heat = {}
    files = dict[str, float | None]()
    for part, (file, _) in parts.items():
        known = files.get(file, 0.0)
        files[file] = None if known is None or part not in heat else known + heat[part]
    return files


def _heat_of(runner: ProgramRunner, requests: dict[str, dict[str, Any]]) -> dict[str, float]:
    compiled, total = {}, 0
    for part, request in requests.items():
        compiled[part] = compile_once(request | {"count_from": total})
        total += sum(source.words for source in compiled[part].sources)
    done = runner.run([runner.link(compiled)], counters=total, any_output=True)
    if isinstance(done, Failure):
        raise WorkerError(done.reason)
    numbers, heat = iter(done.counts), {}
    for part, request in requests.items():
        counts = [
            {"name": s.name, "hash": s.hash, "counts": list(islice(numbers, s.words))[: s.counters]}
            for s in compiled[part].sources
        ]
        survey = {"sources": counts, "hot_count": 1, "only": [], "ask": ["sources"]}
        heat[part] = sum(source.heat for source in compile_once(request | survey).sources)
    return heat


def _count(runner: ProgramRunner) -> list[int]:
    units = runner.project.units
    sizes = (sum(source.words for source in unit.sources) for unit in units.values())
    *starts, total = accumulate(sizes, initial=0)
    # Unoptimised code is much quicker to make, but some programs link or fit only when optimised.
    # Under -ffast-math it may print other digits.
    for quick in (True, False):
        fields = {"optimize": True, "quick": quick}
        asked = {unit: fields | {"count_from": n} for unit, n in zip(units, starts, strict=True)}
        try:
            done = runner.run([runner.link(runner.compile(asked))], counters=total, any_output=True)
        except WorkerError as error:
            reason = str(error)
            continue
        if not isinstance(done, Failure):
            return done.counts
        reason = done.reason
    raise InputError(f"the instrumented build of {quote(runner.program.name)} failed: {reason}")


def _spelled(counts: np.ndarray) -> str:
    """To three figures, so that a small change of input leaves most of the file as it was."""
    return " ".join(str(int(float(f"{count:.3g}"))) for count in counts)
