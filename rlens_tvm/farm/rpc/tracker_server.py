"""Runs TVM's tracker on a socket of ours, which gets exactly the address that was asked for."""

import asyncio
import hmac
import secrets
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from rlens_tvm.farm.rpc.secret import ACCEPTED, CHALLENGE, REFUSED, SIZE, TRACKER, proofs
from rlens_tvm.support.errors import InputError, cause, quote
from rlens_tvm.support.process import hide_tvms_extras

LOOPBACK = "127.0.0.1"
_GREETING_SECONDS = 5.0
# Accepted connections inherit these, so a board that loses power is off the list in 30 s.
_TCP = {
    socket.TCP_NODELAY: 1,
    socket.TCP_KEEPIDLE: 15,
    socket.TCP_KEEPINTVL: 5,
    socket.TCP_KEEPCNT: 3,
    socket.TCP_USER_TIMEOUT: 30_000,
}


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=128)
    except (OSError, UnicodeError) as error:
        problem = cause(error).partition(" (while")[0]
        raise InputError(f"cannot listen on {quote(host)}, port {port}: {problem}") from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _TCP.items():
        listener.setsockopt(socket.IPPROTO_TCP, option, value)
    return listener


async def _knows(secret: bytes, connection: socket.socket) -> bool:
    loop, ours = asyncio.get_running_loop(), secrets.token_bytes(SIZE)

    async def receive(size: int) -> bytes:
        data = b""
        while len(data) < size and (more := await loop.sock_recv(connection, size - len(data))):
            data += more
        return data

    connection.setblocking(False)
    with suppress(OSError):
        async with asyncio.timeout(_GREETING_SECONDS):
            await receive(4)  # TVM's greeting, which it will send again
            await loop.sock_sendall(connection, struct.pack("<i", CHALLENGE) + ours)
            expected, proof = proofs(secret, ours + await receive(SIZE), TRACKER)
            knows = hmac.compare_digest(await receive(SIZE), expected)
            verdict = struct.pack("<i", ACCEPTED) + proof if knows else struct.pack("<i", REFUSED)
            await loop.sock_sendall(connection, verdict)
            return knows
    return False


def run_tracker(
    listener: socket.socket, on_ready: Callable[[], None], secret: bytes | None
) -> None:
    """Serves for ever, and with no secret serves anyone. The process can no longer import torch."""
    hide_tvms_extras()
    from tvm.rpc.tracker import TCPEventHandler, TrackerServerHandler

    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    tracker, greetings = TrackerServerHandler(listener, secrets.token_hex()), set[object]()

    async def admit(secret: bytes, connection: socket.socket, address: object) -> None:
        if await _knows(secret, connection):
            TCPEventHandler(tracker, connection, address)
        else:
            connection.close()

    def accept(secret: bytes) -> None:
        with suppress(OSError):
            greetings.add(task := loop.create_task(admit(secret, *listener.accept())))
            task.add_done_callback(greetings.discard)

    if secret:  # in place of TVM's own reader, which takes anyone
        loop.add_reader(listener.fileno(), accept, secret)
    on_ready()
    tracker.run()
