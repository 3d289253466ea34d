"""The long ones: a tracker that stays away, and a run in which everything goes wrong."""

import json
import signal
import threading
import time
from collections import Counter
from contextlib import closing

import pytest
from farms import kernel
from support import spilling_tile, stored, wait_until

import rlens_tvm
from rlens_tvm.farm.harness import Harness
from rlens_tvm.farm.lease import Lease
from rlens_tvm.farm.request import Effort
from rlens_tvm.farm.rpc import session
from rlens_tvm.search import loop
from rlens_tvm.search.loop import Search

pytestmark = pytest.mark.long

DEADLINE = 3.0


def test_servers_register_again_after_the_tracker_was_away_for_over_a_minute(farm):
    """A run that holds a device meanwhile goes on."""
    farm.serve("idle")
    farm.serve("held")
    harness, nap = farm.harness("held"), kernel("usleep(500000)")
    farm.tracker.kill()
    until = time.monotonic() + 62
    while time.monotonic() < until:
        assert isinstance(harness.check(nap, None), str)
    farm.restart_tracker()
    wait_until(lambda: farm.listing("idle").free and farm.listing("held").servers)
    with closing(harness.pool):
        assert isinstance(farm.harness("idle").check(kernel(), None), str)


def test_500_trials_through_kills_freezes_and_restarts(shop, farm, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "ANSWER_SECONDS", DEADLINE)
    monkeypatch.setattr(loop, "SEARCH", Effort(1, 0.01))
    servers = {}
    for _ in range(3):
        server = farm.serve("k")
        servers[server.address] = server
        server.command[-1] = server.address.port

    def kill(server):
        server.kill()
        server.start()

    def freeze(server):
        server.signal(signal.SIGSTOP)
        threading.Timer(DEADLINE + 6, server.signal, [signal.SIGCONT]).start()

    def kill_all(_):
        for server in servers.values():
            server.kill()
        farm.restart_tracker()
        for server in servers.values():
            server.start()

    harms = [kill, freeze, kill, lambda _: farm.restart_tracker(), kill, freeze, kill_all, kill]
    due = dict(zip(range(40, 500, 55), harms, strict=False))
    proposed, timed, given_up, lock = [], [], [], threading.Lock()
    real_propose, real_time = Search._propose, Harness.time
    real_invoke, real_exchange = Lease.invoke, session.Session._exchange

    def propose(search):
        proposed.append(trial := real_propose(search))
        return trial

    def time_pair(*arguments):
        timed.append(outcome := real_time(*arguments))
        return outcome

    def invoke(lease, request):
        with lock:
            if due and len(proposed) >= min(due) and len(request.libraries) == 2:
                threading.Timer(0.005, due.pop(min(due)), [servers[lease.address]]).start()
        return real_invoke(lease, request)

    def exchange(self, code, body):
        try:
            return real_exchange(self, code, body)
        except TimeoutError:
            given_up.append(self._wire._seconds - len(body) / session.SLOWEST_UPLOAD)
            raise

    monkeypatch.setattr(Search, "_propose", propose)
    monkeypatch.setattr(Search, "_passes_over", lambda *_: False)  # so each proposal is stored
    monkeypatch.setattr(Harness, "time", time_pair)
    monkeypatch.setattr(Lease, "invoke", invoke)
    monkeypatch.setattr(session.Session, "_exchange", exchange)
    spec, schedule = spilling_tile(shop.isa("avx2"))
    options = farm.options("k", tmp_path) | {"policy": "random", "target": "x86-avx2"}
    result = rlens_tvm.autotune(spec, schedule=schedule, trials=500, **options)

    assert (result.status, result.trials, due) == ("ok", 500, {})
    rows = stored(tmp_path / "trials.db", "hints, status, code_hash, device, rounds")
    as_stored = [t.hints is not None and json.dumps(t.hints.to_json()) for t in proposed if t]
    assert Counter(hints or False for hints, *_ in rows) == Counter(as_stored)
    measured = [row for row in rows if row[1] == "timed"]
    assert {row[1] for row in rows} <= {"timed", "tie"}
    assert len(measured) == len({row[2] for row in rows}) > 100
    searched = {json.dumps(timing.rounds) for timing in timed[: len(measured)]}
    assert {row[4] for row in measured} == searched
    assert {row[3] for row in measured[-100:]} == set(map(str, servers))
    assert sum("was lost" in note for note in result.notes) >= 2
    # Nobody waited for a frozen device to thaw: its call ended at the deadline that it was given.
    assert given_up
    assert given_up == pytest.approx([DEADLINE] * len(given_up))
