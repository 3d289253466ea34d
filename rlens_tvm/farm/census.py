"""The first look at a key: lease every free device under it, or say why there is none."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial
from typing import NamedTuple

from rlens_tvm.farm.lease import DeviceError, Lease, Stale
from rlens_tvm.farm.rpc.tracker import Listing, Tracker
from rlens_tvm.farm.rpc.wire import Address
from rlens_tvm.farm.threads import in_background
from rlens_tvm.support.errors import FarmError, quote

REGISTER_SECONDS = 3.0  # a server that has just started may not be listed yet
_GRANT_SECONDS = 1.0
_log = logging.getLogger(__name__)


class Census(NamedTuple):
    listing: Listing
    leases: list[Lease]
    errors: list[DeviceError]


def find_key(tracker: Tracker, key: str) -> Listing:
    deadline = time.monotonic() + REGISTER_SECONDS
    while key not in (listings := tracker.listings()):
        if time.monotonic() > deadline:
            known = ", ".join(sorted(listings)) or "none"
            raise FarmError(
                f"the tracker at {tracker.address} has no key {quote(key)}; its keys: {known}"
            )
        time.sleep(0.02)
    return listings[key]


def take_census(
    address: Address, key: str, longest: float, seconds: float, will_do: Callable[[Lease], bool]
) -> Census:
    """Waits up to `seconds` for busy devices, but only until one of the leases `will_do`."""
    leases: list[Lease] = []
    errors: dict[Address, DeviceError] = {}
    opening: list[Future[Lease]] = []
    began, said = time.monotonic(), False
    try:
        with closing(Tracker(address)) as tracker, closing(Tracker(address)) as queue:
            while True:
                listing, fresh = find_key(tracker, key), len(opening)
                for _ in range(max(1, listing.free)):
                    if (grant := queue.request(key, _GRANT_SECONDS)) is None:
                        break
                    opening.append(in_background(partial(Lease, key, grant, longest)))
                for future in wait(opening[fresh:]).done:
                    try:
                        leases.append(future.result())
                    except DeviceError as error:
                        errors[error.address] = error
                        time.sleep(0.05)
                for lease in leases:
                    errors.pop(lease.address, None)
                met = len(leases) + sum(not isinstance(e, Stale) for e in errors.values())
                waited = time.monotonic() - began
                if any(map(will_do, leases)) or met >= len(listing.servers) or waited > seconds:
                    return Census(listing, leases, list(errors.values()))
                if not said and waited > REGISTER_SECONDS:
                    _log.warning("waiting up to %g s (--wait) for a %r device", seconds, key)
                    said = True
    except BaseException:
        for future in opening:
            future.add_done_callback(_discard)
        raise


def _discard(opened: Future[Lease]) -> None:
    if not opened.exception():
        opened.result().close()
