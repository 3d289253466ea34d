"""Candidates that are chosen with no processor to time them on, as when there is no GPU."""

import time
from dataclasses import replace
from typing import Any

from rlens_tvm.backends import catalog
from rlens_tvm.backends.built import Built
from rlens_tvm.config.options import Options
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.result import Result
from rlens_tvm.ir.timing import Failure, Fault, Trial
from rlens_tvm.policy.policies import Policies
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.job import Job, Progress, Task, TuningContext
from rlens_tvm.search.ranking import Ranking
from rlens_tvm.search.runner import Candidate, CandidateBuilder

SHORTLISTED = 12  # candidates, unless --trials says otherwise
HINT_SHARE = 1 / 3
HINTS_EACH = 4  # for one schedule, before the next best has its turn

Shortlist = dict[Candidate, Built | Failure]


def shortlist(
    bench: CandidateBuilder,
    policies: Policies,
    options: Options,
    fixed: Schedule | None,
    count: int,
) -> Shortlist:
    """The default or fixed schedule, the pressure model's favourites, then hints for the best."""
    deadline = time.monotonic() + options.seconds
    ranking = Ranking(catalog.templates(bench.workload, bench.target, 1), 1, options.seed)
    hinting = policies.name != "stock"
    found: Shortlist = {}
    schedule: Schedule | None = fixed or ranking.default
    while schedule:
        found[Candidate(schedule)] = bench.build(Candidate(schedule))
        enough = len(found) >= count - int(count * HINT_SHARE) * hinting
        if fixed or enough or time.monotonic() > deadline:
            break
        untimed = Failure(Fault.BUILD, "not measured")
        schedule = ranking.propose([Trial(c.schedule, None, untimed) for c in found])
    for stock, built in best_ranked(bench, found) if hinting else ():
        policy = policies.make(FixedKernel(bench, stock.schedule), options.seed)
        codes = {built.code_hash}
        while len(found) < count and time.monotonic() < deadline and (hints := policy.act()):
            hinted = bench.build(candidate := stock._replace(hints=hints))
            if isinstance(hinted, Built) and hinted.code_hash not in codes:
                found[candidate] = hinted
                codes.add(hinted.code_hash)
            if len(codes) > HINTS_EACH and not fixed:
                break
    return found


def best_ranked(bench: CandidateBuilder, found: Shortlist) -> list[tuple[Candidate, Built]]:
    """The stock candidates that compiled, ranked again now that their registers are known."""

    def speed(pair: tuple[Candidate, Built]) -> float:
        template = catalog.instantiate(bench.workload, bench.target, pair[0].schedule)
        return template.log_speed(pair[1].registers.hot_pressure)

    stock = [(c, built) for c, built in found.items() if isinstance(built, Built) and not c.hints]
    return sorted(stock, key=speed, reverse=True)


class UntimedJob(Job):
    """What `tune` does then. Hints are shown but not kept, since nothing confirms them."""

    def __init__(self, context: TuningContext, task: Task) -> None:
        self._bench = CandidateBuilder(context.builder, task.workload, task.target)
        self._count = context.options.trials or SHORTLISTED
        limits, fixed = [self._count, context.options.budget], task.fixed and str(task.fixed)
        super().__init__(context, task, self._bench, {"untimed": limits, "schedule": fixed})

    def _tune(self, progress: Progress) -> Result:
        bench, context, publisher = self._bench, self._context, self._publisher
        if (stored := context.store.last_result(self._run)) and stored.schedule:
            winner = Candidate(Schedule.from_canonical(stored.schedule))
            # NVRTC's code for one source varies, so the winner's row must be of this build.
            own = _describe(winner, built := bench.build(winner))
            rows = [
                own if (row["schedule"], row["hints"]) == (own["schedule"], own["hints"]) else row
                for row in stored.candidates or ()
            ]
            return publisher.ship(winner, built, replace(stored, candidates=rows))
        found = shortlist(bench, context.policies, context.options, self._task.fixed, self._count)
        winner, built = next(iter(best_ranked(bench, found) or found.items()))
        chip = catalog.backend_of(bench.target).chip
        note = f"there is no {chip}: it was ranked by a model, and has been neither run nor timed"
        rows = [_describe(*pair) for pair in found.items()]
        result = publisher.result("ok", trials=len(found), notes=[note], candidates=rows)
        return self._kept(publisher.ship(winner, built, result))


def _describe(candidate: Candidate, built: Built | Failure) -> dict[str, Any]:
    named = {"schedule": str(candidate.schedule), "hints": candidate.hints.to_json()}
    if isinstance(built, Failure):
        return {**named, "registers": None, "error": built.reason}
    return {**named, "registers": built.registers.to_json(), "error": None}
