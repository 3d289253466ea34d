"""Which of a key's servers are worth asking for."""

import time
from dataclasses import dataclass

from rlens_tvm.farm.rpc.wire import Address

STRIKES = 3
REST_SECONDS = 15.0  # doubled by each further failure
FORGIVEN_AFTER = 20  # requests in a row that it answered
OTHER_KIND_SECONDS = 600.0  # another board may take over the address


@dataclass
class _Record:
    failures: int = 0
    successes: int = 0
    until: float = 0.0


class Roster:
    def __init__(self) -> None:
        self._records: dict[Address, _Record] = {}

    def is_set_aside(self, address: Address) -> bool:
        return time.monotonic() < self._of(address).until

    def succeeded(self, address: Address) -> None:
        record = self._of(address)
        record.successes += 1
        if record.successes >= FORGIVEN_AFTER:
            record.failures = 0

    def failed(self, address: Address) -> float:
        """Returns the seconds for which that sets it aside."""
        record = self._of(address)
        record.failures, record.successes = record.failures + 1, 0
        if record.failures < STRIKES:
            return 0.0
        seconds = REST_SECONDS * 2.0 ** (record.failures - STRIKES)
        record.until = time.monotonic() + seconds
        return seconds

    def acquit(self, address: Address) -> None:
        """Its last failure has turned out to be a kernel's doing."""
        record = self._of(address)
        record.failures, record.until = max(0, record.failures - 1), 0.0

    def leave_out(self, address: Address) -> None:
        self._of(address).until = time.monotonic() + OTHER_KIND_SECONDS

    def _of(self, address: Address) -> _Record:
        return self._records.setdefault(address, _Record())
