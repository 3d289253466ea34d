"""Private runs, and farms with a secret. Every tracker and server here is the test's own."""

import json
import os
import re
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from farms import ARCH, DEVICES, HOST, SPEC, forwarding, listening
from support import ROOT, json_lines, refusal, run_command, run_tune, wait_until

from rlens_tvm.farm import binaries, loopback
from rlens_tvm.farm.lease import DeviceError, Lease
from rlens_tvm.farm.pool import Pool
from rlens_tvm.farm.rpc import secret
from rlens_tvm.farm.rpc.tracker import Grant, Tracker, TrackerAway
from rlens_tvm.farm.rpc.wire import Wire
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


def test_by_default_only_the_user_is_let_in(farm, tmp_path, monkeypatch):
    import tvm.rpc

    farm.serve("k")
    with pytest.raises(RuntimeError, match="is not RPC Tracker"):
        tvm.rpc.connect_tracker(HOST, farm.address.port)
    given = grant(farm, None)
    with pytest.raises(Exception, match="is not TVM RPC server"):  # though it has the match key
        tvm.rpc.connect(HOST, given.address.port, given.match_key)
    with monkeypatch.context() as another_user:
        another_user.setenv("XDG_CONFIG_HOME", str(tmp_path))
        with pytest.raises(TrackerAway, match="refused our secret"):
            farm.listing("k")
    assert farm.pool("k").device.cores


def test_no_secret_lets_in_tvms_client_and_ours_which_then_needs_none(
    open_farm, tmp_path, monkeypatch
):
    import tvm.rpc

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    open_farm.serve("k", "--no-secret", environment={secret.VARIABLE: "overruled"})
    with closing(open_farm.pool("k")) as pool:
        assert pool.device.cores
    assert not any(tmp_path.iterdir())
    remote = tvm.rpc.connect_tracker(HOST, open_farm.address.port).request("k", session_timeout=30)
    remote.upload(bytearray(b"text"), "a")
    assert remote.download("a") == b"text"


def test_an_open_server_in_the_place_of_a_closed_trackers_is_refused(farm, open_farm):
    open_farm.serve("k", "--no-secret")
    farm.serve("k")
    other = grant(open_farm, None)
    given = replace(grant(farm, None).address, port=other.address.port)
    with pytest.raises(DeviceError, match="has no secret to prove"):
        Lease("k", Grant(given, other.match_key), 10)


def test_commands_that_race_get_one_secret_which_only_the_user_can_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "new"))
    both, sync = threading.Barrier(2, timeout=60), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (sync(file), both.wait()))
    with ThreadPoolExecutor(2) as threads:
        (made,) = set(threads.map(lambda _: secret.own_secret(), range(2)))
    (path,) = (tmp_path / "new/rlens_tvm").iterdir()
    assert (path.name, path.stat().st_mode & 0o777, len(made)) == ("secret", 0o600, 64)
    assert path.read_bytes().strip() == made == secret.own_secret()


@pytest.mark.parametrize("config", ["", "relative"])
def test_the_config_folder_is_in_the_home_by_default(tmp_path, monkeypatch, config):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", config)
    (tmp_path / ".config").write_text("in the way")
    with pytest.raises(InputError, match=r"cannot make your secret.*--secret-file"):
        secret.own_secret()
    (tmp_path / ".config").unlink()
    assert secret.own_secret_file() == tmp_path / ".config/rlens_tvm/secret"


def test_a_bundle_does_not_serve_until_it_has_a_secret_or_is_opened(farm, tmp_path):
    script = (ROOT / "rpc_devices/serve.sh").read_text().replace("@ARCH@", ARCH)
    (tmp_path / "serve").write_text(script)
    (tmp_path / "rlens-server").symlink_to(binaries.server_program())
    program, environment = ["sh", tmp_path / "serve"], binaries.server_environment()
    bare = farm.start([*program, *farm.flags, "--key", "k", "--port", 0], environment)
    assert bare.wait_for(r"^error: .*--secret-file.*--no-secret")
    assert bare.popen.wait() == 2
    farm.serve(
        "k", "--secret-file", secret.own_secret_file(), program=program, environment=environment
    )
    assert farm.pool("k").device.cores


def test_a_tracker_is_not_both_open_and_closed(secret_file, tmp_path):
    flags = "--port", 0, "--no-secret", "--secret-file", secret_file
    assert "not both" in refusal(run_command("devices", tmp_path, "tracker", *flags))


def test_a_wrong_or_replayed_secret_is_refused_and_the_server_goes_on(open_farm, secret_file):
    farm = open_farm
    server = farm.serve("k", "--secret-file", secret_file)
    for known in (None, b"x" * 20):
        with pytest.raises(DeviceError, match=r"refused our secret; give .*--secret-file"):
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
    assert server.log.read_text().count("had a wrong proof") == 3


def test_a_server_must_prove_it_too(open_farm):
    def impostor(connection):
        connection.recv(1000)
        connection.sendall(struct.pack("<i", secret.CHALLENGE) + bytes(32))
        heard.append(connection.recv(64, socket.MSG_WAITALL))
        connection.sendall(struct.pack("<i", secret.ACCEPTED) + heard[0][32:])

    heard = []
    with listening(impostor) as address, pytest.raises(DeviceError, match="impostor"):
        Lease("k", Grant(replace(address, secret=SECRET), "k:0"), 10)
    assert SECRET not in heard[0]
    open_farm.serve("open", "--no-secret")
    with pytest.raises(DeviceError, match="has no secret to prove"):
        Lease("open", grant(open_farm, key="open"), 10)


def test_a_proof_holds_only_at_the_address_that_the_server_advertises(open_farm, secret_file):
    farm = open_farm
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
    farm.start([*DEVICES, "serve", *flags, "--key", "x", "--port", 0]).wait_for("another secret")
    done = run_command("devices", tmp_path, "list", *flags)
    assert (done.returncode, "refused our secret" in done.stderr) == (3, True)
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
    command = [binaries.server_program(), f"--tracker={HOST}:1", "--key=k", f"--secret-file={path}"]
    assert (
        refusal(subprocess.run(command, capture_output=True, text=True)) == f"error: {ours.value}"
    )


# It is even told the match key. Only under root can it be given another user id.
OTHER_USER = """
import json, os, sys
from rlens_tvm.farm.lease import Lease
from rlens_tvm.farm.rpc.tracker import Grant, Tracker
from rlens_tvm.farm.rpc.wire import Address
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
        assert re.search("wants a secret|refused our secret", at_tracker)
        # The match key soon expires.
        assert re.search("wants a secret|refused our secret|turned us away", at_server)
        with pytest.raises(TrackerAway, match="refused our secret"):
            Tracker(replace(tracker, secret=SECRET)).listings()
        with closing(Pool(tracker, loopback.KEY, longest=10, wait=30)) as pool:
            assert pool.device.is_this_machine
