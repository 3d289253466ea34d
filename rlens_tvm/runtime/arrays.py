"""The arrays that users pass to a loaded kernel or function."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlens_tvm.ir.tensor import Tensor


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def mark_changed(value: Any) -> None:
    """Autograd cannot see our writes, and would make gradients from a saved tensor's new values."""
    if is_torch(value):
        sys.modules["torch"].autograd.graph.increment_version(value)


def require_form(value: Any, tensor: Tensor) -> None:
    shape, dtype = tuple(value.shape), str(value.dtype).removeprefix("torch.")
    if shape != tensor.shape or dtype not in (tensor.dtype, tensor.dtype.storage):
        raise ValueError(
            f"{tensor.name} must be {tensor.dtype} of shape {tensor.shape}, "
            f"not {dtype} of shape {shape}"
        )


def checked(value: Any, tensor: Tensor) -> NDArray[Any]:
    """`value` as a NumPy view of its own memory, if it has the tensor's shape and type."""
    from_torch = is_torch(value)
    if not from_torch and not isinstance(value, np.ndarray):
        try:
            value = np.from_dlpack(value)
        except (AttributeError, BufferError, RuntimeError, TypeError):
            raise ValueError(
                f"{tensor.name} must be a NumPy array, a torch tensor or a DLPack tensor on the "
                f"CPU, not {type(value).__name__}"
            ) from None
    storage = tensor.dtype.storage
    if value.shape != tensor.shape or (from_torch or value.dtype != storage):
        require_form(value, tensor)
    if from_torch and value.device.type != "cpu":
        raise ValueError(f"{tensor.name} must be on the CPU, not on {value.device}")
    if from_torch:
        value = value.detach()
    if storage != tensor.dtype:
        value = value.view(getattr(sys.modules["torch"], storage) if from_torch else storage)
    array: NDArray[Any] = value.numpy() if from_torch else value
    return array
