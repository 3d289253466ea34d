"""What a kernel should give, by torch in float64, and the manual's rule on accuracy."""

import re

import ml_dtypes
import numpy as np
import torch

from rlens_tvm.ops.attention import Attention
from rlens_tvm.ops.blocked import Blocked
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.softmax import Softmax

RULE = 1e-4


def random_inputs(spec, seed=0):
    """Integers take any value, and one in four is an extreme. bfloat16 is ml_dtypes's."""
    random, workload = np.random.default_rng(seed), parse_workload(spec)

    def draw(number, tensor):
        if number in workload.given:
            return workload.given[number]
        if tensor.dtype.is_float:
            dtype = ml_dtypes.bfloat16 if tensor.dtype == "bfloat16" else tensor.dtype
            return random.uniform(-1, 1, tensor.shape).astype(dtype)
        low, high = {"int8": (-128, 127), "uint8": (0, 255), "int32": (-9999, 9999)}[tensor.dtype]
        values = random.integers(low - 40, high + 40, tensor.shape, endpoint=True)
        return values.clip(low, high).astype(tensor.dtype)

    return [draw(*pair) for pair in enumerate(workload.tensors[:-1])]


def torch_answer(spec, inputs):
    """The whole output in float64, before any rounding, by torch and by none of our code."""
    w, named = parse_workload(spec), {}
    for tensor, array in zip(w.tensors, inputs, strict=False):
        array = array.view(ml_dtypes.bfloat16) if tensor.dtype == "bfloat16" else array
        named[tensor.name] = torch.from_numpy(array.astype(np.float64))
    x, *others = named.values()
    if isinstance(w, Softmax) and w.backward:
        return torch._softmax_backward_data(others[0], x, -1, x.dtype).numpy()
    if isinstance(w, Softmax):
        return torch.softmax(x, -1).numpy()
    if isinstance(w, Blocked):
        q = others[0] if w.bits == 8 else torch.stack([others[0] % 16, others[0] // 16], -1)
        centred = q.view(w.N, -1, w.block) - (
            named["zeros"][..., None] if w.zeros else 2 ** (w.bits - 1)
        )
        return (x @ (centred * named["scales"][..., None]).flatten(1).T).numpy()
    if isinstance(w, Attention):
        return torch_attention(w, **named).numpy()
    x, weights, zero_b = x - named.get("zero_a", 0), others[0], named.get("zero_b", torch.zeros(1))
    weights = weights.clip(-64, 64) if w.clip_b else weights
    if isinstance(w, Matmul):
        out = (x.mT if w.ta else x) @ ((weights.mT if w.tb else weights) - zero_b)
    else:
        x = x.permute(0, 3, 1, 2) if w.layout == "nhwc" else x
        x, weights = (
            torch.nn.functional.pad(x, (0, w.trail[1], 0, w.trail[0])),
            weights - zero_b.view(-1, 1, 1, 1),
        )
        out = torch.conv2d(x, weights, None, w.stride, w.pad, w.dilation, w.groups).movedim(1, -1)
    bias, scale, requantizes = (
        named.get("bias", 0),
        named.get("scale", 1),
        w.out in ("int8", "uint8"),
    )
    out = ((out + bias) * scale if requantizes else out * scale + bias) + named.get("residual", 0)
    out = out if w.act == "none" else getattr(torch.nn.functional, w.act)(out)
    if requantizes:
        out = (out + named.get("zero_out", 0)).clip(np.iinfo(w.out).min, np.iinfo(w.out).max)
    return (out.movedim(-1, 1) if getattr(w, "layout", "") == "nchw" else out).numpy()


def attention_weights(w, q, k, mask=0, fill=None):
    scores = q @ k.repeat_interleave(w.sharing, 1).mT / w.D**0.5
    scores = (scores if fill is None else fill.where(fill < 0, scores)) + mask
    is_hidden = torch.full((w.T, w.S), w.causal).triu(w.S - w.T + 1)
    scores = scores.masked_fill(is_hidden, -np.inf)
    is_blind = (scores == -np.inf).all(-1, keepdim=True) & (not w.strict)
    return scores.softmax(-1).masked_fill(is_blind, 0), is_hidden


def torch_attention(w, q, k, v, mask=0, fill=None):
    weights, is_hidden = attention_weights(w, q, k, mask, fill)
    v = v.repeat_interleave(w.sharing, 1)
    return (weights[..., None] * v[:, :, None].masked_fill(is_hidden[..., None], 0)).sum(-2)


def assert_computes(spec, kernel, atol=5e-5):
    inputs, out = random_inputs(spec), parse_workload(spec).tensors[-1].dtype
    got = kernel(*inputs).view(ml_dtypes.bfloat16 if out == "bfloat16" else out).astype(np.float64)
    rtol = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 4e-3}.get(out, 0)
    atol = {"int32": 0, "int8": 0.5001, "uint8": 0.5001}.get(out, atol)
    want = torch_answer(spec, inputs)
    if isinstance(w := parse_workload(spec), Blocked):  # its weights reach 255
        atol = (0.04 if w.round_a else 1e-5) * 2 ** (w.bits + 4 * w.zeros) * w.K**0.5 / 4
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)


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
