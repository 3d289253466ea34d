"""One device, held through a TVM RPC tracker, with our harness loaded on it."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rlens_tvm.farm import binaries
from rlens_tvm.farm.probe import read_device
from rlens_tvm.farm.request import PROBE, Request, Status
from rlens_tvm.farm.rpc import session
from rlens_tvm.farm.rpc.secret import SecretError
from rlens_tvm.farm.rpc.session import Module, OtherRuntime, RemoteError, Session, StaleGrant
from rlens_tvm.farm.rpc.tracker import Grant
from rlens_tvm.farm.rpc.wire import Address
from rlens_tvm.ir.target import host_first_architectures
from rlens_tvm.support.errors import FarmError, cause, quote
from rlens_tvm.support.process import Message

# A stock server frees itself of a client that lost power only by the session's own time limit.
HOLD_SECONDS = 300.0
KEPT_FILES = 64
_POLL_SECONDS = 0.5  # CALL_SECONDS in native/harness/entry.c


class DeviceError(FarmError):
    def __init__(self, address: Address, message: str) -> None:
        super().__init__(message)
        self.address = address


class Stale(DeviceError):
    """No fault of the device's: the tracker has a newer key for it."""


class LostRunning(DeviceError):
    """The device went while it ran a kernel, so the kernel may be the cause."""


class Answer(NamedTuple):
    status: int
    reply: Message  # empty unless the status is 0
    seconds: float  # that the device spent on it
    disturbance: str  # what made its times unfit, if anything did
    address: Address
    throttled: str = ""  # the file that says so, if it still is


class Lease:
    """Raises DeviceError, and is then of no more use. No request may run for over `longest` s."""

    def __init__(self, key: str, grant: Grant, longest: float) -> None:
        self.address, self.began, self.cancelled = grant.address, time.monotonic(), False
        self._name = f"{quote(key)} at {grant.address}"
        self._uploaded: dict[str, None] = {}  # the least recently used first
        self._session = self._connect(grant, HOLD_SECONDS + longest + 6 * session.ANSWER_SECONDS)
        try:
            with self._guard():
                self._harness = self._load_harness()
            answer = self.invoke(PROBE)
            if answer.status:
                raise self._error(f"failed the probe with status {answer.status}")
            self.device = read_device(answer.reply, key, grant.address)
        except BaseException:
            self.close()
            raise

    def invoke(self, request: Request) -> Answer:
        with self._guard():
            self._upload(request.libraries)
            self._session.ping()  # a device that is gone already must not count against the kernel
        with self._guard(LostRunning):
            deadline = time.monotonic() + request.seconds + session.ANSWER_SECONDS
            text = self._session.call(self._harness, request.content)
            while text is None:
                if self.cancelled or time.monotonic() > deadline:
                    raise TimeoutError("its kernel could not be stopped")
                text = self._session.call(self._harness)
            answer = json.loads(text)
            if answer["status"] == Status.KILLED:
                raise OSError("its kernel was killed, perhaps for want of memory")
        if answer["status"] == Status.GPU_LOST:
            raise self._error("lost its GPU: the driver gives errors that no kernel explains")
        if answer["status"] == Status.GPU_TAKEN:
            raise self._error("cannot use its GPU: its compute mode keeps it for another process")
        reply = answer["reply"][0] if answer["reply"] else {}
        disturbance = answer["changed"] and f"throttled or changed power mode ({answer['changed']})"
        if reply.get("changed"):
            disturbance = disturbance or f"changed a clock rate ({reply['changed']})"
        return Answer(
            answer["status"],
            reply,
            answer["microseconds"] / 1e6,
            "stood still for a while" if answer["stalled"] else disturbance,
            self.address,
            answer["throttled"],
        )

    def keep_alive(self) -> None:
        """A server gives up on a client that is silent for long."""
        if self.cancelled:
            raise self._error("is no longer wanted", Stale)
        with self._guard():
            self._session.ping()

    def close(self) -> None:
        self._session.close(linger=2 * _POLL_SECONDS)

    def _connect(self, grant: Grant, seconds: float) -> Session:
        try:
            return Session(grant, seconds)
        except StaleGrant as error:
            raise self._error(f"turned us away: {error}", Stale) from None
        except (SecretError, OtherRuntime) as error:
            raise self._error(str(error)) from None
        except OSError as error:
            raise self._error(
                f"is listed but cannot be reached: {cause(error)}; check the server's --host and "
                "--advertise, and that any tunnel or firewall carries this port"
            ) from None

    def _load_harness(self) -> int:
        refusals = []
        for arch in host_first_architectures():
            library = binaries.harness_library(arch)
            name = f"harness-{hashlib.sha256(library).hexdigest()[:16]}.so"
            self._session.call("tvm.rpc.server.upload", name, library)
            try:
                module = Module(self._session.call("tvm.rpc.server.load_module", name))
            except RemoteError as error:
                refusals.append(str(error.args[0]))
                continue
            getter = "tvm.rpc.server.ModuleGetFunction"
            return int(self._session.call(getter, module, "rlens_harness", False))
        if any("wrong ELF class" in refusal for refusal in refusals):
            raise self._error(
                "has a 32-bit userland, which cannot load 64-bit code even on a 64-bit kernel; "
                "install the 64-bit edition of its operating system"
            )
        # A loader says "No such file" of another architecture's library, which explains nothing.
        refusal = min(refusals, key=lambda text: "No such file" in text)
        raise self._error(f"cannot load the harness, which needs x86-64 or AArch64: {refusal}")

    def _upload(self, libraries: dict[str, bytes]) -> None:
        for name, library in libraries.items():
            if self._uploaded.pop(name, "absent"):
                self._session.call("tvm.rpc.server.upload", name, library)
            self._uploaded[name] = None
        while len(self._uploaded) > KEPT_FILES:
            del self._uploaded[oldest := next(iter(self._uploaded))]
            self._session.call("tvm.rpc.server.remove", oldest)

    @contextmanager
    def _guard(self, kind: type[DeviceError] = DeviceError) -> Iterator[None]:
        try:
            yield
        except OtherRuntime as error:
            raise self._error(str(error)) from None
        except (OSError, ValueError) as error:
            self._session.close()
            raise self._error(f"was lost: {cause(error)}", kind) from None

    def _error(self, text: str, kind: type[DeviceError] = DeviceError) -> DeviceError:
        return kind(self.address, f"{self._name} {text}")
