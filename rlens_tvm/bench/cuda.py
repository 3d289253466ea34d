"""Times a CUDA artifact against cuBLAS and cuDNN, as torch calls them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rlens_tvm.bench.libraries import LIBRARIES, as_tensors
from rlens_tvm.bench.standings import (
    NARROW_SLACK,
    SAMPLE_SECONDS,
    SLACK,
    Peer,
    interleave,
    standings,
)
from rlens_tvm.ops.reference import expect, make_inputs
from rlens_tvm.ops.workload import Operator
from rlens_tvm.runtime import cuda
from rlens_tvm.runtime.kernel import Kernel
from rlens_tvm.support.process import Message


def race_on_gpu(w: Operator, kernel: Kernel, seconds: float) -> Message:
    if not torch.cuda.is_available():
        raise ValueError("this torch has no CUDA; install a build that has")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    inputs = [tensor.to(cuda.DEVICE_TYPE) for tensor in as_tensors(w, make_inputs(w, seed=1))]
    call, arguments = (kernel.bind(*inputs[1:]), inputs[:1]) if w.const else (kernel, inputs)
    out = call(*arguments)
    ours = Peer("ours", "", partial(call, *arguments, out=out))
    theirs = LIBRARIES[w.kind]
    form = theirs.forms(w)["torch"]
    forms = [Peer(theirs.on_gpu, name, form(w, t)) for name, t in theirs.layouts(w, inputs)]
    _require_right_answers(w, inputs, out, forms)
    rough = {peer: min(_sample(peer.call, 1) for _ in range(3)) for peer in (ours, *forms)}
    entrants = {peer.library: peer for peer in (ours, min(forms, key=rough.__getitem__))}
    timers = {
        name: partial(_sample, peer.call, int(SAMPLE_SECONDS / rough[peer]) + 1)
        for name, peer in entrants.items()
    }
    return standings(interleave(timers, seconds), entrants) | {"peak_gflops": None, "blas": None}


def _require_right_answers(
    w: Operator, inputs: list[torch.Tensor], out: torch.Tensor, forms: list[Peer]
) -> None:
    """Every output, ours and the library's, against torch in float64."""
    theirs, slack = LIBRARIES[w.kind], NARROW_SLACK if w.is_narrow else SLACK
    _, wide = next(theirs.layouts(w, [tensor.double() for tensor in inputs]))
    want = theirs.as_output(w, theirs.forms(w)["torch"](w, wide)())
    tolerance = expect(w, seed=1).tolerance
    entrants = [("our", out, SLACK)]
    entrants += [(f"{p.library}'s", theirs.as_output(w, p.call()), slack) for p in forms]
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
