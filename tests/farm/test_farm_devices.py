"""Several devices at once, and the `devices` commands."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
from farms import (
    DEVICES,
    HOST,
    MOCK_CLOCK,
    SPEC,
    STOCK,
    dead_port,
    forwarding,
    kernel,
    mock_harness,
    taking,
)
from farms import shared_library as build
from gpus import ORIN
from support import json_lines, refusal, run_command, stored, wait_until

import rlens_tvm
from rlens_tvm.backends.builder import Builder
from rlens_tvm.bench import doctor
from rlens_tvm.bench import farm as bench
from rlens_tvm.farm.dispatch import dispatch
from rlens_tvm.farm.harness import Harness
from rlens_tvm.farm.threads import in_background

CORES = sorted(os.sched_getaffinity(0))
needs_two_cores = pytest.mark.skipif(len(CORES) < 2, reason="this machine has one core")
TWO_CORES = """#include <sched.h>
static int two_cores(pid_t pid, size_t size, cpu_set_t *cores) {
  CPU_ZERO(cores);
  CPU_SET(0, cores);
  CPU_SET(1, cores);
  return 0;
}
#define sched_getaffinity two_cores
"""
OTHER_CACHE = """#include <unistd.h>
long __sysconf(int);
long sysconf(int name) { return name == _SC_LEVEL2_CACHE_SIZE ? 96 << 10 : __sysconf(name); }"""


@needs_two_cores
def test_two_servers_on_one_host_keep_to_their_own_cores(farm):
    for core in CORES[:2]:
        farm.serve(f"core{core}", "--cores", f" {core}-{core} ")
    for core in CORES[:2]:
        harness = farm.harness(f"core{core}")
        assert harness.pool.device.core_ids == (core,)
        stay = f"""int sched_getcpu(void);
            for (int i = 0; i < 200; i++)
              if (usleep(100), sched_getcpu() != {core}) __builtin_trap()"""
        threaded = Harness(harness.pool, harness._workload, 4, 30)
        assert isinstance(threaded.check(kernel(stay), None), str)


def test_all_devices_under_a_key_measure_at_once(farm, tmp_path):
    """Each kernel waits until all three have begun."""
    for _ in range(3):
        farm.serve("k")
    harness, arrived = farm.harness("k", timeout=20), [tmp_path / str(n) for n in range(3)]
    missing = " || ".join(f'access("{path}", 0)' for path in arrived)
    left = [kernel(f'creat("{path}", 0600); while ({missing}) usleep(1000)') for path in arrived]

    def prepare():
        return (None, partial(harness.check, left.pop(), None)) if left else None

    outcomes = [outcome for _, outcome in dispatch(harness.pool, prepare, alternate=True)]
    assert [type(outcome) for outcome in outcomes] == [str] * 3


@pytest.mark.long
@needs_two_cores
@pytest.mark.parametrize("spare_core", [True, False])
def test_the_host_compiles_ahead_only_off_the_timed_cores(farm, tmp_path, monkeypatch, spare_core):
    farm.serve("k", *["--cores", CORES[0]] * spare_core)
    timing, overlaps, real_time, real_emit = threading.Event(), [], Harness.time, Builder.emit

    def time(*arguments):
        timing.set()
        try:
            return real_time(*arguments)
        finally:
            timing.clear()

    def emit(*arguments, **options):
        overlaps.append(timing.wait(0.05))
        return real_emit(*arguments, **options)

    spec, schedule = "matmul:M=48,N=96,K=64", "gemm:mr=16,nv=2"
    options = farm.options("k", tmp_path) | {"policy": "random"}
    monkeypatch.setattr(Harness, "time", time)
    monkeypatch.setattr(Builder, "emit", emit)
    assert rlens_tvm.autotune(spec, schedule=schedule, trials=12, **options).trials == 12
    assert any(overlaps) == spare_core


@pytest.mark.long
@pytest.mark.parametrize("late", [False, True])
def test_two_kinds_under_one_key_get_neither_each_others_code_nor_times(
    farm, tmp_path, monkeypatch, late
):
    usual, db = {str(farm.serve("k").address) for _ in range(2)}, tmp_path / "trials.db"
    mock = {"LD_PRELOAD": build(tmp_path / "cache.so", OTHER_CACHE)}
    odd = None if late else farm.serve("k", environment=mock)
    real, over = Harness.time, threading.Event()
    monkeypatch.setattr("rlens_tvm.farm.lease.HOLD_SECONDS", 1.0)  # so it keeps asking the tracker

    def time(harness, *given):  # after two trials, it goes on timing until the odd one is met
        while len(stored(db)) > 1 and not over.is_set():
            real(harness, *given)
            if any("left out" in event for event in list(harness.pool._events)):
                over.set()
        return real(harness, *given)

    monkeypatch.setattr(Harness, "time", time)
    run = in_background(lambda: rlens_tvm.autotune(SPEC, trials=12, **farm.options("k", tmp_path)))
    wait_until(lambda: stored(db))
    odd = odd or farm.serve("k", environment=mock)
    assert any(f"{odd.address} was left out" in note for note in run.result().notes)
    assert {device for (device,) in stored(db, "device")} - {None} == usual
    wait_until(lambda: farm.listing("k").free == 3)


def test_a_run_through_port_forwards(farm, tmp_path):
    """The device reaches the tracker, and the host reaches both, only through forwards."""
    with (
        forwarding(lambda: farm.address) as from_device,
        forwarding(lambda: farm.address) as from_host,
        forwarding(lambda: server.address) as to_device,
    ):
        server = farm.serve("k", "--tracker", from_device, "--advertise", to_device)
        result = rlens_tvm.autotune(
            SPEC, trials=3, **farm.options("k", tmp_path) | {"tracker": str(from_host)}
        )
    assert result.status == "ok"
    assert stored(tmp_path / "trials.db", "device")[0] == (str(to_device),)


@pytest.mark.long
def test_tvms_own_tracker_and_client_work_with_our_server(farm, tmp_path):
    import numpy as np
    import tvm.rpc

    with dead_port() as address:
        pass
    ports = "--port", address.port, "--port-end", address.port + 1
    serve = [*DEVICES, "serve", "--tracker", address, "--port", 0]
    server = farm.start([*serve, "--key", "k"])
    server.wait_for("no tracker answers")
    farm.start([sys.executable, "-c", STOCK.format("tracker"), "--host", HOST, *ports])
    server.wait_for("listed as")
    options = farm.options("k", tmp_path) | {"tracker": str(address)}
    assert rlens_tvm.autotune(SPEC, trials=2, **options).status == "ok"
    farm.start([*serve, "--key", "open", "--no-secret"]).wait_for("listed as")
    remote = tvm.rpc.connect_tracker(address.host, address.port).request("open", session_timeout=30)
    remote.upload(bytearray(b"text"), "a")
    assert remote.download("a") == b"text"
    assert tvm.runtime.tensor(np.arange(5.0), remote.cpu()).numpy().tolist() == [0, 1, 2, 3, 4]


def test_loopback_is_the_default_and_a_server_stops_cleanly(farm):
    server = farm.serve("k")
    for process in (farm.tracker, server):
        connections = psutil.Process(process.popen.pid).net_connections()
        assert [c.laddr.ip for c in connections if c.status == "LISTEN"] == [HOST]
        assert "warning" not in process.log.read_text()
    before = set(farm.folder.glob("rlens-*"))
    farm.pool("k")
    assert set(farm.folder.glob("rlens-*")) > before
    server.popen.send_signal(signal.SIGTERM)
    assert server.popen.wait(10) == 130
    assert set(farm.folder.glob("rlens-*")) == before


def test_a_wider_address_is_closed_unless_it_is_opened(farm):
    """In a network namespace of its own, where no address is within anybody's reach."""
    alone = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    for command in (["tracker"], ["serve", *farm.flags, "--key", "k"]):
        # Each warns exactly when it has no secret.
        for flags in ([], ["--no-secret"]):
            process = farm.start([*alone, *DEVICES, *command, "--host", "0.0.0.0", *flags])
            process.wait_for("ing on 0.0.0.0")
            assert ("RPC access is code execution" in process.log.read_text()) == bool(flags)


