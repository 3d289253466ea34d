"""Keeps all other work of a run off the cores on which a kernel is being timed.

Work claims its cores, and waits for each earlier claim that it would disturb or be disturbed by.
"""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rlens_tvm.farm.probe import this_machine
from rlens_tvm.ir.target import Device

_PATIENCE_SECONDS = 0.5


@dataclass(eq=False)
class _Claim:
    machine: str
    cores: frozenset[int]
    is_timed: bool
    key: str | None = None  # a key's servers run together, and a note says if they share cores

    def clashes(self, other: "_Claim") -> bool:
        meet = self.machine == other.machine and not self.cores.isdisjoint(other.cores)
        return (
            meet and (self.is_timed or other.is_timed) and not (self.key and self.key == other.key)
        )


@contextmanager
def _kept_to(cores: Collection[int]) -> Iterator[None]:
    """Linux applies this to one thread, and to those and the processes that it starts."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class Turns:
    def __init__(self) -> None:
        self._changed, self._claims = threading.Condition(), list[_Claim]()
        self._thread = threading.local()
        self._all = self.work_cores = frozenset(os.sched_getaffinity(0))

    def leave(self, cores: Collection[int]) -> None:
        """Gives those cores of this machine to its servers, if that leaves any."""
        self.work_cores = self._all.difference(cores) or self._all

    @contextmanager
    def working(self) -> Iterator[None]:
        """For a thread that proposes and compiles. It must be `resting` whenever it waits."""
        self._thread.claim = claim = _Claim(this_machine(), self.work_cores, False)
        try:
            with _kept_to(claim.cores), self._held(claim):
                yield
        finally:
            self._thread.claim = None

    @contextmanager
    def resting(self) -> Iterator[None]:
        """An error ends it at once, without waiting for a turn."""
        if claim := getattr(self._thread, "claim", None):
            self._thread.claim = None
            self._release(claim)
        try:
            yield
        finally:
            self._thread.claim = claim
        if claim:
            self._acquire(claim)

    @contextmanager
    def timing_here(self) -> Iterator[None]:
        """For a comparison with libraries."""
        with (
            self.resting(),
            _kept_to(self._all),
            self._held(_Claim(this_machine(), self._all, True)),
        ):
            yield

    @contextmanager
    def on(self, device: Device, is_timed: bool, meanwhile: Callable[[], None]) -> Iterator[None]:
        claim = _Claim(device.machine, frozenset(device.core_ids), is_timed, device.key)
        with self._held(claim, meanwhile):
            yield

    @contextmanager
    def _held(self, claim: _Claim, meanwhile: Callable[[], object] = int) -> Iterator[None]:
        try:
            self._acquire(claim, meanwhile)
            yield
        finally:
            self._release(claim)

    def _acquire(self, claim: _Claim, meanwhile: Callable[[], object] = int) -> None:
        def is_due() -> bool:
            return not any(map(claim.clashes, self._claims[: self._claims.index(claim)]))

        with self._changed:
            self._claims.append(claim)
        while True:
            with self._changed:
                if self._changed.wait_for(is_due, _PATIENCE_SECONDS):
                    return
            meanwhile()

    def _release(self, claim: _Claim) -> None:
        with self._changed:
            if claim in self._claims:
                self._claims.remove(claim)
                self._changed.notify_all()
