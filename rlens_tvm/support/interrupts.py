"""Ctrl-C at the right moments."""

import asyncio
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def _handling(handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # signals reach only the main thread
        return
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends, for steps such as imports that cannot be redone."""
    caught = []
    with _handling(lambda *_: caught.append(True)):
        yield
    if caught:
        signal.raise_signal(signal.SIGINT)


@contextmanager
def interruptible() -> Iterator[None]:
    """Lets Ctrl-C through under `asyncio.run`, whose own handler would wait for us to return."""
    try:
        asyncio.get_running_loop()
        handler: Any = signal.default_int_handler
    except RuntimeError:
        handler = signal.getsignal(signal.SIGINT)
    with _handling(handler):
        yield
