"""What rlens-llc reports on one function. docs/rlens-llc.md says what each field means."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

_SPILLING = 0.03  # of all that a function runs


class Counts(NamedTuple):
    instructions: float
    spills: float
    reloads: float
    copies: float
    loads: float
    stores: float
    vector: float
    vector_moves: float
    latency: float
    throughput: float
    cycles: float
    work: float
    wide: float
    vector_copies: float
    vector_loads: float
    vector_stores: float
    branches: float
    calls: float

    @property
    def stack_traffic(self) -> float:
        return self.spills + self.reloads


class Core(NamedTuple):
    """The CPU whose scheduling model gave a report's cycles."""

    name: str
    width: int  # micro-operations a cycle
    window: int  # of them in flight
    load_latency: int


class Pressure(NamedTuple):
    """Of one register file."""

    peak: int
    hot_peak: int
    limit: int


class Range(NamedTuple):
    """A live range, as the greedy allocator first meets it."""

    id: int
    bank: str
    register_class: str
    size: int
    weight: float | None
    uses: list[int]
    hot_uses: int
    hot_defs: int
    copies: int
    through: bool
    carried: bool
    remat: bool
    loaded: bool
    interference: int
    pressure: int
    hot_pressure: int
    queued: int


class ListedLine(NamedTuple):
    label: str
    reads: list[str]
    writes: list[str]
    spill: bool
    reload: bool
    copy: bool


class Listing(NamedTuple):
    live_in: list[str]
    banks: dict[str, str]
    lines: list[ListedLine]


@dataclass(frozen=True)
class Report:
    """`arch` and pressure are empty unless greedy had work. Ranges to listing are on request."""

    arch: str
    code: Counts
    hot_loop: Counts
    weighted: Counts
    pressure: dict[str, Pressure]
    class_pressure: dict[str, Pressure]
    ranges: list[Range]
    registers: dict[str, list[str]]  # of each class, in the order that LLVM tries them
    loops: list[dict[str, int]]
    listing: Listing
    core: Core
    reloaded: int = 0

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        regalloc = data.get("regalloc", {"ranges": [], "registers": {}})
        listing = data.get("listing", {"live_in": [], "banks": {}, "lines": []})
        code, hot_loop, weighted = (Counts(**data[n]) for n in ("code", "hot_loop", "weighted"))
        files, classes = (
            {name: Pressure(**figures) for name, figures in data.get(kind, {}).items()}
            for kind in ("pressure", "class_pressure")
        )
        return cls(
            *(data.get("arch", ""), code, hot_loop, weighted, files, classes),
            ranges=[Range(**live) for live in regalloc["ranges"]],
            registers=regalloc["registers"],
            loops=data.get("unroll", {}).get("loops", []),
            listing=Listing(**listing | {"lines": [ListedLine(**x) for x in listing["lines"]]}),
            core=Core(**data["core"]),
            reloaded=data.get("reloaded", 0),
        )

    @property
    def hot_spills(self) -> int:
        return int(self.hot_loop.stack_traffic)

    @property
    def is_spilling(self) -> bool:
        """In its hot loop, or elsewhere enough to be worth advice."""
        overall = self.weighted
        return bool(self.hot_spills) or overall.stack_traffic > _SPILLING * overall.instructions
