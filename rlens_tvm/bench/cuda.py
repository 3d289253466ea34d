"""Times a CUDA artifact against cuBLAS and cuDNN, as torch calls them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rlens_tvm.bench.libraries import TORCH, layouts
from rlens_tvm.bench.standings import (
    FLOAT16_SLACK,
    SAMPLE_SECONDS,
    SLACK,
    Peer,
    interleave,
    standings,
)
from rlens_tvm.ops.reference import expect, make_inputs
from rlens_tvm.ops.workload import Conv2d, Workload
from rlens_tvm.runtime import cuda
from rlens_tvm.runtime.kernel import Kernel
from rlens_tvm.support.process import Message

_LIBRARIES = {"matmul": "cuBLAS", "conv2d": "cuDNN", "softmax": "torch"}


def race_on_gpu(w: Workload, kernel: Kernel, seconds: float) -> Message:
    if not torch.cuda.is_available():
        raise ValueError("this torch has no CUDA; install a build that has")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    inputs = [torch.from_numpy(array).to(cuda.DEVICE_TYPE) for array in make_inputs(w, seed=1)]
    call, arguments = (kernel.bind(*inputs[1:]), inputs[:1]) if w.const else (kernel, inputs)
    out = call(*arguments)
    ours = Peer("ours", "", partial(call, *arguments, out=out))
    forms = [Peer(_LIBRARIES[w.kind], name, TORCH[w.kind](w, t)) for name, t in layouts(w, inputs)]
    _require_right_answers(w, inputs, out, forms)
    rough = {peer: min(_sample(peer.call, 1) for _ in range(3)) for peer in (ours, *forms)}
    entrants = {peer.library: peer for peer in (ours, min(forms, key=rough.__getitem__))}
    timers = {
        name: partial(_sample, peer.call, int(SAMPLE_SECONDS / rough[peer]) + 1)
        for name, peer in entrants.items()
    }
    return standings(interleave(timers, seconds), entrants) | {"peak_gflops": None, "blas": None}


def _require_right_answers(
    w: Workload, inputs: list[torch.Tensor], out: torch.Tensor, forms: list[Peer]
) -> None:
    """Every output, ours and the library's, against torch in float64."""
    _, wide = next(layouts(w, [tensor.double() for tensor in inputs]))
    want, tolerance = TORCH[w.kind](w, wide)(), expect(w, seed=1).tolerance
    ours = out.permute(0, 3, 1, 2) if isinstance(w, Conv2d) and w.layout == "nhwc" else out
    slack = FLOAT16_SLACK if w.has_float16 else SLACK
    entrants = [("our", ours, SLACK), *((f"{p.library}'s", p.call(), slack) for p in forms)]
    for name, got, allowed in entrants:
        close = torch.isclose(got.double(), want, torch.finfo(got.dtype).eps, allowed * tolerance)
        if wrong := int((~close).sum()):
            raise ValueError(f"{wrong} of {name} {out.numel()} outputs differ from torch's")


def _sample(call: Callable[[], Any], calls: int) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(calls):
        call()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3 / calls
