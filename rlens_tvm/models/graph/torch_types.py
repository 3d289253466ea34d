"""Between our number types and torch's, which have the same names."""

import torch

from rlens_tvm.ir.dtypes import FLOAT32, INT64, DType
from rlens_tvm.models.graph.refusals import Unsupported

_BY_NAME = {str(own): own for own in vars(torch).values() if isinstance(own, torch.dtype)}
TORCH_TYPES = {dtype: _BY_NAME[f"torch.{dtype}"] for dtype in DType}
_OURS = {own: dtype for dtype, own in TORCH_TYPES.items()}
CARRIED = {TORCH_TYPES[dtype] for dtype in DType if dtype.is_carried}
WHAT_IS_CARRIED = "models are compiled in float32, bool and integers"


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _OURS:
        raise unsupported_type(dtype)
    return _OURS[dtype]


def unsupported_type(dtype: torch.dtype) -> Unsupported:
    return Unsupported(f"a tensor of it is {type_name(dtype)}, and {WHAT_IS_CARRIED}")


def carried(dtype: DType) -> DType:
    """What a library holds a constant of that type as."""
    return dtype if dtype.is_carried else FLOAT32 if dtype.is_float else INT64
