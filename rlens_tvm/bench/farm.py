"""The run behind `devices bench`: what the farm itself costs a trial, and how it scales."""

import itertools
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from rlens_tvm.backends.linker import binary_from_c
from rlens_tvm.farm import loopback
from rlens_tvm.farm.dispatch import dispatch
from rlens_tvm.farm.pool import Pool
from rlens_tvm.farm.request import Effort, Mode, kernel_request
from rlens_tvm.farm.threads import in_background, side_by_side
from rlens_tvm.ir.binary import Binary
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.support.errors import FarmError

SERVERS = (1, 4, 16, 64)
KEYS = "a", "b", "c"
TURNS = 3
CALLS = 7  # of its kernel, in one trial
LIBRARY_BYTES = 32 << 10  # more than most tuned kernels
_WORKLOAD = parse_workload("matmul:M=8,N=8,K=8")


def measure_farm(seconds: float, trial: float) -> dict[str, Any]:
    """The farms take turns, so that each meets the machine in the same mood."""
    logging.getLogger("rlens_tvm.farm").setLevel(logging.ERROR)  # sleepers may share cores
    with ExitStack() as stack:
        pools = {}
        for count in SERVERS:
            tracker = stack.enter_context(loopback.local_farm(count))
            pools[count] = Pool(tracker, loopback.KEY, longest=30, wait=30)
            stack.callback(pools[count].close)
        body = f"int usleep(unsigned); usleep({int(trial * 1e6 / CALLS)});"
        kernels = _fresh_copies(binary_from_c(body, pools[1].device.arch))
        rates: dict[int, list[float]] = {count: [] for count in SERVERS}
        costs, host_seconds = [], []
        for _, count in itertools.product(range(TURNS), SERVERS):
            _take_every_device(pools[count], count, kernels)
            began, used = time.monotonic(), time.process_time()
            trials = _run_for(seconds, pools[count], kernels)
            rates[count].append(len(trials) / (time.monotonic() - began))
            host_seconds.append((time.process_time() - used) / len(trials))
            costs += trials if count == 1 else []
        keys = _time_keys(max(2, int(seconds / trial)), kernels)
    medians = {count: statistics.median(rates[count]) for count in SERVERS}
    overheads = [1e3 * (whole - on_device) for whole, on_device in costs]
    return {
        "schema": SCHEMA,
        "trials": len(costs),
        "trial_ms": 1e3 * statistics.median(whole for whole, _ in costs),
        "overhead_ms": statistics.median(overheads),
        "worst_overhead_ms": max(overheads),
        "host_ms": 1e3 * statistics.median(host_seconds),
        "keys": {"keys": len(KEYS), "ratio": keys},
        "scaling": [
            {"servers": n, "trials_per_second": rate, "share_of_linear": rate / medians[1] / n}
            for n, rate in medians.items()
        ],
    }


def _take_every_device(pool: Pool, count: int, kernels: Iterator[Binary]) -> None:
    """Idle ones were handed back meanwhile. A pool asks for more only while work is waiting."""
    deadline = time.monotonic() + 5
    while pool.held < count and time.monotonic() < deadline:
        pairs = [(next(kernels), next(kernels)) for _ in range(2 * count)]
        wait([in_background(partial(_trial, pool, *pair)) for pair in pairs])


def _time_keys(count: int, kernels: Iterator[Binary]) -> float:
    """How much longer that many trials take on each of several keys than on one."""

    def trials(pool: Pool, own: list[Binary]) -> Iterator[object]:
        work = ((None, partial(_trial, pool, kernel, own[0])) for kernel in own)
        yield from dispatch(pool, partial(next, work, None))

    def time_for(pools: list[Pool]) -> float:
        streams = [trials(pool, list(itertools.islice(kernels, count))) for pool in pools]
        began = time.monotonic()
        list(side_by_side(streams, lambda: None))
        return time.monotonic() - began

    with ExitStack() as stack:
        tracker = stack.enter_context(loopback.local_farm(1, KEYS))
        pools = [stack.enter_context(closing(Pool(tracker, k, longest=30, wait=30))) for k in KEYS]
        return statistics.median(time_for(pools) / time_for(pools[:1]) for _ in range(TURNS))


def _fresh_copies(kernel: Binary) -> Iterator[Binary]:
    """Each differs in its padding, so that each is uploaded, as a new candidate would be."""
    for number in itertools.count():
        yield replace(kernel, library=kernel.library.ljust(LIBRARY_BYTES) + b"%d" % number)


def _run_for(seconds: float, pool: Pool, kernels: Iterator[Binary]) -> list[tuple[float, float]]:
    deadline, baseline = time.monotonic() + seconds, next(kernels)

    def prepare() -> tuple[None, Callable[[], tuple[float, float]]] | None:
        if time.monotonic() > deadline:
            return None
        return None, partial(_trial, pool, next(kernels), baseline)

    # Compiling ahead would count a trial's time in the queue as overhead.
    return [cost for _, cost in dispatch(pool, prepare, ahead=0)]


def _trial(pool: Pool, candidate: Binary, baseline: Binary) -> tuple[float, float]:
    """Uploads, checks and times a kernel. Returns the seconds in all, and those on the device."""
    began, on_device = time.monotonic(), 0.0
    pair, effort = [candidate, baseline], Effort(1, 0)
    for mode, samples in ((Mode.CHECK, [0] * 2000), (Mode.TIME, [])):
        request = kernel_request(mode, _WORKLOAD, pair, timeout=30, effort=effort, samples=samples)
        if (answer := pool.run(request)).status:
            raise FarmError(f"a sleeping kernel failed with status {answer.status}")
        on_device += answer.seconds
    return time.monotonic() - began, on_device
