"""Real tracker and server processes on loopback, and ways to harm them."""

import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple
from functools import cache

from support import ROOT, wait_until

from rlens_tvm.backends.linker import binary_from_c, compile_c, link
from rlens_tvm.farm import binaries
from rlens_tvm.farm.harness import Harness
from rlens_tvm.farm.pool import Pool
from rlens_tvm.farm.rpc.tracker import Listing, Tracker
from rlens_tvm.farm.rpc.wire import Address
from rlens_tvm.ops.operators import parse_workload

DEVICES = [sys.executable, "-m", "rlens_tvm.devices"]
ARCH = os.uname().machine
HOST = "127.0.0.1"
SPEC = "matmul:M=16,N=16,K=16"
# `python -m tvm.exec.rpc_server`, in which nothing of ours can be imported. TVM would load torch.
STOCK = """import runpy, sys
sys.modules["rlens_tvm"] = sys.modules["torch"] = None
runpy.run_module("tvm.exec.rpc_{}", run_name="__main__")"""


class Process:
    """It leads a process group, so a signal reaches all of it as a power cut would."""

    def __init__(self, command, log, environment=None):
        self.command, self.log, self.environment = command, log, environment
        self.start()

    def start(self):
        with self.log.open("w") as log:
            self.popen = subprocess.Popen(
                list(map(str, self.command)),
                stdout=log,
                stderr=log,
                cwd=self.log.parent,
                env={**os.environ, "TMPDIR": str(self.log.parent), **(self.environment or {})},
                start_new_session=True,
            )

    def wait_for(self, pattern):
        wait_until(
            lambda: re.search(pattern, self.log.read_text()) or self.popen.poll() is not None
        )
        found = re.search(pattern, self.log.read_text())
        assert found, self.log.read_text()
        return found

    @property
    def address(self):
        return Address(HOST, int(self.wait_for(r"ing on [\d.]+:(\d+)\n")[1]))

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def kill(self):
        if self.popen.returncode is None:
            self.signal(signal.SIGKILL)
        self.popen.wait()


class Farm:
    def __init__(self, folder, *flags):
        self.folder, self.servers, self._pools = folder, [], []
        self.tracker = Process([*DEVICES, "tracker", *flags, "--port", 0], folder / "tracker.log")
        self.address = self.tracker.address
        self.tracker.command[-1] = self.address.port  # for a restart
        self.flags = ["--tracker", str(self.address)]

    def start(self, command, environment=None):
        self.servers.append(Process(command, self.folder / f"{len(self.servers)}.log", environment))
        return self.servers[-1]

    def serve(self, key, *flags, program=(*DEVICES, "serve"), environment=None):
        free = self.listing(key).free
        command = [*program, *self.flags, "--key", key, "--port", 0, *flags]
        server = self.start(command, environment)
        server.wait_for("listed as")
        wait_until(lambda: self.listing(key).free >= min(1, free))
        return server

    def serve_stock(self, key):
        command = [sys.executable, "-c", STOCK.format("server"), *self.flags, "--key", key]
        server = self.start([*command, "--host", HOST, "--port", 21000, "--port-end", 22000])
        wait_until(lambda: self.listing(key).free)
        return server

    def listing(self, key):
        with closing(Tracker(self.address)) as tracker:
            return tracker.listings().get(key, Listing({}))

    def pool(self, key, wait=30):
        self._pools.append(Pool(self.address, key, longest=60, wait=wait))
        return self._pools[-1]

    def harness(self, key, timeout=30, **options):
        return Harness(self.pool(key, **options), parse_workload(SPEC), 1, timeout)

    def options(self, key, out):
        """For `autotune`."""
        return {"tracker": str(self.address), "key": key, "out": out, "policy": "stock"}

    def restart_tracker(self):
        self.tracker.kill()
        self.tracker.start()
        assert self.tracker.address == self.address

    def reset(self):
        while self._pools:
            self._pools.pop().close()
        while self.servers:
            self.servers.pop().kill()
        if self.tracker.popen.poll() is not None:
            self.restart_tracker()
        with closing(Tracker(self.address)) as tracker:
            wait_until(lambda: not tracker.listings())

    def close(self):
        self.tracker.kill()


@cache
def kernel(body="", arch=ARCH):
    declarations = "int usleep(unsigned), kill(int, int), access(const char *, int), creat();"
    return binary_from_c(f"{declarations} {body};", arch)


def mock_harness(monkeypatch, *, before="", without=None, after=""):
    """Makes leases upload a harness with some of its C replaced."""
    native = ROOT / "rlens_tvm/native"
    files = [*sorted(native.glob("harness/*.c")), native / "pool.c", native / "memory.c"]
    includes = "".join(f'#include "{file}"\n' for file in files if file.name != without)
    source = f"#define _GNU_SOURCE\n{before}\n{includes}{after}"
    build = cache(lambda arch: link([compile_c(source, arch)]))
    monkeypatch.setattr(binaries, "harness_library", build)


# For `mock_harness`. In a request's process, time then moves by 10 µs at each reading, and by what
# `taking` adds. Harness and kernel both see libc's `optind`, which neither has another use for.
MOCK_CLOCK = """#include <time.h>
#include <unistd.h>
static pid_t server;
__attribute__((constructor)) static void remember(void) { server = getpid(); }
static int mock_clock(clockid_t which, struct timespec *t) {
  if (getpid() == server)
    return clock_gettime(which, t);
  optind += 10;
  return *t = (struct timespec){optind / 1000000, optind % 1000000 * 1000L}, 0;
}
#define clock_gettime mock_clock
"""


def taking(microseconds):
    return f'extern __attribute__((visibility("default"))) int optind; optind += {microseconds}'


def shared_library(path, source):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode(), check=True
    )
    return str(path)


@contextmanager
def listening(handle):
    """A port on which `handle` gets each connection, in a thread."""

    def answer(connection):
        with connection, suppress(OSError):
            handle(connection)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=answer, args=listener.accept()[:1], daemon=True).start()

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield Address(*listener.getsockname())
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def forwarding(destination):
    """A local port forward, as `ssh -L` makes. `destination` is asked at each connection."""

    def relay(near):
        with socket.create_connection(astuple(destination())[:2]) as far:
            peers = {near: far, far: near}
            while peers:
                for end in select.select(list(peers), [], [])[0]:
                    if data := end.recv(1 << 16):
                        peers[end].sendall(data)
                    else:
                        peers.pop(end).shutdown(socket.SHUT_WR)

    return listening(relay)


@contextmanager
def dead_port():
    with socket.socket() as ours:
        ours.bind((HOST, 0))
        yield Address(*ours.getsockname())