def test_a_tracker_takes_its_port_or_none(tmp_path):
    with socket.create_server((HOST, 0)) as taken:
        done = run_command("devices", tmp_path, "tracker", "--port", taken.getsockname()[1])
    assert "in use" in refusal(done)


def test_list_shows_keys_and_servers(farm, tmp_path):
    addresses = [str(farm.serve(key).address) for key in ("[b]", "a", "a")]
    farm.pool("[b]")
    rows = json_lines(run_command("devices", tmp_path, "list", *farm.flags, "--json"))
    assert [(row["key"], len(row["servers"]), row["free"]) for row in rows] == [
        ("[b]", 1, 0),
        ("a", 2, 2),
    ]
    table = run_command("devices", tmp_path, "list", *farm.flags).stdout
    assert all(text in table for text in ("[b]", *addresses))


def test_doctor_shows_each_device_and_a_remedy_for_each_problem(farm, tmp_path, mock_gpu):
    farm.serve("jetson", environment=mock_gpu.environment(ORIN))
    farm.serve("jetson", environment={"LD_PRELOAD": build(tmp_path / "cache.so", OTHER_CACHE)})
    with dead_port() as dead:
        farm.serve("lost", "--advertise", dead)
        done = run_command("devices", tmp_path, "doctor", *farm.flags, "--json")
    *jetsons, lost = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, lost["usable"]) == (3, False)
    assert "--advertise" in lost["problems"][0]["remedy"]
    (gpu,) = (row["gpu"] for row in jetsons if row["gpu"])
    assert (gpu["name"], gpu["arch"], gpu["cuda"]) == ("Orin", "sm_87", "11.4")
    for row in jetsons:
        assert row["glibc"] == os.confstr("CS_GNU_LIBC_VERSION").split()[1]
        remedies = {problem["remedy"] for problem in row["problems"]}
        assert {"give each its own --cores", "give each kind its own --key"} <= remedies

    alone = run_command("devices", tmp_path, "doctor")
    assert alone.returncode == 0
    assert all(word in alone.stdout for word in ("caches", "governor", "TVM FFI 0.1.", "noise"))
    assert "forward and backward agree on NumPy, CPU" in alone.stdout


