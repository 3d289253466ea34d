"""Tuned matmul and softmax as differentiable torch operators."""

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import TuneOptions
from rlens_tvm.ir.dtypes import FLOAT_DTYPES
from rlens_tvm.models.graph.torch_types import TORCH_TYPES, dtype_of, type_name
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.softmax import Softmax
from rlens_tvm.ops.workload import Workload
from rlens_tvm.runtime.loader import load
from rlens_tvm.search.chosen import tune_or_raise

_FLOATS = [TORCH_TYPES[dtype] for dtype in FLOAT_DTYPES]
_Kernels = Callable[[Workload, str], Any]


class TorchOps:
    """Each new shape is tuned for `budget` seconds when it is first met, forward or backward.

    The store in `out` remembers it for later runs. A budget of 0 takes the default schedule.
    """

    def __init__(
        self, *, budget: float = 5.0, out: str | os.PathLike[str] = "rlens-out", threads: int = 1
    ) -> None:
        self._options = TuneOptions.checked(budget=budget, out=out, threads=threads)
        self._lock, self._kernels = threading.Lock(), cache(self._tune)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Like `torch.matmul`, for float32, float16 or bfloat16 with two or more dimensions."""
        a, b = _autocast(a), _autocast(b)
        if a.dtype != b.dtype or a.dtype not in _FLOATS:
            given = f"{type_name(a.dtype)} and {type_name(b.dtype)}"
            raise ValueError(f"both must be one of {', '.join(FLOAT_DTYPES)}, not {given}")
        if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2] or not a.numel() * b.numel():
            raise ValueError(f"cannot multiply matrices of {tuple(a.shape)} and {tuple(b.shape)}")
        lead = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        if b.ndim == 2:
            sides = [a.flatten(0, -2), b]
        else:
            sides = [x.expand(*lead, -1, -1).flatten(0, -3) for x in (a, b)]
        product: Tensor = _Matmul.apply(self._kernels, *sides)
        return product.view(*lead, a.shape[-2], b.shape[-1])

    def softmax(self, x: Tensor, dim: int = -1) -> Tensor:
        """Like `torch.softmax`, for float32, float16 or bfloat16. It computes in float32."""
        if x.dtype not in _FLOATS or not x.ndim * x.numel():
            given = f"{type_name(x.dtype)} of shape {tuple(x.shape)}"
            raise ValueError(f"expected {', '.join(FLOAT_DTYPES)} values, not {given}")
        rows = x.float().movedim(dim, -1)
        result: Tensor = _Softmax.apply(self._kernels, rows.reshape(-1, rows.shape[-1]))
        stays_wide = x.is_cuda and torch.is_autocast_enabled("cuda")  # but not under the CPU's
        return result.view(rows.shape).movedim(-1, dim).to(result.dtype if stays_wide else x.dtype)

    def _tune(self, workload: Workload, device: str) -> Any:
        changes: dict[str, Any] = {} if self._options.budget else {"budget": None, "trials": 1}
        if device == "cuda":
            changes |= {"target": "cuda", "require_gpu": True, "threads": 1}
        options = self._options.model_copy(update=changes)
        with self._lock:
            result = tune_or_raise([Entry(workload, model="torch")], options, quiet=True)
        assert result.artifact
        return load(result.artifact)


def _autocast(x: Tensor) -> Tensor:
    """An operand as `torch.autocast` would give it to a product."""
    is_cast = x.dtype in _FLOATS and torch.is_autocast_enabled(x.device.type)
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: _Kernels, a: Tensor, b: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(a, b)
        # A transposed view is read as it lies.
        ta, tb = (not x.is_contiguous() and x.mT.is_contiguous() for x in (a, b))
        workload = Matmul(a.shape[-2], b.shape[-1], a.shape[-1], a.shape[:-2].numel(), ta, tb)
        workload = replace(workload, dtype=dtype_of(a.dtype), out=dtype_of(a.dtype))
        pairs = zip((a.mT if ta else a, b.mT if tb else b), workload.tensors, strict=False)
        out = a.new_empty((*a.shape[:-1], b.shape[-1]))
        operands = (x.reshape(tensor.shape) for x, tensor in pairs)
        kernels(workload, a.device.type)(*operands, out=out.view(workload.tensors[-1].shape))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (a, b), (_, *needed) = ctx.saved_tensors, ctx.needs_input_grad
        products = zip(((gradient, b.mT), (a.mT, gradient)), needed, strict=True)
        return None, *(_Matmul.apply(ctx.kernels, *p) if need else None for p, need in products)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: _Kernels, x: Tensor) -> Tensor:
        ctx.kernels = kernels
        result: Tensor = kernels(Softmax(len(x), x.shape[1]), x.device.type)(x)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (result,) = ctx.saved_tensors
        workload = Softmax(len(result), result.shape[1], backward=True)
        return None, ctx.kernels(workload, result.device.type)(result, gradient)
