"""A tracker and servers on loopback, for as long as one command needs them.

They have a secret of their own, which travels only through pipes, so no other user can join in.
"""

import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from subprocess import PIPE, Popen

from rlens_tvm.farm import binaries
from rlens_tvm.farm.rpc import tracker_server
from rlens_tvm.farm.rpc.wire import Address
from rlens_tvm.farm.threads import in_background
from rlens_tvm.support.errors import FarmError, WorkerError
from rlens_tvm.support.process import START_SECONDS, Message, Worker, serve

KEY = "local"


@contextmanager
def local_farm(servers: int = 1, keys: Sequence[str] = (KEY,)) -> Iterator[Address]:
    """With that many servers under each key."""
    secret = secrets.token_hex()
    with closing(Worker.for_module("the local tracker", "rlens_tvm.farm.loopback")) as helper:
        try:
            port = helper.call({"keys": [*keys] * servers, "secret": secret}, START_SECONDS)["port"]
        except WorkerError as error:
            raise FarmError(str(error)) from None
        yield Address(tracker_server.LOOPBACK, port, secret.encode())


def _start(request: Message) -> Message:
    listener, ready = tracker_server.listen(tracker_server.LOOPBACK, 0), threading.Event()
    secret = request["secret"].encode()
    running = in_background(partial(tracker_server.run_tracker, listener, ready.set, secret))
    while not ready.wait(0.1):
        if running.done():
            running.result()
    tracker, environment = Address(*listener.getsockname()), binaries.server_environment()
    command = binaries.server_program(), f"--tracker={tracker}", "--port=0", "--secret-file=-"
    for key in request["keys"]:
        server = Popen([*command, f"--key={key}"], stdin=PIPE, env=environment)
        assert server.stdin
        with server.stdin:
            server.stdin.write(secret)
    return {"port": tracker.port}


if __name__ == "__main__":
    serve(lambda: _start)
