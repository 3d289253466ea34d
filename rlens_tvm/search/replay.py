"""`measure`: replays one trial."""

from collections.abc import Mapping
from typing import Any

from rlens_tvm.backends.catalog import backend_of
from rlens_tvm.config.entries import split_programs
from rlens_tvm.config.options import DEVICE, Options, takes
from rlens_tvm.config.suites import as_source, read_entries
from rlens_tvm.ir.decisions import Hints
from rlens_tvm.ir.timing import Failure, Timing
from rlens_tvm.search import finals
from rlens_tvm.search.runner import Candidate
from rlens_tvm.search.tasks import open_kernels
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.interrupts import interruptible
from rlens_tvm.views.notebook import Replay


@takes(Options, f"{DEVICE} schedule const")
def measure(workload: Any, *, hints: Mapping[str, Any] | None = None, options: Options) -> Replay:
    """Builds and checks one kernel, and times it against stock allocation of the same schedule.

    `schedule` and `hints` are as a `Result` gives them; left out, they are the default and none.
    """
    entries = read_entries([as_source(workload)])
    if programs := split_programs(entries)[0]:
        name = quote(programs[0].workload)
        raise InputError(f"{name} is a program, which only tune, train, evaluate and bench take")
    if len(entries) > 1:
        raise InputError(f"measure takes one workload, but {quote(workload)} has {len(entries)}")
    try:
        advice = Hints.from_json({} if hints is None else hints)
        hash(advice)
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"hints must have the form of a result's: {error}") from None
    with interruptible(), open_kernels(entries, options) as (device, (kernel,)):
        candidate = Candidate(kernel.schedule, advice)
        outcome: Timing | Failure | None
        if device.emulated:
            built = kernel.runner.checked(candidate)
            outcome = built if isinstance(built, Failure) else None
        else:
            outcome = finals.retime(candidate, candidate.stock, kernel.runner.time)
        found = kernel.describe(advice, outcome)
        backend, tools = backend_of(kernel.runner.target), kernel.runner.tools
        loops = {} if found.reason else backend.hot_loops(kernel.stock.lowered, advice, tools)
        return Replay(**vars(found), loops=loops)
