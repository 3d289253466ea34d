"""The requests and replies of rlens-llc, which docs/rlens-llc.md describes.

rlens-cc loads this module for every file of a build, so it imports nothing that is slow to load.
"""

import binascii
import json
import subprocess
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from rlens_tvm.support.errors import WorkerError, WorkerTimeout
from rlens_tvm.support.toolchain import LLC

if TYPE_CHECKING:
    from rlens_tvm.ir.report import Report

PROTOCOL = 1  # rlens-llc refuses any but its own, and says what to do


class Call(NamedTuple):
    callee: str
    site: int
    runs: float
    size: int


class Loop(NamedTuple):
    loop: int
    heat: float
    size: int
    trips: float
    innermost: bool


class Source(NamedTuple):
    """A function before inlining. Heat is in IR instructions run; it and the sites need counts."""

    name: str
    hash: str
    counters: int
    indirect: int = 0  # calls through a pointer
    file: str = ""  # only a link-time build says
    heat: float = 0.0
    demangled: str = ""
    calls: tuple[Call, ...] = ()
    loops: tuple[Loop, ...] = ()

    @property
    def words(self) -> int:
        """In a run's file: its counts, its address, and three for each indirect call."""
        return self.counters + 1 + 3 * self.indirect

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        calls = tuple(Call(**call) for call in data.get("calls", ()))
        loops = tuple(Loop(**loop) for loop in data.get("loops", ()))
        return cls(**data)._replace(calls=calls, loops=loops)


class Optimized(NamedTuple):
    """A function with advice that is still there after inlining."""

    name: str
    file: str
    symbol: str  # a link-time build may have added to its name
    hash: str
    heat: float


class Compilation:
    """The reply to `compile`. The fields from `stale` on are the optimiser's, if it ran."""

    def __init__(self, reply: dict[str, Any]) -> None:
        self.code = binascii.a2b_base64(reply["code"])
        self.reports: dict[str, dict[str, Any]] = reply["functions"]  # as JSON, by function
        self.warned: bool = reply.get("warned", False)  # of something in the source
        self.bitcode: str = reply.get("bitcode", "")  # in base64, if it was asked for
        self.stale: list[str] = reply.get("stale", [])  # the functions whose advice no longer fits
        self.sources = [Source.from_json(source) for source in reply.get("sources", ())]
        self.emitted = [Optimized(**function) for function in reply.get("emitted", ())]
        # For each function, the passes that could be skipped, and did something.
        self.changed_by: dict[str, list[str]] = reply.get("changed_by", {})

    @cached_property
    def functions(self) -> dict[str, "Report"]:
        from rlens_tvm.ir.report import Report

        return {name: Report.from_json(report) for name, report in self.reports.items()}

    @property
    def spilling(self) -> dict[str, float]:
        """The share of each hot loop that is spills and reloads, where there are any."""
        loops = {name: report["hot_loop"] for name, report in self.reports.items()}
        traffic = {name: loop["spills"] + loop["reloads"] for name, loop in loops.items()}
        return {name: n / loops[name]["instructions"] for name, n in traffic.items() if n}


def encode(content: bytes) -> str:
    return binascii.b2a_base64(content, newline=False).decode()


def request_for(op: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {"protocol": PROTOCOL, "op": op, **fields}


def compile_once(fields: dict[str, Any], timeout: float | None = None) -> Compilation:
    return Compilation(ask_once("compile", fields, timeout))


def ask_once(op: str, fields: dict[str, Any], timeout: float | None = None) -> dict[str, Any]:
    """In a process of its own, where `Llc` keeps its processes. It raises the same errors."""
    line = json.dumps(request_for(op, fields)).encode()
    try:
        done = subprocess.run([LLC], input=line, capture_output=True, timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        raise WorkerTimeout(f"rlens-llc gave no answer in {timeout:g} s (--timeout)") from None
    if done.returncode:
        raise WorkerError("rlens-llc died")
    _greeting, reply = map(json.loads, done.stdout.splitlines())
    if "error" in reply:
        raise WorkerError(reply["error"].rpartition("\n")[2] or "rlens-llc failed")
    return dict(reply)
