"""Sets up the devices and the compilers for the workloads of one command."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from rlens_tvm.backends import catalog
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.templates.winograd import Winograd
from rlens_tvm.backends.cuda.nvrtc import nvrtc_version
from rlens_tvm.backends.targets import (
    TargetRequest,
    UnfitDevice,
    absent_gpu,
    choose_target,
    parse_gpu_arch,
    parse_target,
)
from rlens_tvm.farm import loopback
from rlens_tvm.farm.harness import Harness
from rlens_tvm.farm.pool import Pool
from rlens_tvm.farm.wire import Address, parse_address
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.gpu import FAST_MATH
from rlens_tvm.ir.target import Device, Target
from rlens_tvm.ops.function import Function
from rlens_tvm.ops.reference import MAX_REDUCTION
from rlens_tvm.ops.workload import KINDS, UserSchedule, Workload
from rlens_tvm.support.errors import FarmError, InputError, quote
from rlens_tvm.tuning.config import Entry
from rlens_tvm.tuning.fixed_kernel import FixedKernel
from rlens_tvm.tuning.options import Options
from rlens_tvm.tuning.ranking import Ranking
from rlens_tvm.tuning.runner import Runner

_GPU_FLAGS = ("arch", "require_gpu", "fast_math")


class Task(NamedTuple):
    """An entry, made ready for one device."""

    entry: Entry
    workload: Workload
    target: Target
    fixed: Schedule | None


def target_request(entry: Entry, options: Options) -> TargetRequest:
    request = parse_target(entry.target or options.target)
    if not request.cuda:
        for flag in (name for name in _GPU_FLAGS if getattr(options, name)):
            raise InputError(f"--{flag.replace('_', '-')} needs --target cuda")
        return request
    arch = request.mcpu if options.arch is None else parse_gpu_arch(options.arch)
    if request.mcpu not in (None, arch):
        raise InputError(f"--arch is {arch}, but the target says {request.mcpu}")
    return replace(request, mcpu=arch, mattr=(FAST_MATH,) if options.fast_math else request.mattr)


def require_sense(entries: Sequence[Entry], options: Options) -> None:
    """Finds what is wrong whatever the device is, before anything slow is started."""
    if options.tracker:
        parse_address(options.tracker)
    if len(kinds := {target_request(entry, options).cuda for entry in entries}) > 1:
        raise InputError("some kernels are for CUDA and some for CPUs; give them in two runs")
    if on_gpu := True in kinds:
        nvrtc_version()
        if options.threads > 1:
            raise InputError("--threads is for CPUs; a CUDA schedule has its own")
    for entry in entries:
        if entry.workload.kind in KINDS and entry.workload.reduction > MAX_REDUCTION:
            raise InputError(f"{entry.workload} is over the limit of {MAX_REDUCTION:,} terms a sum")
        if on_gpu and isinstance(entry.workload, UserSchedule | Function):
            raise InputError(
                f"--target cuda takes matmul, conv2d and softmax, not {quote(entry.workload)}"
            )
        if (fixed := fixed_schedule(entry, options)) is None:
            continue
        if fixed.family == Winograd.family and not options.winograd:
            raise InputError("--schedule names winograd, which --no-winograd turns off")
        catalog.family_for(entry.workload, fixed, on_gpu)


@contextmanager
def open_farm(options: Options) -> Iterator[tuple[Address, list[str]]]:
    """The tracker and the keys: the user's, or else our own on loopback."""
    if options.tracker:
        yield parse_address(options.tracker), list(dict.fromkeys(options.key))
        return
    with loopback.local_farm() as tracker:
        yield tracker, [loopback.KEY]


