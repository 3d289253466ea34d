"""One trial, as users see it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What `measure` returns and a reward function takes; docs/policy.md describes the fields."""

    workload: str
    schedule: str
    hints: dict[str, Any]
    status: str
    reason: str | None = None
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    seconds: float | None = None
    cycles: float | None = None
    clock: str | None = None
    registers: dict[str, float] = field(default_factory=dict)
    code: dict[str, float] = field(default_factory=dict)
    stock_code: dict[str, float] = field(default_factory=dict)
