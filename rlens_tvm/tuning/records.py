"""The best that is known for a workload, with no device to ask."""

import json
from contextlib import closing

from rlens_tvm.backends import catalog
from rlens_tvm.backends.cpu.templates.winograd import Winograd
from rlens_tvm.ir.decisions import Hints, Schedule
from rlens_tvm.ir.result import Result
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.workload import Workload
from rlens_tvm.tuning.options import Options
from rlens_tvm.tuning.ranking import Ranking
from rlens_tvm.tuning.runner import Candidate, Choice
from rlens_tvm.tuning.store import Store


def best_known(workload: Workload, target: Target, options: Options, compiler: str) -> Choice:
    """The measured record for that CPU with the largest gain, or else the default schedule.

    Times from different runs do not compare, but gains over the same default do.
    """
    found: list[tuple[str, Result]] = []
    if options.store.is_file():
        with closing(Store(options.store, read_only=True)) as store:
            found = store.results(str(workload), options.threads, compiler, catalog.revision())
    for text, result in sorted(found, key=lambda pair: -_gain(pair[1])):
        theirs = Target.from_fields(json.loads(text))  # it knows the device's caches too
        if not (result.measured and result.schedule and theirs.to_json() == target.to_json()):
            continue
        schedule = Schedule.from_canonical(result.schedule)
        if options.winograd or schedule.family != Winograd.family:
            return Choice(theirs, Candidate(schedule, Hints.from_json(result.hints or {})), True)
    space = catalog.templates(workload, target, options.threads)
    allowed = [t for t in space if options.winograd or not isinstance(t, Winograd)]
    return Choice(target, Candidate(Ranking(allowed, options.threads, 0).default), False)


def _gain(result: Result) -> float:
    return float((result.speedup["schedule"] or 0) * (result.speedup["hints"] or 0))
