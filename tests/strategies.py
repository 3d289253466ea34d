"""Hypothesis strategies for workloads and schedules."""

import re

from hypothesis import strategies as st

from rlens_tvm.backends.catalog import FAMILIES
from rlens_tvm.ops.operators import parse_workload

SMALL_KNOBS = {"mr": 9, "nv": 3, "kc": 40, "mc": 30, "nc": 70, "band": 5, "split": 3, "unroll": 4}
SMALL_KNOBS |= {
    "tm": 8,
    "tn": 8,
    "ty": 8,
    "tx": 8,
    "bk": 16,
    "stages": 3,
    "tk": 8,
    "th": 5,
    "block": 96,
}
SMALL_KNOBS |= dict.fromkeys(("wm", "wn", "wy", "wx", "wk"), 2)
FLOATS, INT8 = ("float32", "float16", "bfloat16"), ("int8",)
_RESIDUAL = st.sampled_from(["", "", ",residual=1"])


@st.composite
def _common(draw, types, residual):
    def some(*names):
        return "".join(f",{name}={draw(st.integers(0, 1))}" for name in names)

    dtype, acts = draw(st.sampled_from(types)), ["none", "relu", "relu6", "gelu", "silu"]
    if dtype != "int8":
        out, more = draw(st.sampled_from(FLOATS)), f",b={draw(st.sampled_from([dtype, *types]))}"
    else:
        out = draw(st.sampled_from(["int32", "int32", "float32", "int8", "uint8"]))
        more = f",a={draw(st.sampled_from(['int8', 'uint8']))}{some('zero_a', 'zero_b', 'clip_b')}"
        acts = acts if out == "float32" else acts[:2]
    more += some("zero_out") if "int8" in out else draw(_RESIDUAL) * residual
    return f"dtype={dtype},out={out},act={draw(st.sampled_from(acts))}{some('bias', 'const')}{more}"


@st.composite
def matmuls(draw, types=FLOATS):
    m, n, k = (draw(st.sampled_from([1, 2, 3, 4, 7, 16, 17, 31, 48, 53, 83])) for _ in range(3))
    batch, ta, tb = draw(st.integers(1, 3)), draw(st.integers(0, 1)), draw(st.integers(0, 1))
    return f"matmul:M={m},N={n},K={k},batch={batch},ta={ta},tb={tb},{draw(_common(types, True))}"


@st.composite
def convs(draw, kind, types=FLOATS):
    def pair(low, high):
        return draw(st.integers(low, high)), draw(st.integers(low, high))

    channels = st.sampled_from([1, 2, 3, 8, 13, 16, 19, 35])
    groups, c, k = draw(st.integers(1, 3)), draw(channels), draw(channels)
    size, stride, pad, dilation = pair(1, 4), pair(1, 3), pair(0, 3), pair(1, 2)
    layout = "nchw" if kind == "planar" else draw(st.sampled_from(["nchw", "nhwc"]))
    if kind in ("depthwise", "planar"):
        groups, c, k = c, 1, 1
    elif kind == "winograd":
        size, stride, dilation = draw(st.just((3, 3)) | st.just(pair(1, 7))), pair(1, 2), (1, 1)
    elif kind == "pointwise":
        groups, size, pad = 1, (1, 1), (0, 0)
        stride = stride if layout == "nhwc" and draw(st.booleans()) else (1, 1)
    h, w = (
        max(1, (size[i] - 1) * dilation[i] + 1 - 2 * pad[i]) + draw(st.integers(0, 10 + 15 * i))
        for i in range(2)
    )
    shape = {"stride": stride, "pad": pad, "dilation": dilation}
    shape["trail"] = (0, 0) if kind == "pointwise" else pair(0, 1)
    common = draw(_common(types, layout == "nhwc"))
    return (
        f"conv2d:N={draw(st.integers(1, 2))},C={c * groups},H={h},W={w},K={k * groups},"
        f"R={size[0]},S={size[1]},{','.join(f'{name}={a}x{b}' for name, (a, b) in shape.items())},"
        f"groups={groups},layout={layout},{common}"
    )


def softmaxes():
    return st.builds(
        "softmax:M={},N={},backward={}".format,
        st.integers(1, 20),
        st.integers(1, 150),
        st.integers(0, 1),
    )


@st.composite
def attentions(draw):
    t, s = (draw(st.sampled_from([1, 2, 5, 16, 17, 40, 67])) for _ in range(2))
    d, groups = draw(st.sampled_from([1, 3, 8, 20, 32, 35])), draw(st.integers(1, 2))
    heads = f"B={draw(st.integers(1, 2))},H={groups * draw(st.integers(1, 3))},G={groups}"
    flags = ",".join(
        f"{flag}={draw(st.integers(0, 1))}" for flag in ("causal", "mask", "fill", "strict")
    )
    return f"attention:{heads},T={t},S={s},D={d},{flags}"


@st.composite
def blocked(draw):
    m, n = (draw(st.sampled_from([1, 2, 3, 7, 17, 53])) for _ in range(2))
    block, bits = draw(st.sampled_from([16, 32, 64, 256])), draw(st.sampled_from([4, 4, 8]))
    flags = ",".join(f"{flag}={draw(st.integers(0, 1))}" for flag in ("zeros", "half", "round_a"))
    k = block * draw(st.integers(1, 11))
    return f"blocked:M={m},N={n},K={k},bits={bits},block={block},{flags}"


@st.composite
def scheduled(draw, workloads, family):
    """A spec and any schedule of the family for it, sensible or not."""
    spec = draw(workloads.filter(lambda s: family in FAMILIES[family].variants(parse_workload(s))))
    knobs = (
        f"{name}={draw(st.integers(low, min(high, SMALL_KNOBS.get(name, high))))}"
        for name, (low, high) in FAMILIES[family].knob_ranges().items()
    )
    return spec, f"{family}:{','.join(knobs)}"


FAMILY_CASES = {
    "gemm": scheduled(matmuls(), "gemm"),
    "pointwise": scheduled(convs("pointwise"), "gemm"),
    "direct": scheduled(convs("any"), "direct"),
    "depthwise": scheduled(convs("depthwise"), "depthwise"),
    "planar": scheduled(convs("planar"), "planar"),
    "winograd": scheduled(convs("winograd"), "winograd"),
    "dot": scheduled(matmuls(), "dot"),
    "softmax": scheduled(softmaxes(), "rows"),
    "flash": scheduled(attentions(), "flash"),
    "decode": scheduled(attentions(), "decode"),
    "int8 blocks": scheduled(blocked(), "blocks"),
    "int8 depthwise": scheduled(convs("depthwise", INT8), "depthwise"),
    "int8 gemm": scheduled(matmuls(INT8) | convs("pointwise", INT8), "narrow_gemm"),
    "int8 winograd": scheduled(convs("winograd", INT8), "narrow_winograd"),
    "int8 direct": scheduled(convs("any", INT8), "narrow_direct"),
}


def word_cases(dtype):
    """For the families that use dot-product instructions."""
    gemm = scheduled(matmuls((dtype,)), "narrow_gemm")
    return gemm | scheduled(convs("any", (dtype,)), "narrow_direct")


def gpu_cases(family):
    def products(types):
        kinds = [matmuls(types), *(convs(k, types) for k in ("any", "pointwise", "depthwise"))]
        return st.one_of(kinds).map(lambda spec: re.sub(r",(zero_[ab]|clip_b|b)=\w+", "", spec))

    workloads = softmaxes() if family == "lanes" else products(FLOATS) | products(INT8)
    return scheduled(workloads, family)
