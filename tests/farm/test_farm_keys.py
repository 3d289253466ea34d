"""Several keys at once, compile workers, and tuners that share a store."""

import json
import os
import signal
import subprocess
import threading
from dataclasses import replace

import pytest
from farms import SPEC
from support import TUNE, json_lines, run_command, stored, wait_until

import rlens_tvm
from rlens_tvm.backends.builder import Builder
from rlens_tvm.farm import lease
from rlens_tvm.farm.lease import Lease
from rlens_tvm.support.process import Worker

CORES = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.long


@pytest.fixture
def elsewhere(monkeypatch):
    """Each server seems to be a machine of its own."""
    real = lease.read_device
    monkeypatch.setattr(
        lease,
        "read_device",
        lambda *given: replace(real(*given), machine=str(given[2]), is_this_machine=False),
    )


def watch(monkeypatch, owner, name, around):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: around(lambda: real(*a, **k), *a))


def test_keys_are_timed_at_once_and_reported_in_order(
    farm, elsewhere, monkeypatch, tmp_path, capsys
):
    def invoke(call, own, request):
        if request.timed and own.device.key not in met:
            met.add(own.device.key)
            together.wait(120)  # keys that took turns would never all be here
        return call()

    together, met = threading.Barrier(3), set()
    watch(monkeypatch, Lease, "invoke", invoke)
    servers = [farm.serve(key) for key in "abc"]
    specs = [SPEC, "softmax:M=4,N=8"]
    results = rlens_tvm.autotune(specs, trials=2, **farm.options(list("cab"), tmp_path))
    assert [(r.device["key"], r.status) for r in results] == [(k, "ok") for k in "ccaabb"]
    shown = capsys.readouterr().err
    assert all(f"{server.address.port}" in shown for server in servers)
    assert all(word in shown for word in ("faults", "trials", "idle"))


def test_a_keys_devices_get_several_compiles_at_once(farm, elsewhere, monkeypatch, tmp_path):
    def lower(call, *_):
        if threading.current_thread() is not threading.main_thread():
            ahead.append(None)
            if len(ahead) in (2, 3):  # the first is the default, which all others wait for
                together.wait(120)
        return call()

    together, ahead = threading.Barrier(2), []
    watch(monkeypatch, Builder, "lower", lower)
    farm.serve("k"), farm.serve("k")
    result = rlens_tvm.autotune(SPEC, trials=6, jobs=2, **farm.options("k", tmp_path))
    schedules = stored(tmp_path / "trials.db", "schedule")
    assert (result.status, len(schedules), len(set(schedules)), len(ahead)) == ("ok", 6, 6, 6)


def test_nothing_else_runs_on_a_core_that_is_being_timed(farm, monkeypatch, tmp_path):
    def during(what, call):
        with lock:
            now.append(what)
            seen.append(list(now))
        try:
            return call()
        finally:
            with lock:
                now.remove(what)

    lock, now, seen = threading.Lock(), [], []
    watch(monkeypatch, Lease, "invoke", lambda call, _, r: during(bool(r.timed), call))
    watch(monkeypatch, Builder, "emit", lambda call, *_: during(False, call))
    farm.serve("a"), farm.serve("b")
    results = rlens_tvm.autotune(f"{SPEC},cold=1", trials=4, **farm.options(["a", "b"], tmp_path))
    assert [result.trials for result in results] == [4, 4]
    assert {tuple(moment) for moment in seen if any(moment)} == {(True,)}


@pytest.mark.skipif(len(CORES) < 2, reason="it needs two cores")
def test_workers_keep_to_the_cores_that_no_server_has(farm, monkeypatch, tmp_path):
    def call(call, worker, request, _):
        reply = call()
        if request.get("op") in ("lower", "compile"):
            used.update(os.sched_getaffinity(worker._process.pid))
        return reply

    used = set()
    watch(monkeypatch, Worker, "call", call)
    farm.serve("k", "--cores", CORES[0])
    rlens_tvm.autotune(f"{SPEC},cold=1", trials=2, **farm.options("k", tmp_path))
    assert (used, os.sched_getaffinity(0)) == (set(CORES[1:]), set(CORES))


def test_ctrl_c_gives_the_best_so_far_of_every_key(farm, tmp_path):
    farm.serve("a"), farm.serve("b")
    flags = *farm.flags, "--key=a", "--key=b", "--budget=600", "--policy=stock", "--json"
    with subprocess.Popen([*TUNE, SPEC, *flags], cwd=tmp_path, stdout=subprocess.PIPE) as tuner:
        wait_until(lambda: len(set(stored(tmp_path / "rlens-out/trials.db", "run"))) == 2)
        tuner.send_signal(signal.SIGINT)
        rows = [json.loads(line) for line in tuner.communicate(timeout=120)[0].splitlines()]
    assert [(row["status"], bool(row["artifact"])) for row in rows] == [("interrupted", True)] * 2
    assert tuner.returncode == 130


def test_two_identical_tuners_share_the_trials(tmp_path):
    command = [*TUNE, f"{SPEC},cold=1", "--trials", "8", "--policy", "stock", "--json"]
    tuners = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (json.loads(tuner.communicate(timeout=300)[0]) for tuner in tuners)
    assert (first, first["trials"]) == (second, 8)
    assert len(stored(tmp_path / "rlens-out/trials.db")) == 8
    assert not list((tmp_path / "rlens-out").glob(".*.lock"))


def test_the_list_says_what_each_device_is(farm, device, tmp_path):
    farm.serve("k", "--cores", CORES[0])
    (row,) = json_lines(run_command("devices", tmp_path, "list", *farm.flags, "--json"))
    told = row["servers"][0]["device"]
    assert (told["cpu"], told["arch"], told["cores"]) == (device.cpu, device.arch, 1)