def test_doctor_reads_a_boards_governor_and_mixed_cores(farm, tmp_path, monkeypatch):
    """The harness is shown two cores, whichever this process may use."""
    for core, midr in enumerate(("0x410fd083", "0x410fd034")):
        files = {"cpufreq/scaling_governor": "ondemand", "regs/identification/midr_el1": midr}
        for name, text in files.items():
            path = tmp_path / f"devices/system/cpu/cpu{core}/{name}"
            path.parent.mkdir(parents=True)
            path.write_text(f"{text}\n")
    mock_harness(monkeypatch, before=f'{TWO_CORES}#define SYSFS "{tmp_path}"')
    farm.serve("k")
    (row,) = doctor.examine(str(farm.address), [], 5)
    said = json.dumps(row["problems"])
    assert "governor is ondemand" in said
    assert "different kinds (cortex-a53 + cortex-a72)" in said


@pytest.mark.parametrize(("factors", "noise"), [([1], 0), ([1, 1.2, 0.7], 0.2)])
def test_doctor_says_how_far_a_kernel_differs_from_itself(farm, monkeypatch, factors, noise):
    """On a mock clock all calls take as long, and then each round's baseline is scaled."""

    def read_timing(reply, device):
        rounds = zip(reply["rounds"], factors, strict=False)
        scaled = [[own, cycles, f * base, f * theirs] for (own, cycles, base, theirs), f in rounds]
        return real(reply | {"rounds": scaled}, device)

    real = doctor.read_timing
    mock_harness(monkeypatch, before=MOCK_CLOCK)
    monkeypatch.setattr(doctor, "_kernel", partial(kernel, taking(990)))
    monkeypatch.setattr(doctor, "read_timing", read_timing)
    farm.serve("k")
    (row,) = doctor.examine(str(farm.address), [], 5)
    assert row.get("noise") == pytest.approx(noise, abs=1e-3), row["problems"]
    assert ("timings are noisy" in json.dumps(row["problems"])) == bool(noise)


def test_the_farm_benchmark_runs(tmp_path):
    flags = "--seconds", 0.1, "--trial", 0.035, "--json"
    (row,) = json_lines(run_command("devices", tmp_path, "bench", *flags))
    # A sleep never ends early, so these bounds hold however busy the machine is.
    assert row["trial_ms"] - row["overhead_ms"] >= 35
    assert row["overhead_ms"] <= row["worst_overhead_ms"]
    assert [step["servers"] for step in row["scaling"]] == [1, 4, 16, 64]
    alone = row["scaling"][0]["trials_per_second"]
    for step in row["scaling"]:
        assert step["trials_per_second"] <= step["servers"] / 0.035
        assert step["trials_per_second"] == pytest.approx(
            step["share_of_linear"] * step["servers"] * alone
        )
    assert row["keys"]["keys"] == 3


def test_the_farm_benchmark_compares_several_keys_with_one(monkeypatch):
    """On a clock that counts trials, three keys take three times as long."""
    trials = []
    monkeypatch.setattr(bench, "_trial", lambda pool, *_: trials.append(pool.key))
    monkeypatch.setattr(bench, "time", SimpleNamespace(monotonic=lambda: len(trials)))
    assert bench._time_keys(2, itertools.repeat(kernel())) == 3
    assert set(trials) == set(bench.KEYS)
