"""Sets up the devices and the compilers for the workloads of one command."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from rlens_tvm.backends import catalog
from rlens_tvm.backends.base import Backend, TargetRequest, UnfitDevice
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.catalog import backend_of
from rlens_tvm.backends.targets import choose_target, parse_cpu_target, parse_target
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import Options
from rlens_tvm.farm import loopback
from rlens_tvm.farm.pool import Pool
from rlens_tvm.farm.rpc.secret import read_secret
from rlens_tvm.farm.rpc.wire import Address, parse_address
from rlens_tvm.farm.turns import Turns
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.target import Device, Target
from rlens_tvm.ops.workload import Workload
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.job import Task, WorkloadKind
from rlens_tvm.search.kernel_job import Kernels
from rlens_tvm.search.program_job import Programs
from rlens_tvm.search.runner import Runner
from rlens_tvm.support.errors import FarmError, InputError, quote

_BACKEND_FLAGS = {"arch", "require_gpu", "fast_math"}
_KINDS: dict[str, WorkloadKind] = {  # by a workload's language
    **dict.fromkeys(("template", "stages", "schedule", "C"), Kernels()),
    "program": Programs(),
}


def kind_of(workload: Workload) -> WorkloadKind:
    return _KINDS[workload.language]


def target_request(entry: Entry, options: Options) -> TargetRequest:
    request = parse_target(entry.target or options.target)
    return backend_of(request).with_flags(request, options.model_dump(include=_BACKEND_FLAGS))


def require_sense(entries: Sequence[Entry], options: Options) -> Backend:
    """Finds what is wrong whatever the device is, before anything slow is started."""
    if options.tracker:
        parse_address(options.tracker)
    backend, *others = {backend_of(target_request(entry, options)) for entry in entries}
    if others:
        raise InputError("some kernels are for CUDA and some for CPUs; give them in two runs")
    for entry in entries:
        backend.require_sense(workload := entry.workload, options.threads)
        kind_of(workload).require_sense(workload, fixed := fixed_schedule(entry, options), options)
        if fixed and not getattr(workload, "is_file", False):  # which may hold any operator
            catalog.family_for(workload, fixed, backend.kind)
    return backend


@contextmanager
def open_builder(entries: Sequence[Entry], timeout: float, jobs: int = 1) -> Iterator[Builder]:
    with closing(Builder(timeout, jobs)) as builder:
        if any(kind_of(entry.workload).needs_tvm for entry in entries):
            builder.start()  # it loads while the farm starts
        yield builder


@contextmanager
def open_farm(options: Options) -> Iterator[tuple[Address, list[str]]]:
    """The tracker and the keys: the user's, or else private ones on loopback."""
    secret = read_secret(options.secret_file) if options.tracker or options.secret_file else None
    if options.tracker:
        yield parse_address(options.tracker, secret), list(dict.fromkeys(options.key))
        return
    with loopback.local_farm() as tracker:
        yield tracker, [loopback.KEY]


def open_pool(
    tracker: Address,
    key: str,
    entries: Sequence[Entry],
    options: Options,
    builder: Builder,
    turns: Turns | None = None,
) -> Pool:
    """If the key holds several kinds of device, it takes a kind that can run the targets."""
    requests = {target_request(entry, options) for entry in entries}

    def fits(device: Device) -> bool:
        for request in requests:
            with suppress(UnfitDevice):
                return bool(choose_target(request, device, builder))
        return False

    limits = {"longest": options.timeout + 1, "wait": options.wait}
    on_gpu = any(backend_of(request).on_gpu for request in requests)
    return Pool(
        tracker, key, **limits, cores=options.threads, on_gpu=on_gpu, fits=fits, turns=turns
    )


