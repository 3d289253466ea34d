"""Times an artifact against the installed libraries, interleaved."""

import ctypes
import itertools
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl
import torch

from rlens_tvm.bench import cuda
from rlens_tvm.bench.integers import integer_peers
from rlens_tvm.bench.libraries import LIBRARIES, peers
from rlens_tvm.bench.peak import peak_loop
from rlens_tvm.bench.standings import Peer, interleave, standings, steady_samples
from rlens_tvm.ir.dtypes import FLOAT32
from rlens_tvm.ir.noise import TOO_NOISY
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.reference import expect, make_inputs
from rlens_tvm.ops.workload import Operator
from rlens_tvm.runtime.artifact import open_artifact
from rlens_tvm.runtime.kernel import Kernel
from rlens_tvm.runtime.loader import load
from rlens_tvm.search.packs.gpu_race import NARROW_SLACK, SLACK, race_task
from rlens_tvm.support.errors import FarmError
from rlens_tvm.support.process import Message

SAMPLE_SECONDS = 2e-3
LONG_CALL_SECONDS = 0.05  # such a call needs no warming up
# A library's idle threads spin for up to this long, on the cores that the next one needs.
SETTLE_SECONDS = 0.15
MODEL_SECONDS = 0.02  # of one sample
MODEL_CALLS = 2000  # a race of a small model ends after this many calls' time


def _sample(call: Callable[[], Any], calls: int, seconds: float, threads: int) -> float:
    if threads > 1:
        time.sleep(SETTLE_SECONDS)
    if seconds < LONG_CALL_SECONDS:
        for _ in range(calls * (4 if threads > 1 else 1)):
            call()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def race(request: Message) -> Message:
    if not request["artifact"]:  # it only asks whether a race on a GPU could be held
        cuda.require_cuda()
        return {}
    threads, artifact = request["threads"], Path(request["artifact"])
    with open_artifact(artifact) as (manifest, library):
        if (target := manifest.target).gpu:
            task = race_task(
                parse_workload(manifest.workload), {"ours": (str(library), manifest.layout)}
            )
            return _race_on_gpu(task, request["seconds"])
    threadpoolctl.threadpool_limits(threads, user_api="blas")
    tuner = (target, threads, artifact / "metaschedule") if request["metaschedule"] else None
    if manifest.fixed is None:
        workload = parse_workload(manifest.workload)
        entrants, inexact = _fastest_forms(workload, load(artifact), threads, tuner)
    else:
        from rlens_tvm.bench import operators

        path = re.sub(r",const=[0-9+]+$", "", manifest.workload)
        own = operators.entrants(path, manifest.fixed, load(artifact), threads, tuner)
        entrants = {peer.library: (_sample(peer.call, 1, 0, 1), peer) for peer in own}
        inexact = []
    loop, loop_flops = peak_loop(target)
    entrants["peak"] = _sample(loop, 1, 0, 1), Peer("peak", "", loop)

    timers = {
        name: partial(_sample, peer.call, int(SAMPLE_SECONDS / seconds) + 1, seconds, threads)
        for name, (seconds, peer) in entrants.items()
    }
    libraries = {name for name, (_, peer) in entrants.items() if peer.ranked} - {"ours", "peak"}
    if not (samples := steady_samples(partial(interleave, timers, request["seconds"]), libraries)):
        return {}
    peak = samples.pop("peak")
    blas = [info for info in threadpoolctl.threadpool_info() if "numpy" in info["filepath"]]
    return standings(samples, {name: peer for name, (_, peer) in entrants.items()}) | {
        # The best sample, because a neighbour on the same physical core can only slow the loop.
        "peak_gflops": threads * loop_flops / min(peak) / 1e9,
        "left_out": inexact,
        "blas": " ".join(f"{info['internal_api']} {info.get('architecture', '')}" for info in blas),
    }


def _race_on_gpu(task: Message, seconds: float) -> Message:
    peer = {}

    def take() -> Any:
        found = cuda.race(task, seconds)
        peer[found["library"]] = Peer(found["library"], found["form"], dict)
        return found["samples"]

    samples = steady_samples(take)
    return standings(samples, peer) | {"peak_gflops": None, "blas": None} if samples else {}


def rough_seconds(peer: Peer) -> float:
    return min(_sample(peer.call, 1, 0, 1) for _ in range(3))


def race_calls(peers: Sequence[Peer], seconds: float, threads: int) -> Message:
    """For whole models. Each sample follows a call of its own, to meet the caches as in use."""
    timers = {}
    for peer in peers:
        rough = rough_seconds(peer)
        seconds = min(seconds, MODEL_CALLS * rough)
        timers[peer.library] = partial(
            _sample, peer.call, int(MODEL_SECONDS / rough) + 1, 0, threads
        )
    if not (samples := steady_samples(partial(interleave, timers, seconds))):
        raise FarmError(TOO_NOISY)
    return standings(samples, {peer.library: peer for peer in peers})


def _fastest_forms(
    workload: Operator, kernel: Kernel, threads: int, tuner: tuple[Target, int, Path] | None
) -> tuple[dict[str, tuple[float, Peer]], list[str]]:
    """Checks every entrant's result, and keeps each library's fastest form with its rough time.

    The forms whose integer sums saturate are named apart.
    """
    inputs, expected = make_inputs(workload, seed=1), expect(workload, seed=1)
    out = np.empty((result := workload.tensors[-1]).shape, result.dtype.storage)
    out.view(np.uint8)[...] = 0xFF  # not a number
    call, arguments = (kernel.bind(*inputs[1:]), inputs[:1]) if workload.const else (kernel, inputs)
    native = [Peer("ours", "", partial(call, *arguments, out=out))]  # in the workload's layout
    if tuner:
        from rlens_tvm.bench.meta_schedule import operator_call

        native.append(
            Peer("MetaSchedule", "", operator_call(workload, inputs, *tuner), ranked=False)
        )
    fastest: dict[str, tuple[float, Peer]] = {}
    others, inexact = peers(workload, inputs, threads), []
    if isinstance(workload, Matmul | Conv2d) and workload.is_quantized:
        others = integer_peers(workload, inputs, threads, np.abs(expected.values).max())
    for peer in itertools.chain(native, others):
        got = torch.as_tensor(peer.result())
        if peer in native:
            got = got.view(getattr(torch, result.dtype))
        else:
            got = LIBRARIES[workload.kind].as_output(workload, got)
        sampled = got.flatten()[expected.positions].double().numpy()
        if workload.is_quantized and peer not in native:
            sampled = (sampled - 128) * peer.unit if peer.unit else sampled
            if not np.allclose(sampled, expected.values, FLOAT32.epsilon, peer.unit):
                inexact.append(f"{peer.library} {peer.form}")
                continue
        elif problem := expected.mismatch(sampled, NARROW_SLACK if peer.rounds else SLACK):
            raise ValueError(f"{peer.library} {peer.form}: {problem}")
        seconds = _sample(peer.call, 1, LONG_CALL_SECONDS, 1)
        if seconds < LONG_CALL_SECONDS:
            calls = int(SAMPLE_SECONDS / seconds) + 1
            seconds = min(_sample(peer.call, calls, seconds, n) for n in (threads, 1, 1))
        if peer.library not in fastest or seconds < fastest[peer.library][0]:
            fastest[peer.library] = seconds, peer
    return fastest, inexact


def keep_freed_memory() -> None:
    """Some libraries allocate their output in each call, and must not be timed faulting it in."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)
