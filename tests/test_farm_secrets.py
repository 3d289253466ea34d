"""Private runs, and farms with a secret. Every tracker and server here is the test's own."""

import json
import os
import socket
import struct
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from farms import DEVICES, HOST, SPEC, forwarding, listening
from support import json_lines, refusal, run_command, run_tune, wait_until

from rlens_tvm.farm import loopback, programs, secret
from rlens_tvm.farm.lease import DeviceError, Lease
from rlens_tvm.farm.pool import Pool
from rlens_tvm.farm.tracker import Grant, Tracker, TrackerAway
from rlens_tvm.farm.wire import Wire
from rlens_tvm.support.errors import InputError

SECRET = b"correct-horse-battery-staple"


@pytest.fixture
def secret_file(tmp_path):
    (path := tmp_path / "secret").write_bytes(b"\xef\xbb\xbf " + SECRET + b"\r\n\r\n")
    path.chmod(0o600)
    return path


def grant(farm, known=SECRET, key="k"):
    with closing(Tracker(replace(farm.address, secret=known))) as tracker:
        return tracker.request(key, 60)


def assert_serves(farm):
    with closing(Lease("k", grant(farm), 10)) as lease:
        assert lease.device.cores


def greet(given):
    """As a client does, up to the server's challenge."""
    wire, text = Wire(given.address, 30), f"client:{given.match_key}".encode()
    wire.send(struct.pack("<2i", 0xFF271, len(text)) + text)
    assert wire.receive_number() == secret.CHALLENGE
    return wire, wire.receive(secret.SIZE)


def test_a_missing_wrong_or_replayed_secret_is_refused_and_the_server_goes_on(farm, secret_file):
    server = farm.serve("k", "--secret-file", secret_file)
    for known, words in {None: "wants a secret", b"x" * 20: "refused our secret"}.items():
        with pytest.raises(DeviceError, match=f"{words}; give .*--secret-file"):
            Lease("k", grant(farm, known), 10)
        assert_serves(farm)
    answer = None
    for verdict in (secret.ACCEPTED, secret.REFUSED):
        wire, nonce = greet(given := grant(farm))
        answer = (
            answer or bytes(32) + secret.proofs(SECRET, nonce + bytes(32), str(given.address))[0]
        )
        wire.send(answer)
        assert wire.receive_number() == verdict
        wire.close()
    silent, _ = greet(given := grant(farm))  # it holds nobody up
    Lease("k", given, 10).close()
    silent.close()
    assert_serves(farm)
    assert server.log.read_text().count("had a wrong proof") == 2


def test_a_server_must_prove_it_too(farm, secret_file):
    def impostor(connection):
        connection.recv(1000)
        connection.sendall(struct.pack("<i", secret.CHALLENGE) + bytes(32))
        heard.append(connection.recv(64, socket.MSG_WAITALL))
        connection.sendall(struct.pack("<i", secret.ACCEPTED) + heard[0][32:])

    heard = []
    with listening(impostor) as address, pytest.raises(DeviceError, match="impostor"):
        Lease("k", Grant(replace(address, secret=SECRET), "k:0"), 10)
    assert SECRET not in heard[0]
    farm.serve("open")
    with pytest.raises(DeviceError, match="has no secret to prove"):
        Lease("open", grant(farm, key="open"), 10)


def test_a_proof_holds_only_at_the_address_that_the_server_advertises(farm, secret_file):
    with forwarding(lambda: server.address) as relay:
        server = farm.serve("k", "--secret-file", secret_file)
        with pytest.raises(DeviceError, match="--advertise"):
            Lease("k", grant(farm)._replace(address=replace(relay, secret=SECRET)), 10)
        server.kill()
        wait_until(lambda: not farm.listing("k").servers)
        server = farm.serve("k", "--secret-file", secret_file, "--advertise", relay)
        assert_serves(farm)


@pytest.mark.long
def test_the_commands_take_it_and_it_is_written_nowhere(farm, secret_file, tmp_path):
    variable = {secret.VARIABLE: str(secret_file)}
    tracker = farm.start([*DEVICES, "tracker", "--port", 0, "--secret-file", secret_file])
    flags = "--tracker", tracker.address
    farm.start([*DEVICES, "serve", *flags, "--key", "k", "--port", 0], variable).wait_for("listed")
    farm.start([*DEVICES, "serve", *flags, "--key", "x", "--port", 0]).wait_for("wants a secret")
    done = run_command("devices", tmp_path, "list", *flags)
    assert (done.returncode, "wants a secret" in done.stderr) == (3, True)
    (row,) = json_lines(
        run_command("devices", tmp_path, "list", *flags, "--json", env=os.environ | variable)
    )
    assert (row["key"], row["servers"][0]["device"]["secret"]) == ("k", True)
    done = run_tune(tmp_path, SPEC, *flags, "--key=k", "--trials=1", "--secret-file", secret_file)
    assert done.returncode == 0, done.stderr
    written = (path for folder in (tmp_path, farm.folder) for path in folder.rglob("*"))
    assert [path for path in written if path.is_file() and SECRET in path.read_bytes()] == [
        secret_file
    ]


@pytest.mark.parametrize("content", [None, b"", b" short \n" + b"\n" * 20, b"x" * 1025])
def test_a_file_that_is_no_secret_is_refused(tmp_path, content):
    path = tmp_path / "secret"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match="--secret-file") as ours:
        secret.read_secret(path)
    command = [programs.server_program(), f"--tracker={HOST}:1", "--key=k", f"--secret-file={path}"]
    assert (
        refusal(subprocess.run(command, capture_output=True, text=True)) == f"error: {ours.value}"
    )


# It is even told the match key. Only under root can it be given another user id.
OTHER_USER = """
import json, os, sys
from rlens_tvm.farm.lease import Lease
from rlens_tvm.farm.tracker import Grant, Tracker
from rlens_tvm.farm.wire import Address
tracker, server, key = json.loads(sys.argv[1])
"".encode("idna")
if os.getuid() == 0:
    os.setuid(65534)
grant = Grant(Address(*server), key)
for attempt in (Tracker(Address(*tracker)).listings, lambda: Lease("k", grant, 9)):
    try:
        attempt()
    except Exception as error:
        print(error)
"""


def test_another_user_cannot_use_a_private_run():
    before = set(psutil.Process().children(recursive=True))
    with loopback.local_farm() as tracker:
        with closing(Tracker(tracker)) as ours:
            given = ours.request(loopback.KEY, 60)
        for process in set(psutil.Process().children(recursive=True)) - before:
            for name in ("cmdline", "environ"):
                assert tracker.secret not in Path(f"/proc/{process.pid}/{name}").read_bytes()
        known = [(a.host, a.port) for a in (tracker, given.address)]
        command = [sys.executable, "-c", OTHER_USER, json.dumps([*known, given.match_key])]
        at_tracker, at_server = subprocess.check_output(command, text=True).splitlines()
        assert "wants a secret" in at_tracker
        assert (
            "wants a secret" in at_server or "turned us away" in at_server
        )  # the key soon expires
        with pytest.raises(TrackerAway, match="refused our secret"):
            Tracker(replace(tracker, secret=SECRET)).listings()
        with closing(Pool(tracker, loopback.KEY, longest=10, wait=30)) as pool:
            assert pool.device.is_this_machine
