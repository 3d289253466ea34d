"""Runs TVM's tracker on a socket of ours, which gets exactly the address that was asked for."""

import asyncio
import secrets
import socket
from collections.abc import Callable

from rlens_tvm.farm.wire import cause
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.process import hide_tvms_extras

LOOPBACK = "127.0.0.1"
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


def run_tracker(listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serves for ever. The process can no longer import torch."""
    hide_tvms_extras()
    from tvm.rpc.tracker import TrackerServerHandler

    asyncio.set_event_loop(asyncio.new_event_loop())
    tracker = TrackerServerHandler(listener, secrets.token_hex())
    on_ready()
    tracker.run()
