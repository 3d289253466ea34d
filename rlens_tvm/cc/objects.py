"""Makes rlens-cc's objects from bitcode, under the hints file, and says where that is not taken."""

import os
import sys
from collections.abc import Callable, Container
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rlens_tvm.backends.llc_protocol import Compilation, compile_once, encode
from rlens_tvm.cc.clang_jobs import makes_code, source_name
from rlens_tvm.support.errors import InputError, WorkerError, quote

if TYPE_CHECKING:
    from rlens_tvm.cc.hints_file import ProgramHints

NO_ADVICE = "advice needs -O1 to -O3, -Os or -Oz, and none of the flags that docs/programs.md lists"


class Objects:
    """`back_end` answers the request of a source that the hints file does not name.

    With `record`, `tune` is watching.
    """

    def __init__(
        self,
        back_end: Callable[[dict[str, Any]], Compilation],
        hints_file: str = "",
        record: str | None = None,
    ) -> None:
        self._back_end, self._hints_file, self.record = back_end, hints_file, record
        self._warned: dict[str, str] = {}  # the source that told of each changed function

    def make(
        self,
        file: str,
        request: dict[str, Any],
        bitcode: bytes,
        held: Container[tuple[str, str]] = (),
    ) -> bytes:
        whole, advice = {**request, "bitcode": encode(bitcode), "optimize": True}, None
        if self._hints_file:
            advice = self._hints.request_for(file, held)
        compiled = self._with_advice(file, whole, advice) if advice else self._back_end(whole)
        if compiled.warned:
            raise WorkerError(f"the back end has a warning about {file}")
        if stale := [
            name for name in compiled.stale if self._warned.setdefault(name, file) == file
        ]:
            say(
                f"{file}: warning: dropped the advice of {quote(self._hints_file)} for "
                f"what has changed since it was tuned: {', '.join(dict.fromkeys(stale))}\n"
            )
        if self.record:
            from rlens_tvm.cc.build_log import record_compile

            record_compile(self.record, file, request, bitcode, compiled)
        return compiled.code

    def warn_of_jobs(self, jobs: list[list[str]]) -> None:
        """Once for the command, if the hints file has advice for the source of any of those."""
        sources = dict.fromkeys(source_name(job) for job in jobs if makes_code(job))
        if not (self._hints_file and sources):
            return
        named = {function.file for function in self._hints.function}
        if missed := [source for source in sources if source in named]:
            self.warn(", ".join(missed), NO_ADVICE)

    def warn(self, by: str, reason: str) -> None:
        if self._hints_file:
            advice = f"the advice of RLENS_HINTS ({quote(self._hints_file)})"
            say(f"{by}: warning: {advice} was not taken: {reason}\n")

    @cached_property
    def _hints(self) -> "ProgramHints":
        from rlens_tvm.cc.hints_file import read_hints

        return read_hints(self._hints_file)

    def _with_advice(
        self, file: str, request: dict[str, Any], advice: dict[str, Any]
    ) -> Compilation:
        with suppress(WorkerError):
            return compile_once(request | advice)
        # Other flags can number the live ranges anew, though the IR is the same.
        ranged = [source["name"] for source in advice["sources"] if source.pop("regalloc", None)]
        try:
            compiled = compile_once(request | advice)
        except WorkerError as error:
            compile_once(request)  # if this fails too, the hints are not the cause
            where = f"the hints file {quote(self._hints_file)}"
            raise InputError(f"{where} cannot be used for {file}: {error}") from None
        compiled.stale += ranged
        return compiled


def say(text: str | bytes) -> None:
    sys.stderr.buffer.write(os.fsencode(text))
    sys.stderr.buffer.flush()
