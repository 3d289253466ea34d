"""Calls a tuned C, C++ or LLVM IR function from Python."""

import ctypes
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlens_tvm.ir.tensor import FUNCTION_ALIGNMENT, Tensor
from rlens_tvm.runtime.arrays import checked, mark_changed
from rlens_tvm.runtime.artifact import Manifest


class LoadedFunction:
    """Takes the function's arrays in order and writes to them in place. Its numbers are fixed."""

    def __init__(self, manifest: Manifest, library: Path) -> None:
        self.workload = manifest.workload
        self._arrays = list(zip(manifest.tensors, manifest.roles or (), strict=True))
        self._result = self._arrays.pop()[0] if manifest.tensors[-1].name == "result" else None
        self._run = ctypes.CDLL(str(library))[manifest.layout.run]
        self._run.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 2

    def __call__(self, *given: Any) -> Any:
        if len(given) != len(self._arrays):
            raise ValueError(f"expected {len(self._arrays)} arrays, got {len(given)}")
        passed, copied = [], []
        for value, (tensor, role) in zip(given, self._arrays, strict=True):
            passed.append(array := checked(value, tensor))
            if role != "in" and not array.flags.writeable:
                raise ValueError(f"{tensor.name} is read-only")
            if array.ctypes.data % FUNCTION_ALIGNMENT or not array.flags.c_contiguous:
                passed[-1] = _aligned(tensor)
                passed[-1][...] = array
                copied += [(array, passed[-1])] if role != "in" else []
        passed += [_aligned(self._result)] if self._result else []
        table = (ctypes.c_void_p * len(passed))(*(array.ctypes.data for array in passed))
        for value, (_, role) in zip(given, self._arrays, strict=True):
            if role != "in":
                mark_changed(value)
        self._run(table, None, None, 0, 1)
        for array, copy in copied:
            array[...] = copy
        return passed[-1][0] if self._result else None


def _aligned(tensor: Tensor) -> NDArray[Any]:
    memory = np.zeros(tensor.nbytes + FUNCTION_ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % FUNCTION_ALIGNMENT
    return memory[start : start + tensor.nbytes].view(tensor.dtype.storage).reshape(tensor.shape)
