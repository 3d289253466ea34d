"""The run behind `devices doctor`."""

import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import wait as finish
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cache, partial
from typing import Any, NamedTuple

from rlens_tvm.backends.base import TargetRequest
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.linker import binary_from_c
from rlens_tvm.backends.targets import choose_target
from rlens_tvm.bench.self_check import SelfCheck
from rlens_tvm.farm import loopback
from rlens_tvm.farm.census import take_census
from rlens_tvm.farm.harness import read_timing
from rlens_tvm.farm.lease import DeviceError, Lease
from rlens_tvm.farm.probe import MIXED
from rlens_tvm.farm.request import Effort, Mode, kernel_request
from rlens_tvm.farm.rpc.tracker import Tracker
from rlens_tvm.farm.rpc.wire import Address, parse_address
from rlens_tvm.farm.threads import in_background
from rlens_tvm.ir.binary import Binary
from rlens_tvm.ir.gpu import COMPUTE_MODES
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.ir.target import Device
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.support.errors import FarmError, InputError, quote

NOISY = 0.02
_LIMIT = 10.0
_SLOWDOWNS = 0xEC  # NVML's reasons for a power cap, for heat and for a power brake
_SELF_CHECK_REMEDY = "tune nothing there until it passes; if nothing is missing, report it"
_PRODUCT = """
  for (int i = 0; i < 64; i++)
    for (int j = 0; j < 64; j++) {
      float sum = 0;
      for (int k = 0; k < 64; k++) sum += tensors[0][i * 64 + k] * tensors[1][k * 64 + j];
      tensors[2][i * 64 + j] = sum;
    }
"""
Checkup = dict[str, Any]


class Problem(NamedTuple):
    problem: str
    remedy: str


def examine(
    tracker: str | None, keys: Sequence[str], wait: float, secret: bytes | None = None
) -> Iterator[Checkup]:
    if keys and not tracker:
        raise InputError("--key needs --tracker")
    with ExitStack() as stack:
        builder = stack.enter_context(closing(Builder()))
        builder.start()
        if tracker:
            with closing(Tracker(address := parse_address(tracker, secret))) as client:
                keys = keys or sorted(client.listings())
        else:
            address, keys = stack.enter_context(loopback.local_farm()), [loopback.KEY]
        if not keys:
            raise FarmError(f"the tracker at {address} has no devices; start `devices serve`")
        seen: list[Device] = []
        for key in dict.fromkeys(keys):
            yield from _examine_key(address, key, wait, builder, seen)


def _examine_key(
    tracker: Address, key: str, wait: float, builder: Builder, seen: list[Device]
) -> Iterator[Checkup]:
    listing, leases, errors = take_census(tracker, key, _LIMIT, wait, lambda _: False)
    seen += [lease.device for lease in leases]
    with ExitStack() as stack:
        for lease in leases:
            stack.callback(lease.close)
        # One at a time would leave the last of many servers waiting past its --idle.
        tests = [partial(_noise, lease, _kernel(lease.device.arch)) for lease in leases]
        noises, self_check = list(map(in_background, tests)), SelfCheck(builder)
        finish(noises)  # before anything is compiled
        for lease, future in zip(leases, noises, strict=True):
            try:
                noise, disturbance = future.result()
                softmax = self_check.run(lease)
            except DeviceError as error:
                errors.append(error)
                continue
            device, server = lease.device, listing.servers.get(lease.address, "stock")
            problems = [*_problems(device, noise, disturbance, server), *_clashes(device, seen)]
            problems += _gpu_problems(device)
            for name, row in softmax.items():
                if row["error"]:
                    failed = f"its {name} failed the softmax self-check: {row['error']}"
                    problems.append(Problem(failed, _SELF_CHECK_REMEDY))
            facts = asdict(device) | {"features": sorted(device.features), "server": server}
            for private in ("llvm_names", "machine"):
                del facts[private]
            target = choose_target(TargetRequest(), device, builder).to_json()
            facts |= {"target": target, "noise": noise, "self_check": softmax}
            yield _checkup(key, lease.address, problems, not softmax["CPU"]["error"]) | facts
    for refusal in errors:
        problem, _, remedy = str(refusal).rpartition("; ")
        found = Problem(problem, remedy) if problem else Problem(remedy, "read its server's log")
        yield _checkup(key, refusal.address, [found], usable=False)
    met = {*(lease.address for lease in leases), *(error.address for error in errors)}
    for address in sorted(listing.servers.keys() - met):
        busy = Problem(
            f"it was busy or frozen for {wait:g} s, and was not examined",
            "give a longer --wait; if no tuner is using it, restart its server",
        )
        yield _checkup(key, address, [busy], usable=False)


