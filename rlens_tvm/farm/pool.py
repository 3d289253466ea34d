"""All the devices of one kind under a key, as one thing that runs requests from any thread.

A thread of its own, the keeper, asks the tracker for devices while requests are waiting, and gives
back those that stand idle. One lock guards all state, and is never held across the network.
"""

import contextlib
import logging
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from rlens_tvm.farm import lease as leases
from rlens_tvm.farm.census import take_census
from rlens_tvm.farm.lease import Answer, DeviceError, Lease, LostRunning, Stale
from rlens_tvm.farm.request import Request
from rlens_tvm.farm.roster import Server
from rlens_tvm.farm.rpc.session import Session
from rlens_tvm.farm.rpc.tracker import Grant, Listing, Tracker, TrackerAway
from rlens_tvm.farm.rpc.wire import Address
from rlens_tvm.farm.threads import in_background
from rlens_tvm.farm.turns import Turns
from rlens_tvm.ir.target import Device
from rlens_tvm.support.errors import FarmError, quote

IDLE_SECONDS = 5.0
TURN_SECONDS = 10.0  # a lease's share while other clients queue for the key
GUILTY_DEVICES, GUILTY_LOSSES = 2, 3
_LOOK_SECONDS, _QUEUE_SECONDS = 1.0, 0.2
_log = logging.getLogger(__name__)


class KernelKills(Exception):
    """Too many devices were lost under one request for it to be chance."""


