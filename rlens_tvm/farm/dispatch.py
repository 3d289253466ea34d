"""Keeps every device of a pool at work while the caller prepares what comes next."""

from collections.abc import Callable, Iterator
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from typing import TypeVar

from rlens_tvm.farm.pool import Pool
from rlens_tvm.farm.threads import in_background

Tag = TypeVar("Tag")
Outcome = TypeVar("Outcome")


def dispatch(
    pool: Pool,
    prepare: Callable[[], tuple[Tag, Callable[[], Outcome]] | None],
    *,
    alternate: bool = False,
    ahead: int = 1,
) -> Iterator[tuple[Tag, Outcome]]:
    """Yields each measurement once, as it ends. `prepare` runs in this thread, and gives None when
    it has nothing for now. It keeps `ahead` of the devices by that many, unless it must
    `alternate` with them, and never run while anything is being measured.
    """
    running: dict[Future[Outcome], Tag] = {}
    spare = 0 if alternate else ahead
    while True:
        ready: list[tuple[Tag, Callable[[], Outcome]]] = []
        while len(running) + len(ready) < pool.width + spare and (work := prepare()):
            if alternate:
                ready.append(work)
            else:
                running[in_background(work[1])] = work[0]
        running |= {in_background(measure): tag for tag, measure in ready}
        if not running:
            return
        with pool.turns.resting():
            done = wait(running, return_when=ALL_COMPLETED if alternate else FIRST_COMPLETED).done
        # What did finish is worth keeping, even if something else has failed.
        for future in sorted(filter(done.__contains__, running), key=lambda f: bool(f.exception())):
            yield running.pop(future), future.result()
