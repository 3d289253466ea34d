"""The doctor's self-check: a softmax and its gradient, by NumPy and by a device."""

from functools import cache
from typing import Any

import numpy as np

from rlens_tvm.backends import catalog
from rlens_tvm.backends.base import TargetRequest
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.catalog import BACKENDS, backend_of
from rlens_tvm.backends.targets import choose_target
from rlens_tvm.farm.harness import read_failure
from rlens_tvm.farm.lease import Lease
from rlens_tvm.farm.request import Mode, kernel_request
from rlens_tvm.ir.binary import Binary
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.softmax import Softmax
from rlens_tvm.search.ranking import Ranking
from rlens_tvm.support.errors import InputError, WorkerError

LOGITS = np.array([[0, 1, -1], [3, 4, 5], [1, 1, 1]], np.float32)
UPSTREAM = np.array([[1, 0, 0]] * 3, np.float32)
TOLERANCE = 1e-6
SECONDS = 10.0


class SelfCheck:
    def __init__(self, builder: Builder) -> None:
        self._builder, self._binary = builder, cache(self._build)

    def run(self, lease: Lease) -> dict[str, dict[str, Any]]:
        """For NumPy, the CPU and any GPU: `forward`, `backward`, and an `error` if they differ."""
        forward = np.exp(LOGITS, dtype=float) / np.exp(LOGITS, dtype=float).sum(1, keepdims=True)
        backward = forward * (UPSTREAM - (forward * UPSTREAM).sum(1, keepdims=True))
        found = {"NumPy": _row(forward, backward, None)}
        for backend in (each for each in BACKENDS.values() if each.processor(lease.device)):
            name = {"llvm": "CPU"}.get(backend.kind, backend.kind.upper())
            request = TargetRequest(kind=backend.kind)
            try:
                target = choose_target(request, lease.device, self._builder)
                self._builder.version(target)
                own = self._call(lease, target, LOGITS)
                pair = own, self._call(lease, target, own, UPSTREAM)
            except (InputError, WorkerError) as error:
                found[name] = {"forward": None, "backward": None, "error": str(error)}
                continue
            agree = np.allclose(pair, (forward, backward), rtol=0, atol=TOLERANCE)
            found[name] = _row(*pair, None if agree else "its values differ from NumPy's")
        return found

    def _build(self, workload: Softmax, target: Target) -> Binary:
        schedule = Ranking(catalog.templates(workload, target, 1), 1, 0).default
        return self._builder.emit(self._builder.lower(workload, target, schedule)).binary

    def _call(self, lease: Lease, target: Target, *inputs: Array) -> Array:
        workload = Softmax(3, 3, backward=len(inputs) > 1)
        request = kernel_request(
            *(Mode.CHECK, workload, [self._binary(workload, target)]),
            timeout=SECONDS,
            samples=range(LOGITS.size),
            on_gpu=backend_of(target).on_gpu,
            inputs=[array.tobytes() for array in inputs],
        )
        if (answer := lease.invoke(request)).status:
            raise WorkerError(read_failure(answer.status, SECONDS).reason)
        return np.array(answer.reply["sample_bits"], np.uint32).view(np.float32).reshape(3, 3)


def _row(forward: Array, backward: Array, error: str | None) -> dict[str, Any]:
    values = np.nan_to_num([forward, backward]).tolist()  # JSON has no NaN
    return {"forward": values[0], "backward": values[1], "error": error}
