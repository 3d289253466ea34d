"""What the tuner chooses. Decisions are values: they hash, store and replay."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


@dataclass(frozen=True)
class Schedule:
    """A template's name and the values of its knobs."""

    family: str
    knobs: tuple[tuple[str, int], ...]

    @classmethod
    def from_canonical(cls, text: str) -> Self:
        """Reads back what `str()` wrote. It needs no template, so old records always open."""
        family, _, rest = text.partition(":")
        pairs = (item.split("=") for item in rest.split(",") if item)
        return cls(family, tuple((name, int(value)) for name, value in pairs))

    def __str__(self) -> str:
        return f"{self.family}:{','.join(f'{name}={value}' for name, value in self.knobs)}"


Switches = tuple[tuple[str, str], ...]


class RangeHint(NamedTuple):
    # Range numbers mean nothing outside one IR, one LLVM build and one set of switches.
    live_range: int
    weight_scale: float = 1.0
    priority: int = 0
    prefer: str = ""
    evict: int | None = None  # spill it whole unless this many registers are spare

    def to_json(self) -> dict[str, Any]:
        defaults = self._field_defaults
        return {k: v for k, v in self._asdict().items() if k not in defaults or v != defaults[k]}


class UnrollHint(NamedTuple):
    loop: int
    count: int  # type: ignore[assignment]


@dataclass(frozen=True)
class Advice:
    """For one function: LLVM's options, and a list for each pass that takes hints."""

    function: str
    switches: Switches = ()
    regalloc: tuple[RangeHint, ...] = ()
    unroll: tuple[UnrollHint, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.switches or self.regalloc or self.unroll)

    def to_json(self) -> dict[str, Any]:
        return {
            "switches": dict(self.switches),
            "regalloc": [hint.to_json() for hint in self.regalloc],
            "unroll": [hint._asdict() for hint in self.unroll],
        }


@dataclass(frozen=True)
class Hints:
    """Advice to LLVM's back end. The empty value is stock LLVM."""

    functions: tuple[Advice, ...] = ()
    allocator: str = "greedy"

    @classmethod
    def of(cls, *functions: Advice) -> Self:
        return cls(tuple(filter(None, functions)))

    def __bool__(self) -> bool:
        return bool(self.functions) or self.allocator != "greedy"

    def to_json(self) -> dict[str, Any]:
        """The form that rlens-llc takes, and that results and the store keep."""
        functions = {advice.function: advice.to_json() for advice in self.functions}
        return {"allocator": self.allocator, "functions": functions}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        def read(name: str, switches: Any = (), regalloc: Any = (), unroll: Any = ()) -> Advice:
            ranges = tuple(RangeHint(**hint) for hint in regalloc)
            loops = tuple(UnrollHint(**hint) for hint in unroll)
            return Advice(name, tuple(sorted(dict(switches).items())), ranges, loops)

        functions = (read(name, **fields) for name, fields in data.get("functions", {}).items())
        return cls(**{**data, "functions": tuple(filter(None, functions))})


STOCK = Hints()
