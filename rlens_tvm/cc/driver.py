"""Runs the jobs of one rlens-cc command: ours through rlens-llc, and the rest as clang would."""

import os
import subprocess
import sys
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from rlens_tvm.backends.llc_protocol import Compilation, compile_once, encode
from rlens_tvm.cc import clang_jobs
from rlens_tvm.cc.clang_jobs import Compile, list_jobs, makes_code
from rlens_tvm.cc.link_inputs import has_bitcode, is_lto
from rlens_tvm.support.errors import InputError, WorkerError, quote
from rlens_tvm.support.toolchain import ZIG, zig_cc

if TYPE_CHECKING:
    from rlens_tvm.cc.hints_file import ProgramHints

NO_ADVICE = "advice needs -O1 to -O3, -Os or -Oz, and none of the flags that docs/programs.md lists"


class Driver:
    """`back_end` answers the request of a source that the hints file does not name.

    With `bare`, Zig links for that architecture. With `record`, `tune` is watching.
    """

    def __init__(
        self,
        back_end: Callable[[dict[str, Any]], Compilation],
        hints_file: str = "",
        bare: str | None = None,
        record: str | None = None,
    ) -> None:
        self._back_end, self._hints_file = back_end, hints_file
        self._bare, self._record = bare, record
        self._unadvised: list[list[str]] = []  # the jobs that could take no advice
        self._warned: dict[str, str] = {}  # the source that told of each changed function
        self._read: ProgramHints | None = None

    def run(self, command: list[str], words: Sequence[str] = ()) -> int | None:
        """The exit status, or None if there is nothing but to hand clang the whole command.

        `words` are the user's part of it, which Zig needs for a link.
        """
        with ExitStack() as stack:
            jobs, warnings = list_jobs(command)
            if len(jobs) > 1:  # they may hand each other files
                import tempfile

                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rlens-"))
                jobs, warnings = list_jobs(command, folder)
            ours = list(map(clang_jobs.as_ours, jobs))
            if self._bare:  # Zig's own link takes no advice, and wants optimised bitcode
                ours = [None if own and own.waits_for_link else own for own in ours]
            links = bool(jobs) and not jobs[-1][1].startswith("-cc1") and "-m" in jobs[-1]
            link = self._linker(jobs, words) if links else None
            is_watched = self._record and (link or any(map(makes_code, jobs)))
            if not (any(ours) or is_watched or (link and (link != jobs[-1] or is_lto(link)))):
                self.warn(jobs)
                return None
            _say(warnings)
            statuses = [
                self._compile(own, job) if own else self._by_clang(job)
                for own, job in zip(ours[: len(jobs) - links], jobs, strict=False)
            ]
            self.warn(self._unadvised)
            if any(statuses) or not link:
                return int(any(statuses))
            return self._link_time(link) if is_lto(link) else self._link(link)

    def warn(self, jobs: list[list[str]]) -> None:
        """Once for the command, if the hints file has advice for the source of any of those."""
        sources = dict.fromkeys(clang_jobs.source_name(job) for job in jobs if makes_code(job))
        if not (self._hints_file and sources):
            return
        named = {function.file for function in self._hints().function}
        if missed := [source for source in sources if source in named]:
            _say(f"{self._not_taken(', '.join(missed))}: {NO_ADVICE}\n")

    def _by_clang(self, job: list[str]) -> int:
        if not (status := _call(job)):
            self._note_unadvised(job)
        return status

    def _note_unadvised(self, job: list[str]) -> None:
        if not makes_code(job):
            return
        self._unadvised.append(job)
        if self._record:
            from rlens_tvm.cc.build_log import record_unadvised

            record_unadvised(self._record, job, clang_jobs.as_counted(job))

    def _linker(self, jobs: list[list[str]], given: Sequence[str]) -> list[str]:
        *compiles, link = jobs
        if not self._bare:  # for -flto; Zig has no plugin for other linkers
            if not is_lto(link) and has_bitcode(link):  # as with GCC, the flag may be left out
                return [ZIG, "ld.lld", *link[1:], "-plugin-opt=O2"]
            has_plugin = any(word.endswith("/LLVMgold.so") for word in link)
            return [ZIG, "ld.lld", *link[1:]] if has_plugin else link
        made = {job[-1]: clang_jobs.output_of(job) for job in compiles}
        command, words = zig_cc(self._bare), iter(given)
        for word in words:
            if word in ("-x", "-target", "-Xclang"):
                next(words, None)
            elif not word.startswith(("--target=", "-march=", "-mcpu=", "-mtune=", "-x")):
                command.append(made.get(made.get(word, ""), made.get(word, word)))  # .S takes two
        return command if "-o" in command else [*command, "-o", "a.out"]

    def _link(self, link: list[str], *, quietly: bool = False) -> int:
        """If `quietly`, a link that fails says nothing."""
        pipe = subprocess.PIPE if quietly else None
        done = subprocess.run(link, stderr=pipe, close_fds=False, check=False)
        if not done.returncode:
            _say(done.stderr or "")
            if self._record:
                from rlens_tvm.cc.build_log import record_link

                record_link(self._record, link)
        return int(bool(done.returncode))

    def _link_time(self, link: list[str]) -> int:
        """lld does alone what we cannot, and so also words every error and warning."""
        import tempfile
        from concurrent.futures import ThreadPoolExecutor
        from pathlib import Path

        from rlens_tvm.cc.link_time import SplitLink

        with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
            try:
                split = SplitLink(link, Path(folder))
                with ThreadPoolExecutor(split.jobs) as threads:
                    objects = list(threads.map(lambda part: self._object(*part), split.parts))
                if self._link(split.command(objects), quietly=True):
                    raise WorkerError("our objects did not link")
                split.mend_dependencies()
                return 0
            except WorkerError as error:
                reason = str(error)
        if not (status := self._link(link)) and self._hints_file and reason:
            _say(f"{self._not_taken(clang_jobs.output_of(link))}: {reason}\n")
        return status

    def _compile(self, own: Compile, job: list[str]) -> int:
        front = subprocess.run(own.front_end, capture_output=True, check=False)
        if front.returncode:
            _say(front.stderr)
            return 1
        try:
            given = os.path.basename(own.source), own.request, front.stdout
            code = front.stdout if own.waits_for_link else self._object(*given)
        except WorkerError:
            return self._by_clang(job)
        _say(front.stderr)  # only now, since clang would have repeated its warnings
        write_output(own.output, code)
        return 0

    def _object(
        self,
        file: str,
        request: dict[str, Any],
        bitcode: bytes,
        held: Container[tuple[str, str]] = (),
    ) -> bytes:
        whole, advice = {**request, "bitcode": encode(bitcode), "optimize": True}, None
        if self._hints_file:
            advice = self._hints().request_for(file, held)
        compiled = self._with_advice(file, whole, advice) if advice else self._back_end(whole)
        if compiled.warned:
            raise WorkerError(f"the back end has a warning about {file}")
        if stale := [
            name for name in compiled.stale if self._warned.setdefault(name, file) == file
        ]:
            _say(
                f"{file}: warning: dropped the advice of {quote(self._hints_file)} for "
                f"what has changed since it was tuned: {', '.join(dict.fromkeys(stale))}\n"
            )
        if self._record:
            from rlens_tvm.cc.build_log import record_compile

            record_compile(self._record, file, request, bitcode, compiled)
        return compiled.code

    def _hints(self) -> "ProgramHints":
        from rlens_tvm.cc.hints_file import read_hints

        self._read = self._read or read_hints(self._hints_file)
        return self._read

    def _not_taken(self, by: str) -> str:
        return f"{by}: warning: the advice of RLENS_HINTS ({quote(self._hints_file)}) was not taken"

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


def write_output(path: str, code: bytes) -> None:
    try:
        with open(os.dup(1) if path == "-" else path, "wb") as file:
            file.write(code)
    except OSError as error:
        if path != "-" and os.path.isfile(path):  # make would take half an object for a whole one
            os.unlink(path)
        raise InputError(f"cannot write {quote(path)}: {error.strerror}") from None


def _call(command: list[str]) -> int:
    return subprocess.call(command, close_fds=False)  # make's job server is among them


def _say(text: str | bytes) -> None:
    sys.stderr.buffer.write(os.fsencode(text))
    sys.stderr.buffer.flush()
