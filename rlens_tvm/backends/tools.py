"""The helper processes that compile. Each starts when it is first needed."""

import threading
from functools import partial

from rlens_tvm.backends.function_cache import FunctionCache
from rlens_tvm.backends.llc import Llc
from rlens_tvm.support.process import Message, Worker, Workers

_TVM = "TVM", "rlens_tvm.backends.tvm_worker"


class Tools:
    """Any thread may use them, and up to `jobs` compile at once."""

    def __init__(self, timeout: float = 60.0, jobs: int = 1) -> None:
        self.timeout, self.jobs, self._slots = timeout, jobs, threading.Semaphore(jobs)
        self.llc = Llc(timeout, self._slots)
        self.functions = FunctionCache(self.llc)
        self._helpers: dict[tuple[str, str], Workers] = {}

    def start(self) -> None:
        """TVM is slow to load, so it may begin before it is needed."""
        with self._helper(_TVM).one() as worker:
            worker.start()

    def ask(self, request: Message, helper: tuple[str, str] = _TVM) -> Message:
        """`helper` is a name for messages, and the module that serves."""
        return self._helper(helper).call(request, self.timeout)

    def close(self) -> None:
        for helper in self._helpers.values():
            helper.close()
        self.llc.close()

    def _helper(self, which: tuple[str, str]) -> Workers:
        fresh = Workers(partial(Worker.for_module, *which), self._slots)
        return self._helpers.setdefault(which, fresh)
