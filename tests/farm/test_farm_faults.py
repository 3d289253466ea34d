"""Devices, kernels and clients that misbehave."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil
import pytest
from accuracy import assert_computes
from farms import MOCK_CLOCK, SPEC, kernel, mock_harness, taking
from support import ROOT, stored, wait_until

import rlens_tvm
from rlens_tvm import FarmError
from rlens_tvm.farm import pool, roster
from rlens_tvm.farm.harness import RETAKES, Harness
from rlens_tvm.farm.lease import Lease
from rlens_tvm.farm.request import Effort
from rlens_tvm.farm.rpc import session
from rlens_tvm.farm.rpc.tracker import Tracker
from rlens_tvm.farm.threads import in_background
from rlens_tvm.ir.timing import Fault, Timing

CORE = min(os.sched_getaffinity(0))
ONCE = Effort(1, 0)


def once(marker, then):
    """C that does something only the first time that any device runs it."""
    return f'if (access("{marker}", 0)) {{ creat("{marker}", 0600); {then}; }}'


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(session, "ANSWER_SECONDS", 3.0)


def test_an_exception_whose_traceback_lives_on_frees_the_device(farm, tmp_path, monkeypatch):
    farm.serve("k")
    real = session.Session.call

    def call(self, function, *arguments):
        result = real(self, function, *arguments)
        if any(str(argument).startswith("kernel-") for argument in arguments):
            raise ZeroDivisionError
        return result

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError) as kept:  # noqa: PT012
        patch.setattr(session.Session, "call", call)
        rlens_tvm.autotune(SPEC, **farm.options("k", tmp_path))
    wait_until(lambda: farm.listing("k").free, seconds=25)
    assert kept.traceback


@pytest.mark.long
def test_an_environment_left_open_frees_the_device_and_takes_it_back(farm, monkeypatch):
    server = farm.serve("k")
    with closing(rlens_tvm.make_env(SPEC, tracker=str(farm.address), key="k")) as env:
        wait_until(lambda: farm.listing("k").free, seconds=60)
        leased, real = [], Lease.__init__
        monkeypatch.setattr(Lease, "__init__", lambda *a: leased.append(a[2].address) or real(*a))
        env.reset()
        trial = env.step(0 * env.action_space.sample())[-1]["trial"]
    assert (set(leased), trial.reason) == ({server.address}, None)


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.long
def test_the_device_serves_on_after_a_segfault_and_an_endless_kernel(open_farm, tmp_path, stock):
    farm = open_farm
    (farm.serve_stock if stock else farm.serve)("k")
    harness = farm.harness("k")
    assert "Segmentation fault" in harness.check(kernel("*(volatile int *)8 = 0"), None).reason
    endless = Harness(harness.pool, harness._workload, 1, 1).check(
        kernel('for (;;) __asm__ volatile("")'), None
    )
    assert endless.reason == "it ran past the limit of 1 s (--timeout)"
    harness.pool.close()
    for trials in (3, 5):
        options = farm.options("k", tmp_path) | {"policy": "random"}
        result = rlens_tvm.autotune(SPEC, trials=trials, **options)
        assert (result.status, result.trials, result.measured) == ("ok", trials, True)
    assert_computes(SPEC, rlens_tvm.load(result.artifact))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_trial_moves_on_from_a_server_that_is_killed_or_frozen(farm, tmp_path, impatient, how):
    addresses = {str(farm.serve("k").address) for _ in range(2)}
    harness, fatal = farm.harness("k"), kernel(once(tmp_path / "done", f"kill(0, {how:d})"))
    harness.pool.take_notes()
    timing = harness.time(fatal, fatal, ONCE, 0)
    (lost,) = addresses - {timing.device}
    assert harness.pool.take_notes()[0].startswith(f"'k' at {lost} was lost")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.long
def test_with_no_device_left_the_run_stops_with_its_results(farm, tmp_path, impatient, how):
    server, db = farm.serve("k"), tmp_path / "trials.db"
    options = farm.options("k", tmp_path) | {"wait": 2}
    run = in_background(lambda: rlens_tvm.autotune([SPEC, f"{SPEC},tb=1"], budget=300, **options))
    wait_until(lambda: len(stored(db)) >= 3)
    server.signal(how)
    with pytest.raises(FarmError, match=r"no 'k' device for 2 s \(--wait\): 'k' at .* was lost"):
        run.result(timeout=60)
    assert_computes(SPEC, rlens_tvm.load(tmp_path))
    before = stored(db)
    server.kill()
    farm.serve("k")
    assert rlens_tvm.autotune(SPEC, trials=len(before) + 1, **options).status == "ok"
    assert stored(db)[:-1] == before


def test_a_kernel_that_kills_two_devices_is_blamed_itself(farm):
    servers = [farm.serve("k") for _ in range(3)]
    harness = farm.harness("k")
    failure = harness.check(kernel("kill(0, 9)"), None)
    assert (failure.fault, failure.reason) == (Fault.CRASH, "it took down 2 devices")
    assert isinstance(harness.check(kernel(), None), str)
    wait_until(lambda: [server.popen.poll() for server in servers].count(None) == 1)


def test_devices_that_died_while_idle_do_not_count_against_the_kernel(farm):
    dead = [farm.serve("k") for _ in range(2)]
    harness = farm.harness("k")
    nap = kernel("usleep(300000)")
    for run in [in_background(lambda: harness.check(nap, None)) for _ in dead]:
        run.result()
    for server in dead:
        server.kill()
    farm.serve("k")
    assert isinstance(harness.check(nap, None), str)


def test_a_device_that_keeps_failing_is_set_aside_and_tried_again(farm, tmp_path, monkeypatch):
    """The roster's clock moves only when the test moves it."""
    now, leased, real = [0.0], [], Lease.__init__
    monkeypatch.setattr(roster, "time", SimpleNamespace(monotonic=lambda: now[0]))
    farm.serve("k")
    harness = farm.harness("k")
    monkeypatch.setattr(Lease, "__init__", lambda *a: leased.append(now[0]) or real(*a))
    crash = "int getppid(void); kill(getppid(), 9)"
    *first, last = (kernel(once(tmp_path / str(n), crash)) for n in range(roster.STRIKES))
    for fault in first:
        assert isinstance(harness.check(fault, None), str)
    harness.pool._wait = 3
    with pytest.raises(FarmError, match="no 'k' device for 3 s"):
        harness.check(last, None)
    assert any("set aside" in note for note in harness.pool.take_notes())
    harness.pool._wait, now[0] = 30, roster.REST_SECONDS
    assert isinstance(harness.check(last, None), str)
    assert leased == [0] * len(first) + [roster.REST_SECONDS]


