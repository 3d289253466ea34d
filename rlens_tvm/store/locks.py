"""Keeps two tuners of one store from running the same search at once.

The second waits, and then goes on from the trials of the first, if any are left to do.
"""

import fcntl
import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def only_tuner(
    store: Path, title: str, settings: object, pause: Callable[[], None]
) -> Iterator[None]:
    """The lock is a file beside the store. The system frees it however its holder ends."""
    name = hashlib.sha256(f"{store.resolve().name} {title} {settings}".encode()).hexdigest()[:16]
    path, is_said = store.resolve().with_name(f".rlens-{name}.lock"), False
    while True:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not is_said:
                    logging.getLogger(__name__).warning("waiting for another tuner's %s", title)
                is_said = True
            else:
                if os.fstat(file.fileno()).st_nlink:  # or else its last holder has just removed it
                    try:
                        yield
                    finally:
                        path.unlink(missing_ok=True)
                    return
        pause()
