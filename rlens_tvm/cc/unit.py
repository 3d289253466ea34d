"""One file of a program through rlens-llc: its optimiser, and then its back end."""

import binascii
import json
import subprocess
from typing import Any, NamedTuple, Self

from rlens_tvm.support.toolchain import LLC, PROTOCOL


class Refused(Exception):
    """LLVM refused the request, crashed on it, or ran out of time."""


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
    heat: float = 0.0
    demangled: str = ""
    calls: tuple[Call, ...] = ()
    loops: tuple[Loop, ...] = ()

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        calls = tuple(Call(**call) for call in data.get("calls", ()))
        loops = tuple(Loop(**loop) for loop in data.get("loops", ()))
        return cls(**data)._replace(calls=calls, loops=loops)


class Optimized(NamedTuple):
    """A function with advice that is still there after inlining."""

    name: str
    hash: str
    heat: float


class UnitCode(NamedTuple):
    code: bytes
    warned: bool
    exact: bool
    stale: list[str]  # the functions whose advice no longer fits
    sources: list[Source]
    emitted: list[Optimized]
    changed_by: dict[str, list[str]]  # the passes that could be skipped, and did something
    spilling: dict[str, float]  # the share of each hot loop that is spills and reloads, if any
    reports: dict[str, dict[str, Any]]  # as rlens-llc gives them, by function
    bitcode: str  # optimised, in base64, if it was asked for


def encode(content: bytes) -> str:
    return binascii.b2a_base64(content, newline=False).decode()


def compile_unit(request: dict[str, Any], timeout: float | None = None) -> UnitCode:
    """Each call has a process of its own, so any thread may make one."""
    line = json.dumps({"protocol": PROTOCOL, "op": "compile", **request}).encode()
    try:
        done = subprocess.run([LLC], input=line, capture_output=True, timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        raise Refused(f"rlens-llc gave no answer in {timeout:g} s (--timeout)") from None
    _, *answers = done.stdout.splitlines() or [b""]
    reply: dict[str, Any] = (
        json.loads(answers[0]) if answers and not done.returncode else {"error": "it was ended"}
    )
    if "error" in reply:
        raise Refused(reply["error"].splitlines()[-1] if reply["error"] else "rlens-llc failed")
    loops = {name: report["hot_loop"] for name, report in reply["functions"].items()}
    traffic = {name: loop["spills"] + loop["reloads"] for name, loop in loops.items()}
    return UnitCode(
        binascii.a2b_base64(reply["code"]),
        reply.get("warned", False),
        reply.get("exact", True),
        reply.get("stale", []),
        [Source.from_json(source) for source in reply.get("sources", ())],
        [Optimized(**function) for function in reply.get("emitted", ())],
        reply.get("changed_by", {}),
        {name: n / loops[name]["instructions"] for name, n in traffic.items() if n},
        reply["functions"],
        reply.get("bitcode", ""),
    )
