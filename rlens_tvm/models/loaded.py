"""Runs a library in this process, through the C functions that its C++ class calls."""

import ctypes
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch

from rlens_tvm.backends.linking import link
from rlens_tvm.models.driver import Library
from rlens_tvm.support.files import write_file


class LoadedModel:
    """Raises RuntimeError with the library's own message."""

    def __init__(self, library: Library, threads: int = 1) -> None:
        with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
            write_file(path := Path(folder, "model.so"), link(library.objects))
            code = ctypes.CDLL(str(path))
        names = "create", "destroy", "set_threads", "run"
        create, destroy, set_threads, self._run = (code[f"{library.prefix}_{n}"] for n in names)
        create.restype = ctypes.c_void_p
        set_threads.restype = self._run.restype = ctypes.c_char_p
        self._shapes, self._calls = [result.shape for result in library.results], library.calls
        self._table = ctypes.c_void_p * (len(library.arguments) + len(library.results))
        self._instance, self._lock = ctypes.c_void_p(create(self._table())), threading.Lock()
        weakref.finalize(self, destroy, self._instance)
        _require_no(set_threads(self._instance, threads, None, None))

    def __call__(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The arguments must have the library's shapes."""
        inputs = [argument.float().resolve_neg().contiguous() for argument in arguments]
        results = [torch.empty(shape, dtype=torch.float32, device="cpu") for shape in self._shapes]
        ports = self._table(*(tensor.data_ptr() for tensor in (*inputs, *results)))
        with self._lock:
            _require_no(self._run(self._instance, ports, 0, self._calls))
        return results


def _require_no(complaint: bytes | None) -> None:
    if complaint:
        raise RuntimeError(complaint.decode())
