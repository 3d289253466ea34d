"""What each of a key's devices is doing, for the live view of a run."""

import time
from collections import deque
from dataclasses import dataclass, field

_WINDOW_SECONDS = 10.0


@dataclass
class Activity:
    name: str = ""
    doing: str = ""
    faults: int = 0  # times that it was lost or refused us
    _met: float = field(default_factory=time.monotonic)
    _timings: deque[float] = field(default_factory=lambda: deque(maxlen=1000))  # when each ended

    def count_timing(self) -> None:
        self._timings.append(time.monotonic())

    @property
    def trials_per_second(self) -> float:
        now = time.monotonic()
        span = min(_WINDOW_SECONDS, now - self._met)
        return sum(end > now - span for end in self._timings.copy()) / span
