"""Calls a tuned CUDA kernel on torch's CUDA tensors."""

import ctypes
import sys
from functools import partial
from pathlib import Path
from typing import Any

from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.runtime.arrays import is_torch, require_form
from rlens_tvm.runtime.kernel import Kernel

DEVICE_TYPE = "cuda"
ALIGNMENT = 16


class CudaKernel(Kernel):
    """Its work is queued on torch's current stream, on the device that holds the tensors."""

    def __init__(
        self,
        workload: str,
        tensors: tuple[Tensor, ...],
        library: Path,
        layout: Layout,
        threads: int,
    ) -> None:
        super().__init__(workload, tensors, library, layout, threads)
        self._layout, self._table = layout, ctypes.c_void_p * len(tensors)
        self._entries = {name: self._library[name] for name in (layout.pack, layout.run)}

    def __repr__(self) -> str:
        return f"<rlens_tvm.Kernel {self.workload}, CUDA>"

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        self._count(inputs, self._tensors[:-1])
        fixed = list(map(_usable, inputs[1:], self._fixed))
        return self._run(self._pack(fixed), fixed, inputs[0], *inputs[1 + len(fixed) :], out=out)

    def bind(self, *fixed: Any) -> Any:
        self._require_weights(fixed)
        kept = [value.clone() for value in map(_usable, fixed, self._fixed)]
        return partial(self._run, self._pack(kept), kept)

    def _pack(self, fixed: list[Any]) -> Any:
        if not self._packs:
            return None
        torch = sys.modules["torch"]
        packed = torch.empty(self._layout.packed_bytes, dtype=torch.uint8, device=fixed[0].device)
        self._launch(self._layout.pack, [fixed[0], fixed[0]], packed)
        return packed

    def _run(self, packed: Any, fixed: list[Any], data: Any, *more: Any, out: Any = None) -> Any:
        torch, wanted = sys.modules.get("torch"), self._tensors[-1]
        self._count_unbound(data, *more)
        inputs = [
            _usable(data, self._tensors[0]),
            *fixed,
            *(_usable(r, self._tensors[-2]) for r in more),
        ]
        if out is not None:
            _require_on_gpu(out, wanted)
        if len(devices := {str(t.device) for t in (*inputs, out) if t is not None}) > 1:
            raise ValueError(
                f"the tensors must be on one device, not on {', '.join(sorted(devices))}"
            )
        result = out
        if out is None or not _is_plain(out) or any(_overlap(out, other) for other in inputs):
            result = inputs[0].new_empty(wanted.shape, dtype=getattr(torch, wanted.dtype))
        self._launch(self._layout.run, [*inputs, result], packed)
        if out is not None and result is not out:
            out.detach().copy_(result)
        return result if out is None else out

    def _launch(self, name: str, tensors: list[Any], packed: Any) -> None:
        cuda = sys.modules["torch"].cuda
        table = self._table(*(tensor.data_ptr() for tensor in tensors))
        with cuda.device(tensors[0].device):
            pointers = (
                None if packed is None else packed.data_ptr(),
                cuda.current_stream().cuda_stream,
            )
            if error := self._entries[name](table, *map(ctypes.c_void_p, pointers)):
                raise RuntimeError(f"the CUDA driver did not launch {self.workload}: error {error}")


def _require_on_gpu(value: Any, tensor: Tensor) -> None:
    if not is_torch(value) or value.device.type != DEVICE_TYPE:
        given = f"one on {value.device}" if is_torch(value) else type(value).__name__
        raise ValueError(f"{tensor.name} must be a torch CUDA tensor, not {given}")
    require_form(value, tensor)


def _usable(value: Any, tensor: Tensor) -> Any:
    _require_on_gpu(value, tensor)
    return value if _is_plain(value) else value.new_empty(value.shape).copy_(value.detach())


def _is_plain(value: Any) -> bool:
    return bool(value.is_contiguous() and value.data_ptr() % ALIGNMENT == 0)


def _overlap(a: Any, b: Any) -> bool:
    return bool(-a.nbytes < a.data_ptr() - b.data_ptr() < b.nbytes)