def prepare(
    entries: Sequence[Entry], options: Options, device: Device, builder: Builder, *, must_run: bool
) -> list[Task]:
    """A config file may list kernels for several CPUs; those that this one cannot run drop out."""
    if options.threads > device.cores:
        raise InputError(
            f"--threads is {options.threads}, but {quote(device.key)} has {device.cores} cores"
        )
    targets: dict[str, Target] = {}
    for name, first in {entry.target or options.target: entry for entry in entries}.items():
        try:
            targets[name] = _target(target_request(first, options), must_run, device, builder)
        except UnfitDevice as error:
            left_out = sum(entry.target == name for entry in entries)
            if not left_out or len(entries) == left_out:
                raise
            print(f"leaving out {left_out} of the kernels: {error}", file=sys.stderr)
    tasks, unusable = list[Task](), list[InputError]()
    for entry in entries:
        if not (target := targets.get(entry.target or options.target)):
            continue
        try:
            workload = kind_of(entry.workload).inspect(entry.workload, target, options, builder)
        except InputError as error:
            # A model's work directory or functions are of every kind, and the user chose none.
            if getattr(entry.workload, "task", None) is None and not entry.model:
                raise
            unusable.append(error)
        else:
            fixed, request = fixed_schedule(entry, options), target_request(entry, options)
            if fixed:
                catalog.family_for(workload, fixed, target.kind)
            tasks.append(Task(entry, workload, target, fixed, request))
    if unusable and not tasks:
        raise unusable[0]
    for problem in unusable:
        print(f"leaving out a task: {problem}", file=sys.stderr)
    if not tasks:
        raise InputError(f"{quote(device.key)} can run none of the kernels")
    for task in tasks:
        needed = sum(tensor.nbytes for tensor in task.workload.tensors)
        processor = backend_of(task.target).processor(device)
        if processor and 0 < (have := processor.memory_bytes) < needed:
            raise InputError(
                f"{task.workload} needs {needed / 2**30:,.1f} GiB of memory, "
                f"but {quote(device.key)} has {have / 2**30:,.1f} GiB"
            )
    return tasks


def _target(request: TargetRequest, must_run: bool, device: Device, builder: Builder) -> Target:
    if (backend := backend_of(request)).processor(device):
        return choose_target(request, device, builder)
    if must_run:
        absent = device.gpu_trouble or f"the driver finds no {backend.chip}"
        raise FarmError(f"on {quote(device.key)}, {absent}")
    return backend.offline_target(request, builder)


@contextmanager
def open_tasks(
    entries: Sequence[Entry], options: Options
) -> Iterator[tuple[Builder, Pool, list[Task]]]:
    """For one kind of device, which must be there."""
    require_sense(entries, options)
    if len(set(options.key)) > 1:
        raise InputError("this measures on one kind of device at a time; give one --key")
    with ExitStack() as stack:
        builder = stack.enter_context(open_builder(entries, options.timeout))
        tracker, (key,) = stack.enter_context(open_farm(options))
        pool = stack.enter_context(closing(open_pool(tracker, key, entries, options, builder)))
        yield builder, pool, prepare(entries, options, pool.device, builder, must_run=True)


def require_real(device: Device, what: str) -> None:
    if device.emulated:
        raise InputError(f"{quote(device.key)} is emulated, so its times cannot be {what}")


@contextmanager
def open_kernels(
    entries: Sequence[Entry], options: Options
) -> Iterator[tuple[Device, dict[FixedKernel[Runner], Entry]]]:
    """The functions that the entries stand for, each with one schedule, on one kind of device."""
    with ExitStack() as stack:
        builder, pool, tasks = stack.enter_context(open_tasks(entries, options))
        kernels: dict[FixedKernel[Runner], Entry] = {}
        for task in tasks:
            opening = kind_of(task.workload).open_kernels(task, options, pool, builder)
            kernels |= dict.fromkeys(stack.enter_context(opening), task.entry)
        yield pool.device, kernels


def require_llvm_hints(entries: Sequence[Entry], options: Options) -> None:
    for name in {entry.target or options.target for entry in entries}:
        parse_cpu_target(name, "this is for LLVM's hints; CUDA's policy learns as tune runs")


def fixed_schedule(entry: Entry, options: Options) -> Schedule | None:
    text = entry.schedule or options.schedule
    return None if text is None else catalog.parse_schedule(text)
