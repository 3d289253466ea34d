"""rlens-llc as a helper process that stays, with a deadline on each request."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rlens_tvm.backends.llc_protocol import Compilation, encode, request_for
from rlens_tvm.ir.decisions import STOCK, Advice, Hints
from rlens_tvm.ir.report import Report
from rlens_tvm.ir.target import Target
from rlens_tvm.support.process import Message, Worker, Workers
from rlens_tvm.support.toolchain import LLC

EXECUTABLE = Path(LLC)
BUILD_TIMEOUT = 3600.0  # a user's build would rather wait than fail
# Shows the function in question under some advice, or None if LLVM fails on that.
Look = Callable[[Advice], Report | None]
# Settles on advice for a function, given its name, its size in IR instructions and a way to look.
Advisor = Callable[[str, int, Look], Advice]


class Defined(NamedTuple):
    """A function in a user's module. Types are in LLVM's spelling."""

    symbol: str
    name: str  # demangled
    callable: bool
    parameters: list[str]
    result: str
    calls: list[str]


class Description(NamedTuple):
    """What LLVM knows of a CPU, and of its architecture."""

    valid: bool
    features: list[str]
    cpus: list[str]
    known_features: list[str]


class Llc:
    """Raises WorkerError for a request that LLVM refuses, crashes on or does not finish."""

    def __init__(self, timeout: float = 60.0, slots: threading.Semaphore | None = None) -> None:
        make = partial(Worker, "rlens-llc", [LLC])
        self._workers = Workers(make, slots or threading.Semaphore())
        self._timeout = timeout

    @property
    def llvm_version(self) -> str:
        with self._workers.one() as worker:
            return str(worker.greeting()["llvm"])

    def describe(self, target: Target) -> Description:
        # Asking about a CPU compiles nothing, so the limit on compiling does not apply.
        return Description(**self._call("describe", target, timeout=30.0))

    def optimize(self, target: Target, **fields: Any) -> str:
        return str(self._call("optimize", target, **fields)["ir"])

    def link(self, modules: Sequence[bytes], target: Target, exports: Sequence[str]) -> str:
        """Where two names clash, the earlier module keeps its own."""
        linked = list(map(encode, modules))
        return str(self._call("link", target, linked=linked, exports=list(exports))["ir"])

    def read(self, module: bytes, target: Target) -> tuple[str, list[Defined]]:
        """Checks IR given as text or bitcode, and returns its text and its functions."""
        reply = self._call("read", target, ir=encode(module))
        return reply["ir"], [Defined(**function) for function in reply["functions"]]

    def emit(self, ir: str, target: Target, hints: Hints = STOCK, **fields: Any) -> Compilation:
        """`fields` are the protocol's, such as ask, verify and assembly."""
        return Compilation(self._call("compile", target, ir=ir, **hints.to_json(), **fields))

    def emit_each(
        self, modules: Sequence[str], target: Target, hints: Hints, **fields: Any
    ) -> list[Compilation]:
        """The same for several modules, in one request."""
        reply = self._call("compile", target, modules=modules, **hints.to_json(), **fields)
        return list(map(Compilation, reply["modules"]))

    def converse(
        self, ir: str, target: Target, advisor: Advisor, **fields: Any
    ) -> tuple[Compilation, Hints]:
        """One compile, in which `advisor` is asked about each function in turn."""

        def look(advice: Advice) -> Report | None:
            answer = {"try": advice.to_json(), "ask": [] if advice.regalloc else ["regalloc"]}
            report = worker.call(answer, self._timeout)["report"]
            return Report.from_json(report) if report else None

        settled = []
        with self._workers.one() as worker:
            request = _request("compile", target, ir=ir, dialogue=True, **fields)
            reply = worker.call(request, self._timeout)
            try:
                while "question" in reply:
                    settled.append(advisor(reply["question"], reply["instructions"], look))
                    reply = worker.call({"use": settled[-1].to_json()}, self._timeout)
            except BaseException:
                worker.close()  # it would take the next request for an answer
                raise
        return Compilation(reply), Hints.of(*settled)

    def close(self) -> None:
        self._workers.close()

    def _call(self, op: str, target: Target, timeout: float = 0.0, **fields: Any) -> Message:
        return self._workers.call(_request(op, target, **fields), timeout or self._timeout)


def _request(op: str, target: Target, **fields: Any) -> Message:
    machine = {"triple": target.triple, "cpu": target.mcpu, "features": ",".join(target.mattr)}
    return request_for(op, machine | fields)
