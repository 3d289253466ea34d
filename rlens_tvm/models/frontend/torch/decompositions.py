"""How torch's other operators are written in its core ones.

Most are torch's own. Those here keep an infinity or a NaN where eager torch has it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten
_NEAREST = aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d
_LINEAR = aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d


@cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize() | get_decompositions(_NEAREST)
    flash = aten._scaled_dot_product_flash_attention_for_cpu.default

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **more: Any,
    ) -> Any:
        if not is_causal or dropout_p or more.get("attn_mask") is not None:
            return table[flash](q, k, v, dropout_p, is_causal, **more)
        return _causal_attention(q, k, v, more.get("scale"))

    return {
        **table,
        **{op.default: _linear_resize for op in _LINEAR},
        **{op.vec: _linear_resize_by_list for op in _LINEAR},
        aten._safe_softmax.default: _safe_softmax,
        flash: attention,
    }


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Attention's softmax, which gives zeros for a row that is all masked."""
    return torch.where(x.amax(dim, keepdim=True) == -math.inf, 0.0, x.softmax(dim, dtype))


def _causal_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Later keys' scores are replaced. torch would add to them, and so let a NaN through."""
    if (sharing := q.shape[1] // k.shape[1]) > 1:
        k, v = (x.repeat_interleave(sharing, 1) for x in (k, v))
    scores = q @ k.mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    is_later = torch.arange(k.shape[2]) > torch.arange(q.shape[2]).unsqueeze(1)
    scores = scores.masked_fill(is_later, -math.inf)
    out = _safe_softmax(scores, -1) @ v
    out = out.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)  # laid out as by torch's own
    return out, scores.logsumexp(-1)


def _linear_resize(
    x: Tensor, size: Sequence[int], align_corners: bool, *scales: float | None
) -> Tensor:
    """A sum of two weighted values along each axis. torch's takes their difference."""
    y = x.float() if x.dtype != torch.float64 else x
    for axis, out, scale in zip(range(2, x.ndim), size, (*scales, None, None, None), strict=False):
        if out == (length := x.shape[axis]):
            continue
        steps = torch.arange(out).to(y.dtype)
        if align_corners:
            at = steps * ((length - 1) / max(1, out - 1))
        else:
            at = ((steps + 0.5) * (1 / scale if scale else length / out) - 0.5).clamp(min=0)
        low = at.long().clamp(max=length - 1)
        part = (at - low).clamp(0, 1)
        # A weight of 0 would make a NaN of an infinity, so then both taps halve the same value.
        high = (low + (part > 0)).clamp(max=length - 1)
        part = torch.where(high > low, part, 0.5).view(-1, *[1] * (x.ndim - 1 - axis))
        y = y.index_select(axis, low) * (1 - part) + y.index_select(axis, high) * part
    y = y if x.is_floating_point() else y.round()
    return y.to(x.dtype, copy=True, memory_format=suggest_memory_format(x))


def _linear_resize_by_list(
    x: Tensor, size: Sequence[int] | None, align_corners: bool, scales: Sequence[float] | None
) -> Tensor:
    out = upsample_compute_output_size(x.shape, size, scales)
    return _linear_resize(x, out, align_corners, *scales or ())
