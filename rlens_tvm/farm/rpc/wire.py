"""TCP with a deadline on every step. TVM's own client has calls that no timeout reaches."""

import contextlib
import select
import socket
import struct
import time
from dataclasses import dataclass, field

from rlens_tvm.ir.spec import whole_number
from rlens_tvm.support.errors import InputError, quote

MAX_MESSAGE = 16 << 20


@dataclass(frozen=True, order=True)
class Address:
    host: str
    port: int
    # What we and a server there must prove to each other. With None it may be open, and if it is
    # not, we prove the user's own.
    secret: bytes | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str, secret: bytes | None = None) -> Address:
    host, _, port = text.strip().rpartition(":")
    if not host.strip("[] "):
        raise InputError(f"--tracker takes HOST:PORT, not {quote(text)}")
    number = whole_number("the tracker's port", port.strip(), high=65535)
    return Address(host.strip("[] "), number, secret)


class Wire:
    """Whatever goes wrong with the peer is an OSError."""

    def __init__(self, address: Address, seconds: float) -> None:
        try:
            self._socket = socket.create_connection((address.host, address.port), seconds)
        except UnicodeError:
            raise ConnectionError("that is no host name") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.allow(seconds)

    def allow(self, seconds: float) -> None:
        """Sets the deadline for all that is sent and received from now on."""
        self._seconds, self._deadline = seconds, time.monotonic() + seconds

    def send(self, data: bytes) -> None:
        self._socket.settimeout(self._left())
        self._socket.sendall(data)

    def receive(self, size: int) -> bytes:
        if not 0 <= size <= MAX_MESSAGE:
            raise ConnectionError("it does not speak TVM's protocol")
        received = bytearray()
        while len(received) < size:
            if not self.is_readable(self._left()):
                raise TimeoutError(f"no answer in {self._seconds:.3g} s")
            if not (chunk := self._socket.recv(size - len(received))):
                raise ConnectionError("the connection was closed")
            received += chunk
        return bytes(received)

    def receive_number(self, form: str = "<i") -> int:
        return int(struct.unpack(form, self.receive(struct.calcsize(form)))[0])

    def is_readable(self, seconds: float) -> bool:
        waiter = select.poll()
        waiter.register(self._socket, select.POLLIN)
        return bool(waiter.poll(seconds * 1000))

    def close(self, linger: float = 0.0) -> None:
        """Closing over unread data resets the connection, and that ends a stock server for good."""
        self.allow(linger)
        with self._socket, contextlib.suppress(OSError, ValueError):
            self._socket.shutdown(socket.SHUT_WR)
            while time.monotonic() < self._deadline + 0.1:
                self.receive(1)

    def _left(self) -> float:
        return max(1e-3, self._deadline - time.monotonic())
