"""Runs the jobs of one rlens-cc command: ours through rlens-llc, and the rest as clang would."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack

from rlens_tvm.cc import clang_jobs
from rlens_tvm.cc.clang_jobs import Compile, list_jobs, makes_code
from rlens_tvm.cc.link_inputs import has_bitcode, is_lto
from rlens_tvm.cc.objects import Objects, say
from rlens_tvm.support.errors import InputError, WorkerError, quote
from rlens_tvm.support.toolchain import ZIG, zig_cc


class Driver:
    """With `bare`, Zig links for that architecture."""

    def __init__(self, objects: Objects, bare: str | None = None) -> None:
        self._objects, self._bare, self._record = objects, bare, objects.record
        self._unadvised: list[list[str]] = []  # the jobs that could take no advice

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
                self._objects.warn_of_jobs(jobs)
                return None
            say(warnings)
            statuses = [
                self._compile(own, job) if own else self._by_clang(job)
                for own, job in zip(ours[: len(jobs) - links], jobs, strict=False)
            ]
            self._objects.warn_of_jobs(self._unadvised)
            if any(statuses) or not link:
                return int(any(statuses))
            return self._link_time(link) if is_lto(link) else self._link(link)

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
            say(done.stderr or "")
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
                    objects = list(threads.map(lambda part: self._objects.make(*part), split.parts))
                if self._link(split.command(objects), quietly=True):
                    raise WorkerError("our objects did not link")
                split.mend_dependencies()
                return 0
            except WorkerError as error:
                reason = str(error)
        if not (status := self._link(link)) and reason:
            self._objects.warn(clang_jobs.output_of(link), reason)
        return status

    def _compile(self, own: Compile, job: list[str]) -> int:
        front = subprocess.run(own.front_end, capture_output=True, check=False)
        if front.returncode:
            say(front.stderr)
            return 1
        try:
            given = os.path.basename(own.source), own.request, front.stdout
            code = front.stdout if own.waits_for_link else self._objects.make(*given)
        except WorkerError:
            return self._by_clang(job)
        say(front.stderr)  # only now, since clang would have repeated its warnings
        write_output(own.output, code)
        return 0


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
