"""Has a helper process race the libraries, so that the user's thread counts are left alone."""

from dataclasses import replace

from rlens_tvm.ir.noise import TAKES, TOO_NOISY
from rlens_tvm.ir.result import Result
from rlens_tvm.support.errors import InputError, WorkerError
from rlens_tvm.support.process import Message, Worker

GLANCE_SECONDS = 0.5
METASCHEDULE_SECONDS = 4 * 3600


class LibraryComparison:
    def __init__(self) -> None:
        self._worker = Worker.for_module("the library comparison", "rlens_tvm.bench.race_worker")

    def race(self, result: Result, seconds: float, *, metaschedule: bool = False) -> Message:
        """Our time and each library's, fastest first; empty if they stayed too noisy.

        Raises WorkerError if a result is wrong.
        """
        request = {"artifact": result.artifact, "threads": result.threads, "seconds": seconds}
        limit = TAKES * (120 + seconds + 500 * (result.seconds or 0))
        limit += METASCHEDULE_SECONDS * metaschedule
        try:
            return self._worker.call(request | {"metaschedule": metaschedule}, limit)
        finally:
            if result.target["kind"] == "cuda":  # its context may keep the next job off the GPU
                self.close()

    def require_cuda(self) -> None:
        try:
            self._worker.call({"artifact": None}, 120)
        except WorkerError as error:
            raise InputError(f"bench needs cuBLAS and cuDNN: {error}") from None

    def add_library(self, result: Result) -> Result:
        try:
            if race := self.race(result, GLANCE_SECONDS):
                return replace(result, library=race["peers"][0])
            cause = TOO_NOISY
        except WorkerError as error:
            cause = str(error)
        return replace(result, notes=[*result.notes, f"not compared with libraries: {cause}"])

    def close(self) -> None:
        self._worker.close()
