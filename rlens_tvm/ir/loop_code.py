"""A kernel's hot loop after register allocation: its instructions, and where its values live."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self


class Line(NamedTuple):
    text: str
    kinds: list[str]  # of "spill", "reload" and "copy"
    reads: list[str]
    writes: list[str]


class LiveRange(NamedTuple):
    """From the line that writes a value to the last that reads it. -1 is the turn before."""

    place: str
    start: int
    end: int


def is_slot(place: str) -> bool:
    return place.startswith("slot")


@dataclass(frozen=True)
class LoopCode:
    """Its places are the `limit` registers of one file, and the stack slots that they spill to."""

    bank: str
    limit: int
    live_in: list[str]
    lines: list[Line]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(**{**data, "lines": [Line(*line) for line in data["lines"]]})

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "lines": [list(line) for line in self.lines]}

    def count(self, kind: str) -> int:
        return sum(kind in line.kinds for line in self.lines)

    def ranges(self) -> list[LiveRange]:
        """Updating a value in place, as a multiply-add does, continues its range."""
        carried, closed = set(self.live_in), []
        latest = {place: LiveRange(place, -1, -1) for place in self.live_in}
        for number, line in enumerate(self.lines):
            for place in line.reads:
                if place not in latest:
                    carried.add(place)
                latest[place] = latest.get(place, LiveRange(place, -1, -1))._replace(end=number)
            for place in (place for place in line.writes if place not in line.reads):
                if place in latest and latest[place].end >= 0:
                    closed.append(latest[place])
                latest[place] = LiveRange(place, number, number)
        end = len(self.lines)
        return closed + [r._replace(end=end) if r.place in carried else r for r in latest.values()]

    def pressure(self) -> tuple[list[int], list[int]]:
        """After each line, the values that are live in registers and those on the stack."""
        counts = [0] * len(self.lines), [0] * len(self.lines)
        for place, start, end in self.ranges():
            for number in range(max(start, 0), end):
                counts[is_slot(place)][number] += 1
        return counts
