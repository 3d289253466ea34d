"""A runner that gives MetaSchedule our farm."""

import tarfile
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.runner import PyRunner, PyRunnerFuture, RunnerResult

from rlens_tvm.backends.linker import compile_c, link
from rlens_tvm.config.options import Options, takes
from rlens_tvm.farm.harness import Harness
from rlens_tvm.farm.pool import Pool
from rlens_tvm.farm.request import Effort
from rlens_tvm.farm.statistics import steadiest, unless_noisy
from rlens_tvm.interop.tvm_module import type_fields
from rlens_tvm.ir.binary import Binary, Layout
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.tensor import MAX_TENSORS
from rlens_tvm.ir.timing import Failure, Fault, Timing
from rlens_tvm.ops.function import Argument, Function
from rlens_tvm.search.tasks import open_farm, require_real
from rlens_tvm.support.errors import InputError
from rlens_tvm.support.zig import ToolFailed

_EFFORT = Effort(rounds=2, seconds=0.06)
_MOST_AT_ONCE = 64


@derived_object
class _Future(PyRunnerFuture):  # type: ignore[misc]
    def __init__(self, future: Future[Timing | Failure]) -> None:
        self._future = future

    def done(self) -> bool:
        return self._future.done()

    def result(self) -> Any:
        """A candidate's fault is its result. The loss of every device is raised."""
        if isinstance(outcome := self._future.result(), Failure):
            return RunnerResult(None, outcome.reason)
        return RunnerResult([outcome.seconds], None)


@derived_object
class _Runner(PyRunner):  # type: ignore[misc]
    def __init__(self, options: Options) -> None:
        if options.key[1:]:
            raise InputError("MetaSchedule tunes for one kind of device; give one key")
        with ExitStack() as stack:
            tracker, (key,) = stack.enter_context(open_farm(options))
            limits: Any = {"longest": options.timeout + 1, "wait": options.wait}
            self._pool = stack.enter_context(
                closing(Pool(tracker, key, **limits, cores=options.threads))
            )
            require_real(device := self._pool.device, "given to MetaSchedule")
            if options.threads > device.cores:
                raise InputError(
                    f"threads is {options.threads}, but there are {device.cores} cores"
                )
            self._options, self._threads = options, ThreadPoolExecutor(_MOST_AT_ONCE)
            stack.callback(self._threads.shutdown, wait=False, cancel_futures=True)
            self.close = weakref.finalize(self, stack.pop_all().close)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        # All are linked first, since a device may share this machine's cores.
        ready = [self._prepare(given) for given in inputs]
        return [_Future(self._threads.submit(self._time, *own)) for own in ready]

    def _prepare(self, given: Any) -> tuple[Function, Binary | Failure]:
        if given.device_type not in ("cpu", "llvm") or len(given.args_info) > MAX_TENSORS:
            raise InputError(f"this runner takes CPU functions of up to {MAX_TENSORS} buffers")
        # An integer may be an index, so it is 0.
        arguments = tuple(
            Argument(
                dtype := DType(str(own.dtype)),
                tuple(map(int, own.shape)) or (1,),
                below=int(not dtype.is_float),
            )
            for own in given.args_info
        )
        workload = Function("candidate", "main", arguments=arguments)
        shapes = tuple(tuple(map(int, own.shape)) for own in given.args_info)
        try:
            objects = _objects(Path(given.artifact_path))
            library = link([_caller(arguments, shapes, self._pool.device.arch), *objects])
        except (OSError, tarfile.TarError, ToolFailed) as error:
            return workload, Failure(Fault.BUILD, f"it cannot be linked for the device: {error}")
        return workload, Binary(library, Layout("pack", "run", 0, 0))

    def _time(self, workload: Function, binary: Binary | Failure) -> Timing | Failure:
        if isinstance(binary, Failure):
            return binary
        options = self._options
        harness = Harness(self._pool, workload, options.threads, options.timeout)
        outcome = steadiest(lambda: harness.time(binary, binary, _EFFORT, options.seed), same=True)
        return unless_noisy(outcome, same=True)


def _objects(path: Path) -> list[bytes]:
    """Of the .tar that TVM's builder writes."""
    with tarfile.open(path) as archive:
        files = (archive.extractfile(member) for member in archive if member.name.endswith(".o"))
        return [file.read() for file in files if file]


@cache
def _caller(
    arguments: tuple[Argument, ...], shapes: tuple[tuple[int, ...], ...], arch: str
) -> bytes:
    rows = (
        f"{{0, TVM_CPU, 0, {len(shape)}, {type_fields(own.dtype)}, 1, "
        f"(int64_t[]){{{', '.join(map(str, own.shape))}}}}}"
        for own, shape in zip(arguments, shapes, strict=True)
    )
    described = f"static tvm_tensor described[] = {{{', '.join(rows)}}};"
    return compile_c(f'#include "ffi.h"\n{described}\n#include "tvm_candidate.h"\n', arch)


@takes(Options, "tracker key secret_file threads seed timeout wait")
def MetaScheduleRunner(*, options: Options) -> Any:
    """A `runner` for MetaSchedule, which times its candidates on a farm or else on this machine.

    A device that is lost costs no candidate, and a candidate that crashes or hangs costs no device.
    `close()` gives the devices back.
    """
    return _Runner(options)
