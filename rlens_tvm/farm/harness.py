"""The host's side of native/harness/: check a kernel, time a pair."""

import signal
from functools import partial
from typing import Any

import numpy as np

from rlens_tvm.farm.lease import Answer
from rlens_tvm.farm.pool import KernelKills, Pool
from rlens_tvm.farm.request import PROBE, Effort, Mode, Request, Status, kernel_request
from rlens_tvm.ir.binary import Binary
from rlens_tvm.ir.timing import Clock, Failure, Fault, Round, Timing
from rlens_tvm.ops.reference import Expected
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import FarmError, quote
from rlens_tvm.support.process import Message

RETAKES = 3
_FAULTS = {
    Status.NO_MEMORY: (Fault.CRASH, "it needs more memory than the device can give"),
    Status.NOT_LOADED: (Fault.BUILD, "the device could not load it; a symbol may be missing"),
    Status.EXITED: (Fault.CRASH, "it called exit()"),
    Status.GPU_NOT_LOADED: (Fault.BUILD, "the GPU's driver took neither its cubin nor its PTX"),
    Status.GPU_REFUSED: (Fault.BUILD, "the GPU's driver refused to launch it"),
    Status.GPU_FAULT: (Fault.CRASH, "it faulted on the GPU"),
}


def read_timing(reply: Message, device: object) -> Timing:
    rounds = (np.array(reply["rounds"]) / (1e12, 1e3, 1e12, 1e3)).tolist()
    # A time of 0 says only that the clock is coarse.
    samples = [Round(s, c or None, t, d or None) for s, c, t, d in rounds if min(s, t) > 0]
    if not samples:
        raise FarmError(f"the clock of the device at {device} stands still")
    return Timing(tuple(samples), Clock(reply["clock"]), str(device))


def read_failure(status: int, timeout: float) -> Failure:
    if status == Status.TIMED_OUT:
        return Failure(Fault.TIMEOUT, f"it ran past the limit of {timeout:g} s (--timeout)")
    if status < 0:
        return Failure(Fault.CRASH, f"it crashed: {signal.strsignal(-status)}")
    if status not in _FAULTS:
        raise FarmError(f"the harness failed with status {status}")
    return Failure(*_FAULTS[Status(status)])


def run_request(pool: Pool, request: Request, timeout: float) -> Answer | Failure:
    for retakes_left in range(RETAKES, -1, -1):
        try:
            answer = pool.run(request)
        except KernelKills as verdict:
            return Failure(Fault.CRASH, str(verdict))
        where = f"{quote(pool.key)} at {answer.address}"
        matters = answer.status == Status.TIMED_OUT or (request.timed and not answer.status)
        if answer.throttled and matters:
            pool.note(f"{where} was throttled ({answer.throttled}), so its times are long")
        if not (answer.disturbance and matters):
            break
        sequel = "were taken again" if retakes_left else f"were kept after {RETAKES} retakes"
        pool.note(f"{where} {answer.disturbance}; its samples {sequel}")
    return read_failure(answer.status, timeout) if answer.status else answer


class Harness:
    """Runs the kernels of one workload, from any thread.

    A kernel's faults are returned. FarmError means that no device is left.
    """

    def __init__(self, pool: Pool, workload: Workload, threads: int, timeout: float) -> None:
        self.pool, self._workload, self._timeout = pool, workload, timeout
        self._request = partial(
            kernel_request, threads=threads, timeout=timeout, on_gpu=pool.on_gpu
        )

    def release_gpu(self) -> None:
        """In exclusive mode, no other process could use it while a device keeps its context."""
        if self.pool.on_gpu:
            run_request(self.pool, PROBE, self._timeout)

    def check(self, binary: Binary, expected: Expected | None, slack: float = 1.0) -> str | Failure:
        """A digest of the whole output, if the kernel keeps to its arrays and is as expected."""
        inputs: dict[str, Any] = {}
        if expected:
            inputs = {"seed": expected.seed, "samples": expected.positions}
            inputs |= {"stress": expected.stress, "sampled": expected.tensor}
        request = self._request(Mode.CHECK, self._workload, [binary], **inputs)
        if isinstance(answer := run_request(self.pool, request, self._timeout), Failure):
            return answer
        reply = answer.reply
        if not reply["guards_intact"]:
            return Failure(Fault.WRONG, "it wrote outside its arrays")
        if not reply["inputs_intact"]:
            return Failure(Fault.WRONG, "it changed its inputs")
        if expected is None:
            return str(reply["digest"])
        is_finite = self._workload.is_finite and np.isfinite(expected.values).all()
        if (count := reply["not_finite" if is_finite else "unwritten"]) and not expected.stress:
            return Failure(Fault.WRONG, f"{count} outputs are unwritten or not finite")
        got = expected.output.dtype.decode(np.array(reply["sample_bits"], np.uint64))
        problem = expected.mismatch(got, slack)
        return Failure(Fault.WRONG, problem) if problem else str(reply["digest"])

    def time(
        self, binary: Binary, baseline: Binary, effort: Effort, seed: int, name: str = ""
    ) -> Timing | Failure:
        pair = [binary, baseline]
        request = self._request(Mode.TIME, self._workload, pair, seed=seed, effort=effort)
        answer = run_request(
            self.pool, request._replace(timed=name or request.timed), self._timeout
        )
        if isinstance(answer, Failure):
            return answer
        if answer.reply["counter_failed"]:
            where = f"{quote(self.pool.key)} at {answer.address}"
            self.pool.note(f"the cycle counter of {where} stopped, so the clock was used")
        return read_timing(answer.reply, answer.address)
