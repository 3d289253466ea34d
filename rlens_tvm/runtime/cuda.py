"""Calls a tuned CUDA kernel on torch's CUDA tensors."""

import ctypes
import struct
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from rlens_tvm.ir.binary import WITH_SCRATCH, Layout
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.runtime.arrays import is_torch, mark_changed, require_form
from rlens_tvm.runtime.kernel import Kernel
from rlens_tvm.support.errors import InputError

ON_GPU = "is_cuda"  # a tensor's attribute
ALIGNMENT = 16


class CudaKernel(Kernel):
    """Its work is queued on torch's current stream, on the device that holds the tensors."""

    def _prepare(self, layout: Layout) -> None:
        self._library = ctypes.CDLL(str(self._path))
        self._layout, self._table = layout, struct.Struct(f"{len(self._tensors)}P")
        run = layout.run + WITH_SCRATCH * bool(layout.scratch_bytes)
        self._pack_entry, self._run_entry = self._library[layout.pack], self._library[run]
        for entry in (self._pack_entry, self._run_entry):
            entry.argtypes = ctypes.c_char_p, *[ctypes.c_void_p] * 3
        self._sizes = [tensor.nbytes for tensor in self._tensors]

    def __repr__(self) -> str:
        return f"<rlens_tvm.Kernel {self.workload}, CUDA>"

    def tvm_module(self) -> Any:
        raise InputError("tvm_module() is for CPU kernels")

    @cached_property
    def _forms(self) -> list[tuple[Any, Any]]:
        torch = sys.modules["torch"]
        return [(torch.Size(t.shape), getattr(torch, t.dtype)) for t in self._tensors]

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        self._count(inputs, self._tensors[:-1])
        return self._run(None, inputs, out)

    def bind(self, *fixed: Any) -> Any:
        self._require_weights(fixed)
        kept = [value.clone() for value in map(_usable, fixed, self._fixed)]
        with sys.modules["torch"].cuda.device(device := kept[0].get_device()):
            packed = self._pack(kept[0], device)

        def layer(data: Any, *residual: Any, out: Any = None) -> Any:
            if len(inputs := (data, *kept, *residual)) != len(self._tensors) - 1:
                self._count_unbound(data, *residual)
            return self._run(packed, inputs, out)

        return layer

    def _addresses(self, tensors: Sequence[Any]) -> list[int] | None:
        """If the kernel can take them as they are. Every call passes here, so it must be quick."""
        first, found = tensors[0], []
        if not (is_torch(first) and getattr(first, ON_GPU)):
            return None
        kind, device = sys.modules["torch"].Tensor, first.device
        for x, (shape, dtype) in zip(tensors, self._forms, strict=False):
            fits = isinstance(x, kind) and x.dtype is dtype and x.shape == shape
            if not (fits and x.device == device and x.is_contiguous()) or x.is_neg():
                return None
            if (address := x.data_ptr()) % ALIGNMENT:
                return None
            found.append(address)
        return found

    def _run(self, packed: Any, inputs: Sequence[Any], out: Any) -> Any:
        if not (addresses := self._addresses(inputs if out is None else (*inputs, out))):
            return self._run_on_copies(packed, inputs, out)
        torch, device = sys.modules["torch"], inputs[0].get_device()
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self._run(packed, inputs, out)
        if out is None:
            out = inputs[0].new_empty(self._forms[-1][0], dtype=self._forms[-1][1])
            addresses.append(out.data_ptr())
        else:
            start, end = addresses[-1], addresses[-1] + self._sizes[-1]
            for address, size in zip(addresses[:-1], self._sizes, strict=False):
                if address < end and start < address + size:
                    return self._run_on_copies(packed, inputs, out)
            mark_changed(out)
        packed = self._pack(inputs[1], device) if self._packs and packed is None else packed
        scratch = _memory(out, self._layout.scratch_bytes)
        self._launch(self._run_entry, addresses, packed, scratch, device)
        return out

    def _run_on_copies(self, packed: Any, inputs: Sequence[Any], out: Any) -> Any:
        inputs = list(map(_usable, inputs, self._tensors))
        if out is not None:
            _require_on_gpu(out, self._tensors[-1])
        if len(devices := {str(t.device) for t in (*inputs, out) if t is not None}) > 1:
            raise ValueError(
                f"the tensors must be on one device, not on {', '.join(sorted(devices))}"
            )
        result = self._run(packed, inputs, None)
        if out is not None:
            out.detach().view(result.dtype).copy_(result)
        return result if out is None else out

    def _pack(self, weights: Any, device: int) -> Any:
        if (packed := _memory(weights, self._layout.packed_bytes)) is not None:
            addresses = [weights.data_ptr()] * len(self._tensors)
            self._launch(self._pack_entry, addresses, packed, None, device)
        return packed

    def _launch(
        self, entry: Any, tensors: list[int], packed: Any, scratch: Any, device: int
    ) -> None:
        # torch's public way to the stream makes an object, which takes longer than all the rest.
        stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(device)
        packed, scratch = (None if x is None else x.data_ptr() for x in (packed, scratch))
        if error := entry(self._table.pack(*tensors), packed, stream, scratch):
            raise RuntimeError(f"the CUDA driver did not launch {self.workload}: error {error}")


def _memory(like: Any, size: int) -> Any:
    return like.new_empty(size, dtype=sys.modules["torch"].uint8) if size else None


def _require_on_gpu(value: Any, tensor: Tensor) -> None:
    if not is_torch(value) or not getattr(value, ON_GPU):
        given = f"one on {value.device}" if is_torch(value) else type(value).__name__
        raise ValueError(f"{tensor.name} must be a torch CUDA tensor, not {given}")
    require_form(value, tensor)


def _usable(value: Any, tensor: Tensor) -> Any:
    _require_on_gpu(value, tensor)
    torch = sys.modules["torch"]
    value = value.detach().resolve_neg().view(getattr(torch, tensor.dtype))
    is_plain = value.is_contiguous() and value.data_ptr() % ALIGNMENT == 0
    return value if is_plain else value.clone(memory_format=torch.contiguous_format)
