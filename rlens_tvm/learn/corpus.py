"""Seeded workloads for training the pressure model. None is a row of the benchmark suites."""

import random
from collections.abc import Callable

from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.workload import Workload


def _gemm(draw: random.Random) -> str:
    m, n, k = draw.choice([8, 24, 60, 100, 200, 600]), *draw.choices([72, 200, 384, 640, 1100], k=2)
    dtype = draw.choice(["float32", "float32", "float16"])
    return f"matmul:M={m},N={n},K={k},const={draw.randrange(2)},dtype={dtype}"


def _dot(draw: random.Random) -> str:
    many, few, k = draw.choice([500, 2000]), draw.randint(1, 4), draw.choice([192, 1000])
    shape = draw.choice([f"M={many},N={few}", f"M={few},N={many},tb=1"])
    return f"matmul:{shape},K={k},dtype={draw.choice(['float32', 'float16'])}"


def _conv(draw: random.Random, c: int, k: int, size: int, more: str, layout: str = "") -> str:
    side, layout = draw.choice([12, 20, 30, 40, 60]), layout or draw.choice(["nchw", "nhwc"])
    shape = f"N=1,C={c},H={side},W={side},K={k},R={size},S={size},pad={size // 2}"
    return f"conv2d:{shape},layout={layout},const=1,{more}"


def _direct(draw: random.Random) -> str:
    c, k = draw.choice([4, 24, 80, 160]), draw.choice([48, 96, 192])
    return _conv(draw, c, k, draw.choice([1, 3, 5]), "stride=2")


def _winograd(draw: random.Random) -> str:
    c, k = draw.choices([48, 96, 192], k=2)
    return _conv(draw, c, k, 3, "")


def _depthwise(draw: random.Random, layout: str = "nhwc") -> str:
    c = draw.choice([64, 144, 384])
    return _conv(
        draw, c, c, draw.choice([3, 5, 7]), f"groups={c},stride={draw.randint(1, 2)}", layout
    )


def _narrow(draw: random.Random, spec: str) -> str:
    types = draw.choice(["int8", "int8,a=uint8", "int8,a=uint8,out=uint8,zero_a=1", "bfloat16"])
    return f"{spec.partition(',dtype=')[0]},dtype={types}"


def _attention(draw: random.Random, queries: list[int]) -> str:
    t, s, d = draw.choice(queries), draw.choice([100, 300, 700]), draw.choice([32, 48, 80, 128])
    heads = draw.choice(["H=4", "H=8,G=2"])
    return f"attention:B=1,{heads},T={t},S={max(s, t)},D={d},causal={draw.randrange(2)}"


_MAKERS: dict[str, Callable[[random.Random], str]] = {
    "gemm": _gemm,
    "dot": _dot,
    "direct": _direct,
    "winograd": _winograd,
    "depthwise": _depthwise,
    "planar": lambda draw: _depthwise(draw, "nchw"),
    "narrow_gemm": lambda draw: _narrow(draw, _gemm(draw)),
    "narrow_direct": lambda draw: _narrow(draw, _direct(draw)),
    "flash": lambda draw: _attention(draw, [64, 100, 300]),
    "decode": lambda draw: _attention(draw, [1, 2, 4]),
}
TRAINED_FAMILIES = tuple(_MAKERS)


def draw_workload(family: str, draw: random.Random) -> Workload:
    return parse_workload(_MAKERS[family](draw))


def draw_layer(draw: random.Random) -> Workload:
    """As in a deep network, where channels grow as the image shrinks."""
    side, width = draw.choice([(6, 640), (10, 384), (16, 256), (24, 160), (32, 128), (48, 64)])
    size, stride = draw.choice([(1, 1), (1, 1), (1, 1), (3, 1), (3, 1), (3, 2)])
    c, k = (width * draw.choice([1, 2, 4] if size == 1 else [1]) for _ in range(2))
    shape = f"C={c},H={side * stride},W={side * stride},K={k},R={size},S={size},pad={size // 2}"
    ending = f"bias=1,act=relu,residual={draw.randrange(2) * (size == 1)},cold={draw.randrange(2)}"
    return parse_workload(f"conv2d:N=1,{shape},stride={stride},layout=nhwc,const=1,{ending}")


def draw_gpu_workload(draw: random.Random) -> Workload:
    m, n, k = draw.choices([72, 250, 384, 1001, 2560], k=3)
    dtype = draw.choice(["float32", "float32", "float16", "float16", "bfloat16", "int8"])
    common, m = f"dtype={dtype},bias={draw.randrange(2)}", draw.choice([m, m, m, 1, 4])
    matmul = f"matmul:M={m},N={n},K={k},ta={draw.randrange(2)},tb={draw.randrange(2)},{common}"
    conv = _conv(
        draw, draw.choice([3, 24, 96]), draw.choice([48, 192]), draw.choice([1, 3]), common
    )
    softmax = f"softmax:M={m},N={n * draw.randint(1, 4)},backward={draw.randrange(2)}"
    depthwise = (
        f"conv2d:N=1,C=96,H=28,W=28,K=96,groups=96,R={(size := draw.choice([3, 5]))},S={size},"
        f"pad=1,stride={draw.randint(1, 2)},layout={draw.choice(['nchw', 'nhwc'])},{common}"
    )
    return parse_workload(draw.choice([*[matmul] * 4, conv, conv, depthwise, softmax]))
