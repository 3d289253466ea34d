"""One long run of the tuner on a farm that keeps failing. It is not part of CI.

python tests/soak.py DIR [--trials 10000] [--servers 8]

It needs `unshare`, `nsenter` and iproute2, and makes its own network: a namespace for each server,
which is given a boot id of its own so that it counts as another machine. Servers are killed,
frozen, cut off and delayed, and the tracker is restarted. It fails if a trial is missing or blamed
on its kernel, if nothing is stored for two minutes, or if the tuner's memory grows.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from sqlite3 import connect

import psutil
from farms import DEVICES, Process

KEYS, EACH, TRACKER = ("a", "b"), 250, "10.77.0.1"
HANG_SECONDS, MOST_GROWTH = 120, 1.15


def shell(command, check=True):
    return subprocess.run(command, shell=True, check=check, capture_output=True).returncode == 0


class Board:
    def __init__(self, number, folder, stack):
        (boot := folder / f"boot-{number}").write_text(f"{uuid.uuid4()}\n")
        hold = (
            f"mount --bind {boot.name} /proc/sys/kernel/random/boot_id && echo up && exec sleep inf"
        )
        holder = Process(["unshare", "-nm", "sh", "-c", hold], folder / f"holder-{number}.log")
        stack.callback(holder.kill)
        holder.wait_for("up")
        self.link, host, pid = f"v{number}", f"10.77.0.{number + 2}", holder.popen.pid
        shell(f"ip link add {self.link} type veth peer name eth0 netns {pid}")
        shell(f"ip link set {self.link} master farm up")
        shell(f"nsenter -t {pid} -n sh -c 'ip addr add {host}/24 dev eth0; ip link set eth0 up'")
        flags = "--tracker", f"{TRACKER}:9190", "--key", KEYS[number % len(KEYS)], "--host", host
        command = ["nsenter", "-t", pid, "-n", "-m", *DEVICES, "serve", *flags]
        self.server, self.busy = Process(command, folder / f"server-{number}.log"), threading.Lock()
        stack.callback(self.server.kill)

    def suffer(self, fault, seconds):
        server, qdisc = self.server, f"tc qdisc {{}} dev {self.link} root"
        begin, end = {
            "kill": (server.kill, server.start),
            "freeze": (
                lambda: server.signal(signal.SIGSTOP),
                lambda: server.signal(signal.SIGCONT),
            ),
            "partition": (
                lambda: shell(f"ip link set {self.link} nomaster"),
                lambda: shell(f"ip link set {self.link} master farm"),
            ),
            "delay": (
                lambda: (
                    shell(f"{qdisc.format('add')} netem delay 80ms 40ms loss 1%", check=False)
                    or shell(f"{qdisc.format('add')} tbf rate 400kbit burst 4kb latency 400ms")
                ),
                lambda: shell(qdisc.format("del")),
            ),
        }[fault]
        begin()
        time.sleep(seconds)
        end()
        self.busy.release()


def count_trials(store):
    if not store.exists():
        return Counter()
    with closing(connect(store, timeout=60)) as db:
        if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
            return Counter()
        return Counter(dict(db.execute("SELECT status, count(*) FROM trials GROUP BY status")))


def soak(folder, trials, servers):
    os.environ["XDG_CONFIG_HOME"] = str(folder.absolute())  # for the farm's secret
    shell(f"ip link set lo up; ip link add farm type bridge; ip addr add {TRACKER}/24 dev farm")
    shell("ip link set farm up")
    count, store, draw = -(-trials // EACH // len(KEYS)), folder / "trials.db", random.Random(0)
    specs = [f"matmul:M={48 + n},N=96,K=200" for n in range(count)]
    with ExitStack() as stack:
        tracker = Process([*DEVICES, "tracker", "--host", TRACKER], folder / "tracker.log")
        stack.callback(tracker.kill)
        boards = [Board(number, folder, stack) for number in range(servers)]
        for board in boards:
            board.server.wait_for("listed as")
        flags = [f"--tracker={TRACKER}:9190", *(f"--key={key}" for key in KEYS), f"--trials={EACH}"]
        flags += ["--wait=600", "--policy=random", "--json", f"--out={folder}"]
        tuner = Process(
            [sys.executable, "-m", "rlens_tvm.tune", *specs, *flags], folder / "tune.log"
        )
        stack.callback(tuner.kill)
        faults, memory, pauses, injuries = Counter(), [], [], []
        began = changed = time.monotonic()
        while tuner.popen.poll() is None:
            done, now = count_trials(store).total(), time.monotonic()
            if not memory or done > memory[-1][0]:
                memory.append((done, psutil.Process(tuner.popen.pid).memory_info().rss >> 20))
                pauses, changed = [*pauses, now - changed], now
            assert now - changed < HANG_SECONDS, "it hangs"
            fault = draw.choice(["kill", "freeze", "partition", "delay"] * 4 + ["tracker"])
            if done and fault == "tracker":
                tracker.kill()
                tracker.start()
                faults[fault] += 1
            elif done and (board := draw.choice(boards)).busy.acquire(blocking=False):
                injuries.append(
                    threading.Thread(target=board.suffer, args=(fault, draw.uniform(1, 20)))
                )
                injuries[-1].start()
                faults[fault] += 1
            time.sleep(4)
        seconds = time.monotonic() - began
        for injury in injuries:
            injury.join()
    lines = tuner.log.read_text().splitlines()
    rows, statuses = [json.loads(line) for line in lines if line[:1] == "{"], count_trials(store)
    tenths = [[mb for done, mb in memory if done * 10 // statuses.total() == n] for n in range(10)]
    megabytes = [statistics.median(tenth) for tenth in tenths if tenth]
    figures = {"seconds": round(seconds), "trials": statuses, "faults": faults}
    print(json.dumps(figures | {"longest_pause": round(max(pauses[1:])), "megabytes": megabytes}))
    assert [row["status"] for row in rows] == ["ok"] * count * len(KEYS), lines[-3:]
    assert statuses["timed"] + statuses["tie"] == statuses.total() == EACH * len(rows)
    assert megabytes[-1] < MOST_GROWTH * megabytes[len(megabytes) // 5]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--servers", type=int, default=8)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.inside:
        os.execvp("unshare", ["unshare", "-Urn", sys.executable, *sys.argv, "--inside"])
    given.folder.mkdir(parents=True)
    soak(given.folder.absolute(), given.trials, given.servers)
