"""Threads that never hold up an exit, as an executor's would while a device is frozen."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def side_by_side(streams: Sequence[Iterator[T]], interrupt: Callable[[], None]) -> Iterator[T]:
    """Runs each in a thread, and yields what they give as if they had run one after another.

    On Ctrl-C they are told to `interrupt`, and their last items still come before it is raised.
    """
    if len(streams) == 1:
        yield from streams[0]
        return

    def drain(stream: Iterator[T], queue: SimpleQueue[tuple[T] | None]) -> None:
        try:
            for item in stream:
                queue.put((item,))
        finally:
            queue.put(None)

    queues, is_interrupted = [SimpleQueue[tuple[T] | None]() for _ in streams], False
    futures = [in_background(partial(drain, *pair)) for pair in zip(streams, queues, strict=True)]
    try:
        for queue, future in zip(queues, futures, strict=True):
            while True:
                try:
                    if not (boxed := queue.get(timeout=0.5)):
                        break
                except Empty:  # a signal that another thread took would not end the wait
                    continue
                except KeyboardInterrupt:
                    if is_interrupted:
                        raise
                    is_interrupted = True
                    interrupt()
                else:
                    yield boxed[0]
            if not isinstance(future.exception(), KeyboardInterrupt):
                future.result()
    finally:
        if not all(future.done() for future in futures):
            interrupt()
            wait(futures, timeout=5)
    if is_interrupted:
        raise KeyboardInterrupt
