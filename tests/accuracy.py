"""The manual's rule on accuracy, judged by torch in float64."""

import re

import ml_dtypes
import numpy as np
import torch
from support import attention_weights, torch_answer, torch_attention

from rlens_tvm.ops.attention import Attention
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.softmax import Softmax

RULE = 1e-4


def plant(kind, x, random):
    """In place."""
    spots = tuple(random.integers(0, size, 1 + x.size // 400) for size in x.shape)
    if kind == "zeros":
        x *= random.random([random.choice([1, size]) for size in x.shape]) < 0.5
    elif kind == "scales":
        x *= 10 ** -random.uniform(0, 3, [random.choice([1, size]) for size in x.shape])
    else:
        x[spots] = min(kind, float(ml_dtypes.finfo(x.dtype).max)) if np.isfinite(kind) else kind


def own_sizes(spec, inputs):
    """The sum of the magnitudes of each output's terms."""
    w, sizes = parse_workload(spec), [np.abs(x) for x in inputs]
    if isinstance(w, Softmax) and w.backward:
        return sizes[0] * (sizes[1] + (sizes[0] * sizes[1]).sum(1, keepdims=True))
    if isinstance(w, Softmax):
        return torch_answer(spec, inputs)
    if not isinstance(w, Attention):
        return torch_answer(re.sub(r"act=\w+", "act=none", spec), sizes)
    q, k, v, *rest = (torch.from_numpy(x).double() for x in inputs)
    masks = dict(zip(w.masks, rest, strict=True))
    # A score's own rounding moves its weight, in any float32 softmax.
    products = q.abs() @ k.abs().repeat_interleave(w.sharing, 1).mT / w.D**0.5
    counts = attention_weights(w, q, k, **masks)[0] > 0
    doubt = products.where(counts & (masks.get("fill", 0) >= 0), 0).amax(-1, keepdim=True)
    return (torch_attention(w, q, k, v.abs(), **masks) * (1 + doubt / 100)).numpy()


def assert_keeps_the_rule(spec, kernel, inputs):
    out = parse_workload(spec).tensors[-1].dtype
    stored = ml_dtypes.bfloat16 if out == "bfloat16" else np.dtype(out)
    with np.errstate(all="ignore"):
        got, want = kernel(*inputs).view(stored).astype(np.float64), torch_answer(spec, inputs)
        least = max(1e-30, float(ml_dtypes.finfo(stored).smallest_subnormal))
        allowed = RULE * own_sizes(spec, inputs) + out.epsilon * np.abs(want) + least
        is_close = np.isfinite(want) & (np.abs(got - want) <= allowed)
        is_same = (got == want.astype(stored)) | (np.isnan(got) & np.isnan(want))
    wrong = ~(is_close | is_same)
    assert not wrong.any(), (np.argwhere(wrong)[:3], got[wrong][:3], want[wrong][:3])