def _checkup(key: str, address: Address, problems: list[Problem], usable: bool = True) -> Checkup:
    named = {"schema": SCHEMA, "key": key, "address": str(address), "usable": usable}
    return named | {"problems": [problem._asdict() for problem in problems]}


@cache
def _kernel(arch: str) -> Binary:
    return binary_from_c(_PRODUCT, arch)


def _noise(lease: Lease, kernel: Binary) -> tuple[float | None, str]:
    """How far from 1 a round typically puts the ratio of a kernel to itself."""
    if lease.device.emulated:
        return None, ""
    workload, effort = parse_workload("matmul:M=64,N=64,K=64"), Effort(20, 0.5)
    request = kernel_request(Mode.TIME, workload, [kernel], timeout=_LIMIT, effort=effort)
    if (answer := lease.invoke(request)).status:
        where = f"{quote(lease.device.key)} at {lease.address}"
        raise DeviceError(lease.address, f"{where} failed a test kernel: status {answer.status}")
    ratios = read_timing(answer.reply, answer.address).ratios
    trouble = answer.disturbance or (answer.throttled and f"was throttled ({answer.throttled})")
    return statistics.median(abs(r - 1) for r in ratios), trouble


def _problems(d: Device, noise: float | None, disturbance: str, server: str) -> Iterator[Problem]:
    if server != "rlens":
        yield Problem(
            "a stock server does not come back after its tracker was away for a minute, and waits "
            "for ever on a connection that sends nothing",
            "serve with `devices serve`, or from `devices bundle`",
        )
    if d.emulated:
        yield Problem("it is emulated: kernels are checked, but never timed", "use real hardware")
        return
    if not d.cycle_counter:
        yield Problem(
            "it gives no cycle counter, so cycles are estimated from the clock",
            "sysctl kernel.perf_event_paranoid=2; in a virtual machine, expose the PMU to it",
        )
    if set(d.governors) - {"performance"}:
        yield Problem(
            f"its governor is {', '.join(d.governors)}, so its clock rate moves",
            "cpupower frequency-set -g performance; on a Jetson, jetson_clocks",
        )
    if d.millicores is not None and d.millicores < 1000 * len(d.core_ids):
        yield Problem(
            f"a cgroup allows it the time of {d.millicores / 1000:g} cores, and then pauses it",
            "raise its CPU quota, or limit it with --cores instead",
        )
    if MIXED in d.cpu:
        yield Problem(
            f"its cores are of different kinds ({d.cpu})",
            "run one server for each kind, with its own --cores and --key",
        )
    if disturbance:
        yield Problem(f"it {disturbance} in a short test", "check its cooling and power supply")
    if noise and noise > NOISY:
        yield Problem(
            f"its timings are noisy ({noise:.1%})", "stop other work on it, or choose quiet --cores"
        )


def _gpu_problems(d: Device) -> Iterator[Problem]:
    if d.gpu_trouble:
        yield Problem(*d.gpu_trouble.split("; ", 1))
    if not (d.gpu and (state := d.gpu_state)):
        return
    if float(d.gpu.cuda) < 12:
        yield Problem(
            f"its driver is for CUDA {d.gpu.cuda}, and compiles each kernel's PTX again",
            "upgrade it to one for CUDA 12 or later, if there is one for this GPU",
        )
    if state.compute_mode:
        yield Problem(
            f"its GPU's compute mode is {COMPUTE_MODES.get(state.compute_mode, 'exclusive')}",
            "run one server on it and nothing else, or nvidia-smi --compute-mode=DEFAULT",
        )
    if state.other_users:
        yield Problem(
            f"other processes are computing on its GPU ({state.other_users})",
            "stop them, or choose another with CUDA_VISIBLE_DEVICES",
        )
    if (state.throttle_reasons or 0) & _SLOWDOWNS:
        yield Problem(
            "its GPU is slowed by heat or by its power limit",
            "check its cooling, and fix a lower clock with nvidia-smi --lock-gpu-clocks",
        )
    if state.has_watchdog:
        yield Problem("its GPU drives a display, which shares it", "tune without the desktop")


def _clashes(device: Device, seen: list[Device]) -> Iterator[Problem]:
    others = [other for other in seen if other is not device]
    if sharing := [other.address for other in others if other.shares_cores(device)]:
        yield Problem(f"it shares cores with {', '.join(sharing)}", "give each its own --cores")
    if kinds := {o.cpu for o in others if o.key == device.key and o.kind != device.kind}:
        yield Problem(
            f"its key also holds {', '.join(sorted(kinds))}, and a run uses only one kind",
            "give each kind its own --key",
        )