class Pool:
    def __init__(
        self,
        tracker: Address,
        key: str,
        *,
        longest: float,
        wait: float,
        cores: int = 1,
        on_gpu: bool = False,
        fits: Callable[[Device], bool] = lambda _: True,
        turns: Turns | None = None,
    ) -> None:
        """`wait` bounds any time without a device. If none `fits`, `device` does not."""
        self.key, self._events = key, Counter[str]()
        self.on_gpu, self.turns = on_gpu, turns or Turns()
        self.servers = defaultdict[Address, Server](Server)  # those that it has met
        self.starved_seconds = 0.0  # spent waiting with no device at all
        self._tracker, self._longest, self._wait = tracker, longest, wait
        self._changed, self._needed = threading.Condition(), threading.Event()
        self._idle: dict[Lease, float] = {}  # since when; the most recently used last
        self._busy: set[Lease] = set()
        self._opening = 0
        self._wanted_until = self._counted_until = 0.0
        self._trouble, self._closed, self._others_queue = "", False, False
        self._interrupted = False

        def will_do(device: Device) -> bool:
            return device.cores >= cores and fits(device)

        census = take_census(tracker, key, longest, wait, lambda lease: will_do(lease.device))
        self._listing = census.listing
        if not census.leases:
            busy = f"every {quote(key)} device was busy for {wait:g} s (--wait)"
            raise FarmError(str(census.errors[0]) if census.errors else busy)
        self.device = _choose([lease.device for lease in census.leases], will_do)
        self._cores = min(cores, self.device.cores)
        for error in census.errors:
            self._fail(error)
        for lease in census.leases:
            self._admit(lease)
        self._keeper = in_background(self._keep)

    @property
    def width(self) -> int:
        """How many requests it could run at once: one more than it holds, if more are listed."""
        with self._changed:
            return max(1, self.held, min(self.held + 1, self._usable))

    @property
    def cores_here(self) -> set[int]:
        """Those of this machine on which it times kernels."""
        with self._changed:
            devices = [self.device, *(lease.device for lease in (*self._idle, *self._busy))]
        return {core for device in devices if device.is_this_machine for core in device.core_ids}

    @property
    def shares_our_cores(self) -> bool:
        """Whether compiling now could take a core from a kernel that is being timed."""
        return not self.cores_here.isdisjoint(os.sched_getaffinity(0))

    def run(self, request: Request) -> Answer:
        """Moves on from a device that is lost. Raises FarmError when there is none to move to."""
        victims: list[Address] = []
        with self.turns.resting():
            while True:
                lease = self._take()
                try:
                    answer = self._invoke(lease, request)
                except DeviceError as error:
                    self._drop(lease)
                    self._fail(error)
                    victims += [error.address] * isinstance(error, LostRunning)
                    if len(set(victims)) >= GUILTY_DEVICES or len(victims) >= GUILTY_LOSSES:
                        raise self._blame(victims) from None
                except BaseException:
                    self._drop(lease)
                    raise
                else:
                    self._give_back(lease)
                    return answer

    def _invoke(self, lease: Lease, request: Request) -> Answer:
        server = self.servers[lease.address]
        try:
            with self.turns.on(lease.device, bool(request.timed), lease.keep_alive):
                server.doing = f"timing {request.timed}" if request.timed else "checking"
                answer = lease.invoke(request)
        finally:
            server.doing = ""
        if request.timed:
            server.count_timing()
        return answer

    def note(self, event: str) -> None:
        with self._changed:
            self._events[event] += 1
            if self._events[event] == 1 and not self._closed:
                _log.warning("%s", event)

    def take_notes(self) -> list[str]:
        """What has happened to the devices since the last call."""
        with self._changed:
            events, self._events = self._events, Counter()
        return [f"{event} ({n} times)" if n > 1 else event for event, n in events.items()]

    def interrupt(self) -> None:
        """Closes it, and passes Ctrl-C on to the threads that use it."""
        self._interrupted = True
        self.close()

    def require_open(self) -> None:
        if self._interrupted:
            raise KeyboardInterrupt
        if self._closed:
            raise FarmError(f"the run on {quote(self.key)} has ended")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            idle, self._idle = list(self._idle), {}
            for lease in self._busy:
                lease.cancelled = True
            self._changed.notify_all()
            self._needed.set()
        for lease in idle:
            lease.close()
        with self._changed:
            self._changed.wait_for(lambda: not self._busy, timeout=1.0)

    @property
    def held(self) -> int:
        return len(self._idle) + len(self._busy)

    @property
    def _usable(self) -> int:
        return len(self._listing.servers.keys() - self._set_aside)

    @property
    def _set_aside(self) -> set[Address]:
        return {address for address, server in self.servers.items() if server.is_set_aside}

    def _take(self) -> Lease:
        with self._changed:
            starved = 0.0
            while not self._idle:
                self.require_open()
                if self._keeper.done():
                    self._keeper.result()
                if starved > self._wait:
                    raise FarmError(
                        f"no {quote(self.key)} device for {self._wait:g} s (--wait): "
                        + (self._trouble or "all are busy")
                    )
                began, had_none = time.monotonic(), not self._busy
                self._wanted_until = began + 2 * _LOOK_SECONDS
                self._needed.set()
                self._changed.wait(_LOOK_SECONDS)
                now = time.monotonic()
                starved = starved + now - began if had_none else 0.0
                if had_none:
                    self.starved_seconds += now - max(began, self._counted_until)
                    self._counted_until = now
            lease, _ = self._idle.popitem()
            self._busy.add(lease)
            return lease

    def _give_back(self, lease: Lease) -> None:
        with self._changed:
            self.servers[lease.address].succeeded()
            self._trouble = ""
            if not self._closed and not self._has_had_its_turn(lease):
                self._busy.remove(lease)
                self._idle[lease] = time.monotonic()
                self._changed.notify_all()
                return
        self._drop(lease)

    def _has_had_its_turn(self, lease: Lease) -> bool:
        turn = TURN_SECONDS if self._others_queue else leases.HOLD_SECONDS
        return time.monotonic() - lease.began > turn

    def _drop(self, lease: Lease) -> None:
        lease.close()
        with self._changed:
            self._busy.remove(lease)
            self._changed.notify_all()

    def _fail(self, error: DeviceError) -> None:
        if isinstance(error, Stale) or self._closed:
            return
        with self._changed:
            self._trouble = str(error)
            self.note(self._trouble)
            if self.servers[error.address].failed():
                self.note(f"{quote(self.key)} at {error.address} keeps failing and was set aside")

    def _blame(self, victims: list[Address]) -> KernelKills:
        with self._changed:
            for address in victims:
                self.servers[address].acquit()
        count = len(set(victims))
        what = f"{count} devices" if count > 1 else f"the device {len(victims)} times"
        return KernelKills(f"it took down {what}")

    def _admit(self, lease: Lease) -> None:
        device = lease.device
        with self._changed:
            self.servers[lease.address].name = _label(device)
            other_gpu = self.on_gpu and device.gpu != self.device.gpu
            if device.kind != self.device.kind or device.cores < self._cores or other_gpu:
                self.servers[lease.address].leave_out()
                self.note(
                    f"{quote(self.key)} at {lease.address} was left out: it has {_label(device)}, "
                    f"and this run is for {_label(self.device)}; give each kind its own --key"
                )
            elif not self._closed:
                if any(other.device.shares_cores(device) for other in (*self._idle, *self._busy)):
                    self.note(f"servers of {quote(self.key)} share cores; give each its --cores")
                self._idle[lease] = time.monotonic()
                self._changed.notify_all()
                return
        lease.close()

    def _keep(self) -> None:
        tracker, queue = Tracker(self._tracker), Tracker(self._tracker)
        looked = time.monotonic()
        with contextlib.closing(tracker), contextlib.closing(queue):
            while not self._closed:
                self._needed.clear()
                self._hand_back_idle()
                try:
                    if time.monotonic() - looked > _LOOK_SECONDS:
                        looked = time.monotonic()
                        self._look(tracker.listings().get(self.key, Listing({})), queue.is_queued)
                    if self._wants_more():
                        self._open(queue.request(self.key, _QUEUE_SECONDS))
                        continue
                except TrackerAway as error:
                    self._trouble = str(error)
                    time.sleep(_QUEUE_SECONDS)
                queue.close()
                self._needed.wait(_LOOK_SECONDS)

    def _look(self, listing: Listing, we_queue: bool) -> None:
        with self._changed:
            self._listing, self._others_queue = listing, listing.waiting > we_queue

    def _wants_more(self) -> bool:
        with self._changed:
            there_are_more = self.held + self._opening < self._usable
            return there_are_more and time.monotonic() < self._wanted_until

    def _hand_back_idle(self) -> None:
        with self._changed:
            too_early = time.monotonic() - IDLE_SECONDS
            unused = [lease for lease, since in self._idle.items() if since < too_early]
            for lease in unused:
                del self._idle[lease]
        for lease in unused:
            in_background(lease.close)

    def _open(self, grant: Grant | None) -> None:
        if grant is None:
            return
        with self._changed:
            unwanted = grant.address in self._set_aside
            self._opening += not unwanted
        in_background(partial(_decline if unwanted else self._lease, grant))
        if unwanted:
            time.sleep(_QUEUE_SECONDS / 2)

    def _lease(self, grant: Grant) -> None:
        try:
            self._admit(Lease(self.key, grant, self._longest))
        except DeviceError as error:
            self._fail(error)
        finally:
            with self._changed:
                self._opening -= 1
            self._needed.set()


def _decline(grant: Grant) -> None:
    """The tracker cannot be asked for one server. An empty session puts this one back at once."""
    with contextlib.suppress(OSError):
        Session(grant, 10).close(linger=1.0)


def _choose(devices: list[Device], fits: Callable[[Device], bool]) -> Device:
    """The same farm must give the same choice, or a run could not resume."""
    count = Counter(device.kind for device in devices)
    return max(
        devices, key=lambda d: (fits(d), not d.emulated, count[d.kind], d.cpu, -d.cores, str(d.gpu))
    )


def _label(device: Device) -> str:
    gpu = f" and {device.gpu.name} (CUDA {device.gpu.cuda})" if device.gpu else ""
    return f"{device.cores} × {device.cpu}{gpu}" + " (emulated)" * device.emulated
