"""Calls a tuned kernel from Python."""

import ctypes
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlens_tvm import _native
from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.tensor import MAX_RANK, Tensor
from rlens_tvm.runtime.arrays import checked, is_torch, mark_changed

_run = _native.run


class Kernel:
    """What `load` returns. Arguments are NumPy arrays or torch tensors, with any strides."""

    def __init__(
        self,
        workload: str,
        tensors: tuple[Tensor, ...],
        library: Path,
        layout: Layout,
        threads: int,
    ) -> None:
        self._workload = workload
        self._threads = threads
        self._tensors = tensors
        self._fixed = tuple(tensor for tensor in tensors[1:-1] if tensor.name != "residual")
        self._packs = layout.packed_bytes > 0
        self._library = ctypes.CDLL(str(library))
        self._prepare(layout)

    def _prepare(self, layout: Layout) -> None:
        """Makes the `plan` of native/python.c."""
        entries = self._library[layout.pack], self._library[layout.run]
        words = [ctypes.cast(entry, ctypes.c_void_p).value for entry in entries]
        words += [layout.packed_bytes, layout.scratch_bytes, self._threads, len(self._tensors)]
        for tensor in self._tensors:
            letter, rank = np.dtype(tensor.dtype.storage).char, len(tensor.shape)
            words += [ord(letter), rank, *tensor.shape, *[0] * (MAX_RANK - rank)]
        self._plan = struct.pack(f"{len(words)}Q", *words)

    @property
    def workload(self) -> str:
        return self._workload

    def __repr__(self) -> str:
        return f"<rlens_tvm.Kernel {self.workload}, threads={self._threads}>"

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Computes from the data, the weights and then the workload's other inputs."""
        if out is not None and _run(self._plan, None, *inputs, out):
            return out
        self._count(inputs, self._tensors[:-1])
        return self._convert_and_run(None, inputs, out)

    def bind(self, *fixed: Any) -> Callable[..., Any]:
        """Takes all but the data and any residual, and packs the weights once.

        Later changes to those arrays have no effect.
        """
        self._require_weights(fixed)
        weights, *bias = map(_contiguous, fixed, self._fixed)
        packed = _native.pack(self._plan, weights) if self._packs else None
        kept = None if self._packs else weights.copy(), *(array.copy() for array in bias)

        def layer(data: Any, *residual: Any, out: Any = None) -> Any:
            """A kernel with its weights in place: call it with the data, and any residual."""
            if out is not None and _run(self._plan, packed, data, *kept, *residual, out):
                return out
            self._count_unbound(data, *residual)
            return self._convert_and_run(packed, (data, *kept, *residual), out)

        return layer

    def _require_weights(self, fixed: tuple[Any, ...]) -> None:
        if len(self._tensors) < 3:
            raise ValueError(f"{self.workload} has no weights to bind")
        self._count(fixed, self._fixed)

    def _count_unbound(self, *given: Any) -> None:
        self._count(given, (self._tensors[0], *self._tensors[1 + len(self._fixed) : -1]))

    def _count(self, given: tuple[Any, ...], wanted: tuple[Tensor, ...]) -> None:
        if len(given) != len(wanted):
            names = ", ".join(tensor.name for tensor in wanted)
            raise ValueError(f"expected {len(wanted)} arrays ({names}), got {len(given)}")

    def _convert_and_run(self, packed: object, inputs: tuple[Any, ...], out: Any) -> Any:
        wanted = self._tensors[-1]
        arrays = [
            None if packed is not None and number == 1 else _contiguous(value, tensor)
            for number, (value, tensor) in enumerate(zip(inputs, self._tensors, strict=False))
        ]
        target = None if out is None else checked(out, wanted)
        if target is not None and not target.flags.writeable:
            raise ValueError("out is read-only")
        mark_changed(out)  # a torch tensor is no buffer, so it always comes this way
        if target is not None and _run(self._plan, packed, *arrays, target):
            return out
        # There is no `out`, or it is strided or shares memory with an input.
        result = np.empty(wanted.shape, wanted.dtype.storage)
        if not _run(self._plan, packed, *arrays, result):
            raise ValueError(f"the arrays cannot be passed to {self.workload}")
        if target is not None:
            target[...] = result
            return out
        if not is_torch(inputs[0]):
            return (
                result.view(inputs[0].dtype) if wanted.dtype == self._tensors[0].dtype else result
            )
        torch = sys.modules["torch"]
        return torch.from_numpy(result).view(getattr(torch, wanted.dtype))


def _contiguous(value: Any, tensor: Tensor) -> NDArray[Any]:
    array = checked(value, tensor)
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
