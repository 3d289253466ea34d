"""A farm that cannot do what is asked says why, and in time."""

import json
import socket
import struct
import subprocess
from contextlib import closing

import pytest
from farms import HOST, SPEC, dead_port, listening
from support import run_tune, wait_until

import rlens_tvm
from rlens_tvm import FarmError, InputError
from rlens_tvm.farm import binaries
from rlens_tvm.farm.lease import Lease
from rlens_tvm.farm.pool import Pool
from rlens_tvm.farm.rpc import session
from rlens_tvm.farm.rpc.secret import own_secret_file
from rlens_tvm.farm.rpc.tracker import Tracker


def failure(folder, *flags):
    """It must end within `run_tune`'s time limit, where stock TVM would wait for ever."""
    done = run_tune(folder, SPEC, "--json", "--wait", 2, *flags)
    (row,) = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, row["status"], row["measured"]) == (3, "device_lost", False)
    assert done.stderr.splitlines()[-1] == f"error: {row['error']}"
    return row["error"]


@pytest.mark.long
def test_four_ways_to_have_no_device_give_four_messages(farm, tmp_path):
    farm.serve("pi4")
    assert failure(tmp_path, *farm.flags, "--key", "rpi4").endswith("'rpi4'; its keys: pi4")
    with closing(Tracker(farm.address)) as t, closing(Lease("pi4", t.request("pi4", 10), 60)):
        said = failure(tmp_path, *farm.flags, "--key", "pi4")
        assert "every 'pi4' device was busy for 2 s" in said
    with dead_port() as dead:
        farm.serve("far", "--advertise", dead)
        said = failure(tmp_path, *farm.flags, "--key", "far")
        assert f"'far' at {dead} is listed but cannot be reached: Connection refused" in said
        said = failure(tmp_path, "--tracker", dead, "--key", "pi4")
        assert said.startswith(f"no tracker answers at {dead}")


@pytest.mark.parametrize(
    ("behave", "cause"),
    [
        (lambda connection: [connection.recv(99) for _ in range(2)], "no answer in"),
        (lambda connection: [connection.recv(9), connection.send(b"HTTP/1.1")], "something else"),
    ],
)
def test_a_port_that_is_no_tracker(behave, cause):
    with listening(behave) as address, pytest.raises(FarmError, match=f"no tracker.*{cause}"):
        Pool(address, "k", longest=1, wait=1)


@pytest.mark.long
def test_one_missing_key_does_not_cost_the_others_their_kernels(farm, tmp_path):
    farm.serve("here")
    flags = *farm.flags, "--key", "gone", "--key", "here", "--policy", "stock", "--json"
    done = run_tune(tmp_path, SPEC, "--trials", 2, *flags)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 3
    assert [(r["device"]["key"], r["status"]) for r in rows] == [
        ("gone", "device_lost"),
        ("here", "ok"),
    ]


@pytest.fixture
def uploads(monkeypatch):
    names, real = [], session.Session.call

    def call(self, function, *arguments):
        names.extend(arguments[:1] if function == "tvm.rpc.server.upload" else ())
        return real(self, function, *arguments)

    monkeypatch.setattr(session.Session, "call", call)
    return names


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("raspberry-pi-4", "the target is aarch64, but 'old' is x86_64"),
        ("x86-avx512", r"x86-64-v4 needs avx512.*which 'old' \(Intel Core Processor \(Haswell\)"),
    ],
)
def test_code_that_the_device_cannot_run_is_refused_before_upload(
    qemu, farm, tmp_path, uploads, target, cause
):
    program = "qemu-x86_64", "-cpu", "Haswell", binaries.server_program("x86_64")
    flags = "--secret-file", own_secret_file()
    farm.serve("old", *flags, program=program, environment=binaries.server_environment())
    with pytest.raises(InputError, match=cause):
        rlens_tvm.autotune(SPEC, target=target, **farm.options("old", tmp_path))
    assert [name.partition("-")[0] for name in uploads] == ["harness"]


def sized(content):
    return struct.pack("<Q", len(content)) + content


@pytest.mark.parametrize(
    ("reply", "theirs"),
    [
        (struct.pack("<3i", 4, 1, 4), "TVM 0.20 and older"),
        (struct.pack("<3i", 5, 1, 8) + sized(b"server protocol=0.7.0"), "protocol=0.7.0"),
    ],
)
def test_an_older_runtime_is_refused_naming_both(open_farm, uploads, reply, theirs):
    """The mock answers the first request as such a server does; no wheel of one is to be had."""

    def old_server(connection):
        connection.recv(999)
        connection.send(struct.pack("<2i", 0xFF271, 0))
        connection.recv(999)
        connection.send(sized(reply))

    with listening(old_server) as address:
        open_farm.serve("old", "--advertise", address)
        with pytest.raises(FarmError, match=f"{theirs}.*needs TVM 0.25 or later"):
            open_farm.pool("old")
    assert uploads == []


def test_a_32_bit_userland_is_refused_with_the_remedy(farm, monkeypatch):
    """A loader refuses the other word size either way, so here it is the library that has 32."""
    library = binaries.harness_library("x86_64")
    monkeypatch.setattr(binaries, "harness_library", lambda _: library[:4] + b"\1" + library[5:])
    farm.serve("pi")
    with pytest.raises(FarmError, match=r"32-bit userland.*install the 64-bit edition"):
        farm.pool("pi")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tracker", "localhost"], "HOST:PORT"),
        (["--tracker", f"{HOST}:70000"], "from 1 to 65535"),
        (["--key", 'a"b'], "--key takes"),
        (["--key", "k" * 101], "1 to 100"),
        (["--cores", "1000"], "core 1000"),
        (["--cores", "0,,1"], "--cores"),
        (["--cores", "1-0"], "--cores"),
        (["--idle", "1\n2"], "--idle"),
        (["--port", "{taken}"], "in use"),
        (["--secret-file", "x"], "not both"),
        (["--frobnicate"], "--frobnicate"),
        (["--host"], "needs a value"),
    ],
)
def test_the_server_refuses_bad_flags_in_one_line(flags, cause):
    with socket.create_server((HOST, 0)) as taken, dead_port() as tracker:
        flags = [flag.format(taken=taken.getsockname()[1]) for flag in flags]
        command = [binaries.server_program(), "--tracker", str(tracker), "--key", "k"]
        command += ["--no-secret", *flags]
        done = subprocess.run(
            command, env=binaries.server_environment(), capture_output=True, text=True, timeout=30
        )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert cause in line


def test_a_grant_that_nobody_uses_is_offered_again(farm):
    farm.serve("k")
    with closing(Tracker(farm.address)) as tracker:
        stale = tracker.request("k", 10)
    assert farm.listing("k").free == 0
    wait_until(lambda: farm.listing("k").free)
    with pytest.raises(session.StaleGrant):
        session.Session(stale, 10)
