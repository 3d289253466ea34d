"""What tuning one workload on one kind of device gave, and what an export wrote."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from rlens_tvm.ir.noise import TOO_NOISY, is_too_wide

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class Result:
    """But for `loops`, the fields are those of a `tune --json` line; docs/tuning.md has them."""

    status: str
    workload: str
    threads: int
    target: dict[str, Any]
    device: dict[str, Any]
    artifact: str | None = None
    trials: int = 0
    measured: bool = False
    clock: str | None = None
    seconds: float | None = None
    cycles: int | None = None
    gflops: float | None = None
    speedup: dict[str, Any] = field(
        default_factory=lambda: dict.fromkeys(
            ("schedule", "schedule_interval", "hints", "hints_interval")
        )
    )
    untried: list[str] = field(default_factory=list)
    registers: dict[str, float | None] = field(
        default_factory=lambda: dict.fromkeys(("spills", "reloads", "hot_spills"))
    )
    schedule: str | None = None
    hints: dict[str, Any] | None = None
    hints_file: str | None = None
    functions: list[dict[str, Any]] | None = None
    library: dict[str, Any] | None = None
    candidates: list[dict[str, Any]] | None = None
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    repeats: int = 1
    loops: dict[str, Any] = field(default_factory=dict, repr=False)

    def to_json(self) -> dict[str, Any]:
        names = (each.name for each in fields(Result) if each.name != "loops")
        return {"schema": SCHEMA, **{name: deepcopy(getattr(self, name)) for name in names}}


def chip(result: Result) -> str:
    return str(result.target.get("mcpu") or result.target.get("arch") or "no device")


def is_tensor_code(result: Result) -> bool:
    """Whether it can have a schedule and a rate. C functions and programs have neither."""
    return not (result.hints_file or (result.schedule == "own:" and not result.gflops))


def gains(result: Result) -> dict[str, tuple[float | None, Sequence[float] | None]]:
    """Each speed-up and its interval."""
    speedup, library = result.speedup, result.library or {}
    own = {name: (speedup[name], speedup[f"{name}_interval"]) for name in ("schedule", "hints")}
    if not is_tensor_code(result):
        own["schedule"] = None, None
    return {**own, "library": (library.get("ratio"), library.get("interval"))}


def without_noise(result: Result) -> Result:
    """Less the figures whose intervals show them to be noise, as an earlier release stored some."""
    noisy = {name for name, (_, ends) in gains(result).items() if is_too_wide(*ends or ())}
    if not noisy - {"library"}:
        return replace(result, library=None) if noisy else result
    figures: dict[str, Any] = dict.fromkeys(("clock", "seconds", "cycles", "gflops", "library"))
    figures |= {"speedup": dict.fromkeys(result.speedup), "notes": [TOO_NOISY]}
    figures["functions"] = result.functions and [r | {"decisions": []} for r in result.functions]
    return replace(result, measured=False, **figures)


@dataclass(frozen=True, kw_only=True)
class Export:
    """The fields are those of an `export --json` line; docs/export.md describes them."""

    header: str
    library: str
    cmake: str
    target: dict[str, Any]
    weight_bytes: int = 0
    scratch_bytes: int = 0
    layers: list[dict[str, Any]] = field(default_factory=list)
    difference: float | None = None
    unchecked: list[str] = field(default_factory=list)
    targets: list[dict[str, Any]] = field(default_factory=list)
    dims: dict[str, list[int]] = field(default_factory=dict)
    profile: list[dict[str, Any]] = field(default_factory=list)
    c_header: str | None = None

    @property
    def untuned(self) -> list[str]:
        return [layer["workload"] for layer in self.layers if not layer["tuned"]]

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self), "untuned": self.untuned}