def open_pool(
    tracker: Address, key: str, entries: Sequence[Entry], options: Options, builder: Builder
) -> Pool:
    """If the key holds several kinds of device, it takes a kind that can run the targets."""

    requests = {target_request(entry, options) for entry in entries}

    def fits(device: Device) -> bool:
        for request in requests:
            with suppress(UnfitDevice):
                return bool(choose_target(request, device, builder.llc))
        return False

    limits = {"longest": options.timeout + 1, "wait": options.wait}
    on_gpu = any(request.cuda for request in requests)
    return Pool(tracker, key, **limits, cores=options.threads, on_gpu=on_gpu, fits=fits)


def prepare(
    entries: Sequence[Entry], options: Options, device: Device, builder: Builder
) -> list[Task]:
    """A config file may list kernels for several CPUs; those that this one cannot run drop out."""
    if options.threads > device.cores:
        raise InputError(
            f"--threads is {options.threads}, but {quote(device.key)} has {device.cores} cores"
        )
    targets: dict[str, Target] = {}
    for name, first in {entry.target or options.target: entry for entry in entries}.items():
        try:
            targets[name] = _target(target_request(first, options), options, device, builder)
        except UnfitDevice as error:
            left_out = sum(entry.target == name for entry in entries)
            if not left_out or len(entries) == left_out:
                raise
            print(f"leaving out {left_out} of the kernels: {error}", file=sys.stderr)
    tasks = [
        Task(entry, builder.inspect(entry.workload, target), target, fixed_schedule(entry, options))
        for entry in entries
        if (target := targets.get(entry.target or options.target))
    ]
    if not tasks:
        raise InputError(f"{quote(device.key)} can run none of the kernels")
    for task in tasks:
        needed, gpu = sum(t.nbytes for t in task.workload.tensors), task.target.gpu
        if 0 < (have := min(device.memory_bytes, (gpu or device).memory_bytes)) < needed:
            raise InputError(
                f"{task.workload} needs {needed / 2**30:,.1f} GiB of memory, "
                f"but {quote(device.key)} has {have / 2**30:,.1f} GiB"
            )
    return tasks


def _target(request: TargetRequest, options: Options, device: Device, builder: Builder) -> Target:
    if not request.cuda or device.gpu:
        return choose_target(request, device, builder.llc)
    if options.require_gpu or options.tracker:
        raise FarmError(f"the CUDA driver finds no GPU on {quote(device.key)}")
    return absent_gpu(request)


class OpenKernels(NamedTuple):
    device: Device
    tasks: list[Task]
    kernels: list[FixedKernel]


@contextmanager
def open_kernels(
    entries: Sequence[Entry], options: Options, *, gpu_too: bool = False
) -> Iterator[OpenKernels]:
    """Each entry with its schedule fixed, or else with its default one, on one kind of device."""
    require_sense(entries, options)
    if any(target_request(entry, options).cuda for entry in entries):
        if not gpu_too:
            raise InputError("this is for LLVM's hints; CUDA's policy learns as tune runs")
        options = options.model_copy(update={"require_gpu": True})
    if len(set(options.key)) > 1:
        raise InputError("hints are measured on one kind of device at a time; give one --key")
    with ExitStack() as stack:
        builder = stack.enter_context(closing(Builder(options.timeout)))
        builder.start()
        tracker, (key,) = stack.enter_context(open_farm(options))
        pool = stack.enter_context(closing(open_pool(tracker, key, entries, options, builder)))
        device = pool.device
        tasks, kernels = prepare(entries, options, device, builder), []
        for _, workload, target, fixed in tasks:
            harness = Harness(pool, workload, options.threads, options.timeout)
            if fixed is None:
                templates = list(catalog.templates(workload, target, options.threads))
                fixed = Ranking(templates, options.threads, options.seed).default
            kernels.append(
                FixedKernel(Runner(builder, harness, workload, target, options.seed), fixed)
            )
        yield OpenKernels(device, tasks, kernels)


def fixed_schedule(entry: Entry, options: Options) -> Schedule | None:
    text = entry.schedule or options.schedule
    return None if text is None else catalog.parse_schedule(text)
