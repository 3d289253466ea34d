"""Helper processes that answer one JSON request a line, and can be killed at any moment.

TVM and LLVM both have calls that no timeout reaches, so they never run in the user's process.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rlens_tvm.support.errors import WorkerError, WorkerTimeout
from rlens_tvm.support.interrupts import uninterrupted

Message = dict[str, Any]
START_SECONDS = 120.0


class Worker:
    """The parent's side. A helper greets with one line, and then answers each line with one."""

    def __init__(self, name: str, command: Sequence[str]) -> None:
        self._name = name
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self._greeting: Message | None = None
        self._folder: Path | None = None

    @classmethod
    def for_module(cls, name: str, module: str) -> "Worker":
        # A fresh interpreter, unlike multiprocessing, needs no main guard in the user's script.
        return cls(name, [sys.executable, "-P", "-m", module])

    @uninterrupted()
    def start(self) -> None:
        """Launches the helper without waiting for it, so that several can load at once."""
        if self._process is not None:
            return
        self._folder = Path(tempfile.mkdtemp(prefix="rlens-"))
        with (self._folder / "stderr").open("wb") as log:
            self._process = subprocess.Popen(
                self._command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, "TMPDIR": str(self._folder), "PYTHONPATH": python_path()},
                # Ctrl-C reaches only us, and one signal ends the helper with all its children.
                start_new_session=True,
            )
        assert self._process.stdin is not None
        os.set_blocking(self._process.stdin.fileno(), False)

    def greeting(self) -> Message:
        self.start()
        if self._greeting is None:
            self._greeting = self._exchange(b"", START_SECONDS)
        return self._greeting

    def call(self, request: Message, timeout: float) -> Message:
        self.greeting()
        assert self._process is not None
        with contextlib.suppress(ProcessLookupError):  # it works for this thread, on its cores
            os.sched_setaffinity(self._process.pid, os.sched_getaffinity(0))
        reply = self._exchange(json.dumps(request).encode() + b"\n", timeout)
        if "error" in reply:
            raise WorkerError(reply["error"])
        return reply

    @uninterrupted()
    def close(self) -> None:
        if self._process is not None:
            with self._process, contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._process = self._greeting = self._folder = None

    def _exchange(self, line: bytes, timeout: float) -> Message:
        try:
            reply: Message = json.loads(self._transfer(memoryview(line), timeout))
        except BaseException:
            # After an interrupt the next line would answer the wrong request.
            self.close()
            raise
        return reply

    def _transfer(self, unsent: memoryview, timeout: float) -> bytes:
        process: Any = self._process
        to_helper, from_helper = process.stdin.fileno(), process.stdout.fileno()
        deadline = time.monotonic() + timeout
        received = bytearray()
        while not received.endswith(b"\n"):
            pipes = select.poll()
            pipes.register(from_helper, select.POLLIN)
            if unsent:
                pipes.register(to_helper, select.POLLOUT)
            ready = dict(pipes.poll(max(0.0, deadline - time.monotonic()) * 1000))
            if not ready:
                raise WorkerTimeout(f"{self._name} gave no answer in {timeout:g} s")
            if from_helper in ready:
                if not (chunk := os.read(from_helper, 1 << 20)):
                    raise self._death()
                received += chunk
            else:
                with contextlib.suppress(BrokenPipeError):  # the next read reports it
                    unsent = unsent[os.write(to_helper, unsent) :]
        return bytes(received)

    def _death(self) -> WorkerError:
        assert self._folder is not None
        said = (self._folder / "stderr").read_text(errors="replace").strip().splitlines()
        return WorkerError(f"{self._name} died" + (f": {said[-1]}" if said else ""))


class Workers:
    """Helpers of one kind, for any number of threads. Another starts only when all are busy.

    `slots` bounds how many work at once, and may be shared with other kinds.
    """

    def __init__(self, make: Callable[[], Worker], slots: threading.Semaphore) -> None:
        self._make, self._slots = make, slots
        self._all, self._idle = list[Worker](), list[Worker]()

    @contextlib.contextmanager
    def one(self) -> Iterator[Worker]:
        with self._slots:
            try:
                worker = self._idle.pop()
            except IndexError:
                self._all.append(worker := self._make())
            try:
                yield worker
            finally:
                self._idle.append(worker)

    def call(self, request: Message, timeout: float) -> Message:
        with self.one() as worker:
            return worker.call(request, timeout)

    def close(self) -> None:
        for worker in self._all:
            worker.close()


def python_path() -> str:
    """Lets a helper import the copy of this package that we run, installed or not."""
    home = Path(__file__).parents[2]
    installed = home == Path(sysconfig.get_path("platlib"))
    entries = [os.environ.get("PYTHONPATH", ""), "" if installed else str(home)]
    return os.pathsep.join(filter(None, entries))


def serve(set_up: Callable[[], Callable[[Message], Message]]) -> None:
    """A Python helper's side. `set_up` does the slow imports and returns the request handler."""
    # Not sys.stdin: a child that TVM's server forks closes that, and would wait for our lock on it.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print
    threading.Thread(target=_follow_parent, args=(replies.fileno(),), daemon=True).start()
    handle = set_up()
    print("{}", file=replies)
    for line in requests:
        try:
            reply = handle(json.loads(line))
        except Exception as error:
            said = str(error).strip().splitlines()
            reply = {"error": said[-1] if said else type(error).__name__}
        print(json.dumps(reply), file=replies)
    _follow_parent(replies.fileno())


def _follow_parent(replies: int) -> None:
    """Waits until nobody reads our replies, however the parent ended, and leaves nothing behind."""
    pipe = select.poll()
    pipe.register(replies, 0)
    pipe.poll()
    folder = Path(os.environ["TMPDIR"])
    if folder.name.startswith("rlens-"):
        shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


def hide_tvms_extras() -> None:
    """TVM imports these when it can, and each may double the time that a helper needs."""
    for name in ("torch", "ml_dtypes"):
        sys.modules[name] = None  # type: ignore[assignment]
