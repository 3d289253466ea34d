"""What a pool knows of each of its key's servers."""

import time
from collections import deque
from dataclasses import dataclass, field

STRIKES = 3
REST_SECONDS = 15.0  # doubled by each further failure
FORGIVEN_AFTER = 20  # requests in a row that it answered
OTHER_KIND_SECONDS = 600.0  # another board may take over the address
_WINDOW_SECONDS = 10.0


@dataclass
class Server:
    """Whether it is worth asking for, and what it is doing, for the live view of a run."""

    name: str = ""
    doing: str = ""
    faults: int = 0  # times that it was lost or refused us
    _failures: int = 0  # those that still count against it
    _successes: int = 0
    _until: float = 0.0
    _met: float = field(default_factory=time.monotonic)
    _timings: deque[float] = field(default_factory=lambda: deque(maxlen=1000))  # when each ended

    @property
    def is_set_aside(self) -> bool:
        return time.monotonic() < self._until

    def succeeded(self) -> None:
        self._successes += 1
        if self._successes >= FORGIVEN_AFTER:
            self._failures = 0

    def failed(self) -> bool:
        """Returns whether that sets it aside."""
        self.faults += 1
        self._failures, self._successes = self._failures + 1, 0
        if self._failures >= STRIKES:
            self._until = time.monotonic() + REST_SECONDS * 2.0 ** (self._failures - STRIKES)
        return self._failures >= STRIKES

    def acquit(self) -> None:
        """Its last failure has turned out to be a kernel's doing."""
        self._failures, self._until = max(0, self._failures - 1), 0.0

    def leave_out(self) -> None:
        self._until = time.monotonic() + OTHER_KIND_SECONDS

    def count_timing(self) -> None:
        self._timings.append(time.monotonic())

    @property
    def trials_per_second(self) -> float:
        now = time.monotonic()
        span = min(_WINDOW_SECONDS, now - self._met)
        return sum(end > now - span for end in self._timings.copy()) / span