@pytest.mark.long
def test_repeats_shrink_to_fit_a_slow_kernel_and_the_device_is_not_taken_for_frozen(
    farm, impatient
):
    farm.serve("k")
    slow, harness = kernel("usleep(1100000)"), farm.harness("k", timeout=12)
    timing = harness.time(slow, slow, Effort(rounds=20, seconds=0), 0)
    assert (len(timing.rounds), timing.seconds > 1) == (1, True)


def test_a_short_freeze_spoils_no_sample(farm, tmp_path):
    server, marker = farm.serve("k"), tmp_path / "running"
    harness, nap = farm.harness("k", timeout=4), kernel(once(marker, "kill(0, 19)"))
    run = in_background(lambda: harness.time(nap, nap, ONCE, 0))
    wait_until(marker.exists)
    wait_until(lambda: psutil.Process(server.popen.pid).status() == psutil.STATUS_STOPPED)
    time.sleep(4)
    server.signal(signal.SIGCONT)
    assert isinstance(run.result(), Timing)
    assert "stood still" in harness.pool.take_notes()[0]


@pytest.fixture
def sysfs(farm, tmp_path, monkeypatch):
    """A board's files under a mock /sys."""
    files = {
        f"devices/system/cpu/cpu{CORE}/cpufreq/scaling_max_freq": "1800000",
        f"devices/system/cpu/cpu{CORE}/thermal_throttle/core_throttle_count": "0",
        "devices/platform/soc/soc:firmware/get_throttled": "0",
        "class/hwmon/hwmon1/in0_lcrit_alarm": "0",
        "class/devfreq/17000000.gpu/cur_freq": "1300500000",
        "kernel/nvpmodel_clk_cap/emc": "3199000000",
        "class/thermal/cooling_device0/type": "cpufreq-cpu0",
        "class/thermal/cooling_device0/cur_state": "0",
        "class/thermal/cooling_device1/type": "pwm-fan",
        "class/thermal/cooling_device1/cur_state": "0",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    mock_harness(monkeypatch, before=f'{MOCK_CLOCK}#define SYSFS "{tmp_path}"')
    farm.serve("k", "--cores", CORE)
    return tmp_path


def writing(path, value="7"):
    return f'int dprintf(int, const char *, ...); dprintf(creat("{path}", 0600), "%d", {value})'


def test_samples_taken_while_a_board_throttled_are_taken_again(farm, sysfs):
    harness = farm.harness("k")
    names = (
        "scaling_max_freq",
        "core_throttle_count",
        "get_throttled",
        "in0_lcrit_alarm",
        "emc",
        "*0/cur_state",
        "*1/cur_state",
    )
    for number, path in enumerate(next(sysfs.rglob(name)) for name in names):
        # Only the process that saw the throttling runs slowly.
        start = once(sysfs / str(number), f"{writing(path)}; slow = 1")
        throttled = kernel(f"static int slow; {start} if (slow) {{ {taking(30000)}; }}")
        timing = harness.time(throttled, throttled, ONCE, 0)
        is_fan = path.parent.name == "cooling_device1"
        assert (timing.seconds >= 0.03) == is_fan
        retaken = [note for note in harness.pool.take_notes() if "taken again" in note]
        assert [str(path.relative_to(sysfs)) in note for note in retaken] == [True] * (not is_fan)


def test_a_clock_that_changes_between_samples_is_noticed(farm, sysfs):
    change = once(sysfs / "done", writing(next(sysfs.rglob("cur_freq"))))
    harness, early = farm.harness("k"), kernel(f"{change} {taking(30000)}")
    harness.time(early, early, ONCE, 0)
    assert harness.pool.take_notes() == []  # a governor raises it while the kernel warms up
    change = once(sysfs / "again", writing(next(sysfs.rglob("cur_freq")), 8))
    late = kernel(f"static int calls; if (++calls == 4) {{ {change} }} {taking(30000)}")
    harness.time(late, late, ONCE, 0)
    (note,) = harness.pool.take_notes()
    assert "changed a clock rate (class/devfreq/17000000.gpu/cur_freq)" in note


@pytest.mark.parametrize(
    ("name", "value", "is_now"),
    [
        ("get_throttled", "50005", True),
        ("get_throttled", "50000", False),
        ("in0_lcrit_alarm", "1", True),
        ("*0/cur_state", "2", True),
        ("*1/cur_state", "2", False),
    ],
)
def test_a_board_that_is_throttled_throughout_is_named(farm, sysfs, name, value, is_now):
    (path := next(sysfs.rglob(name))).write_text(f"{value}\n")
    (harness := farm.harness("k")).time(kernel(), kernel(), ONCE, 0)
    said = f"was throttled ({path.relative_to(sysfs)})"
    assert [said in note for note in harness.pool.take_notes()] == [True] * is_now


def test_a_board_that_never_settles_does_not_stop_the_run_and_the_result_says_so(farm, sysfs):
    change = writing(next(sysfs.rglob("scaling_max_freq")), "getpid()")
    (sysfs / "f.c").write_text(
        "int getpid(void), creat(const char *, int);"
        f"void f(int *x) {{ static int done; if (!done++) {{ {change}; }} }}"
    )
    arguments = '[{dtype = "int32", shape = [1], role = "inout"}]'
    (sysfs / "f.toml").write_text(f'[[kernel]]\nsrc = "f.c"\nfunction = "f"\nargs = {arguments}')
    (result,) = rlens_tvm.autotune([sysfs / "f.toml"], trials=1, **farm.options("k", sysfs / "o"))
    said = " ".join(result.notes)
    assert "throttled or changed power mode" in said
    assert "taken again" in said
    assert f"kept after {RETAKES} retakes" in said


def test_a_client_that_falls_silent_loses_the_device_after_the_idle_time(farm):
    farm.serve("k", "--idle", 2)
    with closing(Tracker(farm.address)) as tracker:
        silent = Lease("k", tracker.request("k", 10), 60)
    with closing(silent):
        assert farm.listing("k").free == 0
        wait_until(lambda: farm.listing("k").free, seconds=25)


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.long
def test_a_client_that_is_killed_mid_kernel_frees_the_device_at_once(open_farm, tmp_path, stock):
    farm = open_farm
    (farm.serve_stock if stock else farm.serve)("k")
    body = once(tmp_path / "running", "usleep(200000000)")
    script = f"""from farms import *
pool = Pool({farm.address!r}, "k", longest=300, wait=30)
Harness(pool, parse_workload(SPEC), 1, 300).check(kernel({body!r}), None)"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT / "tests") as client:
        wait_until((tmp_path / "running").exists)
        client.kill()
    assert isinstance(farm.harness("k", wait=60).check(kernel(), None), str)


def test_connections_that_send_nothing_or_nonsense_hold_nobody_up(farm):
    server = farm.serve("k")
    with ExitStack() as stack:
        place = server.address.host, server.address.port
        callers = [stack.enter_context(socket.create_connection(place)) for _ in range(40)]
        callers[-2].send(b"\x71\xf2\x0f\x00\xff\xff\xff\x7f")
        callers[-3].send(b"GET / HTTP/1.1\r\n\r\n")
        assert isinstance(farm.harness("k", wait=20).check(kernel(), None), str)
        callers[-1].settimeout(15)
        assert callers[-1].recv(1) == b""


@pytest.mark.long
def test_two_tuners_take_turns_on_one_device(farm, monkeypatch):
    monkeypatch.setattr(pool, "TURN_SECONDS", 1.0)
    farm.serve("k")
    first, nap = farm.harness("k"), kernel("usleep(20000)")
    second = in_background(lambda: farm.harness("k", wait=20).check(nap, None))
    while not second.done():
        first.check(nap, None)
    assert second.result() == first.check(nap, None)
