"""A tracker and servers on loopback, for as long as one command needs them."""

import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from rlens_tvm.farm import hosting, programs
from rlens_tvm.farm.threads import in_background
from rlens_tvm.farm.wire import Address
from rlens_tvm.support.errors import FarmError
from rlens_tvm.support.process import Message, Worker, WorkerError, serve

KEY = "local"


@contextmanager
def local_farm(servers: int = 1) -> Iterator[Address]:
    with closing(Worker.for_module("the local tracker", "rlens_tvm.farm.loopback")) as helper:
        try:
            port = helper.call({"servers": servers}, 10)["port"]
        except WorkerError as error:
            raise FarmError(str(error)) from None
        yield Address(hosting.LOOPBACK, port)


def _set_up() -> Callable[[Message], Message]:
    listener, ready = hosting.listen(hosting.LOOPBACK, 0), threading.Event()
    running = in_background(partial(hosting.run_tracker, listener, ready.set))
    while not ready.wait(0.1):
        if running.done():
            running.result()
    tracker = Address(*listener.getsockname())
    command = [
        str(programs.server_program()),
        "--tracker",
        str(tracker),
        "--key",
        KEY,
        "--port",
        "0",
    ]

    def start(request: Message) -> Message:
        for _ in range(request["servers"]):
            subprocess.Popen(command, stdin=subprocess.DEVNULL, env=programs.server_environment())
        return {"port": tracker.port}

    return start


if __name__ == "__main__":
    serve(_set_up)
