"""The helper processes that compile. Each starts when it is first needed."""

from rlens_tvm.backends.llc import Llc
from rlens_tvm.support.process import Message, Worker

_TVM = "TVM", "rlens_tvm.backends.tvm_worker"


class Tools:
    def __init__(self, timeout: float = 60.0) -> None:
        self.llc, self.timeout = Llc(timeout), timeout
        self._helpers: dict[tuple[str, str], Worker] = {}

    def start(self) -> None:
        """TVM is slow to load, so it may begin before it is needed."""
        self._helper(_TVM).start()

    def ask(self, request: Message, helper: tuple[str, str] = _TVM) -> Message:
        """`helper` is a name for messages, and the module that serves."""
        return self._helper(helper).call(request, self.timeout)

    def close(self) -> None:
        for helper in self._helpers.values():
            helper.close()
        self.llc.close()

    def _helper(self, which: tuple[str, str]) -> Worker:
        return self._helpers.get(which) or self._helpers.setdefault(
            which, Worker.for_module(*which)
        )
