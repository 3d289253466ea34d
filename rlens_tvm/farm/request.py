"""Requests in the layout of native/harness/harness.h."""

import signal
import struct
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rlens_tvm.ir.binary import WITH_SCRATCH, Binary
from rlens_tvm.ir.tensor import MAX_TENSORS
from rlens_tvm.ops.workload import Stress, Workload

_HEADER, _TENSOR, _KERNEL = map(struct.Struct, ("<13q", "<10q", "<80s64s64s3q"))
KERNELS_AT = _HEADER.size + MAX_TENSORS * _TENSOR.size
_PROBE_SECONDS = 20.0  # a GPU's driver can be slow to start


class Mode(IntEnum):
    PROBE = 0
    CHECK = 1
    TIME = 2
    PROGRAM = 3


class Status(IntEnum):
    """How the harness's child ended. Any other negative number is a signal too."""

    KILLED = -signal.SIGKILL
    NO_MEMORY = 10
    NOT_LOADED = 11
    EXITED = 12
    TIMED_OUT = 14
    GPU_NOT_LOADED = 20
    GPU_REFUSED = 21
    GPU_FAULT = 22
    GPU_LOST = 23
    GPU_TAKEN = 24


class Effort(NamedTuple):
    """How long to sample: for `seconds`, but for at least `rounds` if the time limit allows."""

    rounds: int
    seconds: float
    fresh: bool = False  # at new addresses, even on a GPU, which otherwise keeps its arrays


_UNTIMED = Effort(0, 0)


class Request(NamedTuple):
    content: bytes
    libraries: dict[str, bytes]  # by file name
    seconds: float
    timed: str = ""  # what it times, in a few words, if it does


def without_kernels(mode: Mode, limit: float, threads: int, rounds: int, counters: int) -> bytes:
    fields = mode, max(1, int(limit * 1e3)), threads, 0, 0, rounds, 0, counters, 0, 0, 0, 0, 0
    return _HEADER.pack(*fields).ljust(KERNELS_AT + 2 * _KERNEL.size, b"\0")


PROBE = Request(without_kernels(Mode.PROBE, _PROBE_SECONDS, 0, 0, 0), {}, _PROBE_SECONDS)


def kernel_request(
    mode: Mode,
    workload: Workload,
    binaries: Sequence[Binary],
    *,
    timeout: float,
    threads: int = 1,
    seed: int = 0,
    effort: Effort = _UNTIMED,
    samples: ArrayLike = (),
    on_gpu: bool = False,
    inputs: Sequence[bytes] = (),
    stress: Stress = Stress.NONE,
    sampled: int = -1,
) -> Request:
    """Without `inputs`, the device makes its own from the seed."""
    limit = timeout + effort.seconds
    positions, (name, specs) = np.asarray(samples, "<i8"), _described(workload)
    content = _HEADER.pack(
        *(mode, max(1, int(limit * 1e3)), threads, seed, workload.const),
        *(effort.rounds, int(effort.seconds * 1e6), positions.size, len(specs)),
        *(workload.alignment, on_gpu * (1 + effort.fresh), workload.cold, sampled % len(specs)),
    )
    end = KERNELS_AT + 2 * _KERNEL.size + positions.nbytes
    given = {n: array.tobytes() for n, array in workload.given.items()} | dict(enumerate(inputs))
    starts = dict(zip(given, accumulate(map(len, given.values()), initial=end), strict=False))
    for number, spec in enumerate(specs):
        is_stressed = stress and number in workload.stressed(stress)
        stressing = (stress, workload.stress_period(number)) if is_stressed else (0, 0)
        content += _TENSOR.pack(
            *spec, starts.get(number, 0), *stressing, number in workload.packed_inputs
        )
    content = content.ljust(KERNELS_AT, b"\0")
    content += kernel_spec(binaries[0], on_gpu) + kernel_spec(binaries[-1], on_gpu)
    libraries = {f"{binary.name}.so": binary.library for binary in binaries}
    content += positions.tobytes() + b"".join(given.values())
    return Request(content, libraries, limit, name * (mode == Mode.TIME))


@lru_cache(64)
def _described(workload: Workload) -> tuple[str, list[tuple[int, ...]]]:
    """Its name and its tensors. Working them out would be a third of a request's cost."""
    rows = zip(workload.tensors, workload.roles, workload.bounds, strict=True)
    return str(workload), [
        (t.size, t.dtype.nbytes, t.dtype.mantissa, role != "out", role != "in", bound)
        for t, role, bound in rows
    ]


def kernel_spec(binary: Binary, on_gpu: bool) -> bytes:
    layout = binary.layout
    run = layout.run + WITH_SCRATCH * on_gpu
    names = (name.encode() for name in (f"./{binary.name}.so", layout.pack, run))
    return _KERNEL.pack(*names, layout.packed_bytes, layout.scratch_bytes, layout.phases)
