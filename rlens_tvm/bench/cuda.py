"""Checks CUDA kernels against torch, and times them beside cuBLAS and cuDNN as torch calls them.

A pack holds this file too, so it imports nothing of ours and runs on Python 3.6. Its `task` is what
search/packs/gpu_race.py writes.
"""

import ctypes
import time
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

Json = Any
DEVICE = "cuda"
ROUNDS, MOST_ROUNDS = 8, 200
SAMPLE_SECONDS, MOST_CALLS = 1e-3, 200
WAITING_HERTZ = 4e9  # three times such a GPU's clock, so that its wait outlasts the queueing


def require_cuda() -> None:
    if not torch.cuda.is_available():
        raise ValueError("this torch has no CUDA; install a build that has")


def matmul_layouts(w: Any, inputs: Json) -> Json:
    """The inputs in each way that a library may like them, by name, on a GPU or a CPU."""
    data, weights, *bias = inputs
    a, b = (x.transpose(-1, -2) if t else x for x, t in ((data, w.ta), (weights, w.tb)))
    yield "", [a, b, *bias]
    if w.const:
        other = b.contiguous() if w.tb else b.transpose(-1, -2).contiguous().transpose(-1, -2)
        yield "B transposed", [a, other, *bias]


def conv_layouts(w: Any, inputs: Json) -> Json:
    (data, weights, *bias), last = inputs, torch.channels_last
    data = data.permute(0, 3, 1, 2) if w.layout == "nhwc" else data
    yield "NCHW", [data.contiguous(), weights, *bias]
    weights = weights.contiguous(memory_format=last) if w.const else weights
    yield "NHWC", [data.contiguous(memory_format=last), weights, *bias]


def _linear(w: Any, tensors: Json) -> Json:
    """Each way to compute it but for the activation, by name."""
    if w.kind == "matmul":
        product: Any = torch._int_mm if tensors[0].dtype == torch.int8 else torch.matmul
        if w.bias:
            product = partial(torch.addmm if w.batch == 1 else torch.baddbmm, tensors[2])
        return {name: partial(product, *own[:2]) for name, own in matmul_layouts(w, tensors)}
    rest = tensors[2] if w.bias else None, w.stride, w.pad, w.dilation, w.groups
    forms = conv_layouts(w, tensors)
    return {name: partial(functional.conv2d, *own[:2], *rest) for name, own in forms}


def library_calls(w: Any, tensors: Json) -> Json:
    if w.kind == "softmax" and w.backward:
        y, dy = tensors
        like = y if str(torch.__version__).startswith("1.10.") else y.dtype  # a Nano's or TX2's
        return {"": lambda: torch._softmax_backward_data(dy, y, -1, like)}
    if w.kind == "softmax":
        return {"": lambda: torch.softmax(tensors[0], -1)}

    def finished(call: Any) -> Any:
        result = call() if w.act == "none" else getattr(functional, w.act)(call())
        return result.permute(0, 2, 3, 1) if getattr(w, "layout", "") == "nhwc" else result

    return {name: partial(finished, call) for name, call in _linear(w, tensors).items()}


def _ours(kernel: Json, w: Any, inputs: Json, out: Any) -> Any:
    library, layout = ctypes.CDLL(kernel["library"]), kernel["layout"]
    memories = [
        out.new_empty(layout[f"{n}_bytes"], dtype=torch.uint8) for n in ("packed", "scratch")
    ]
    table = (ctypes.c_void_p * (len(inputs) + 1))(*(x.data_ptr() for x in (*inputs, out)))

    def launch(entry: Any) -> None:
        packed, scratch = (x.data_ptr() for x in memories)
        pointers = packed, torch.cuda.current_stream().cuda_stream, scratch
        error = entry(table, *map(ctypes.c_void_p, pointers))
        if error:
            raise ValueError(f"the CUDA driver did not launch our kernel: error {error}")

    def call() -> Any:
        for entry in entries[getattr(w, "const", 0) :]:
            launch(entry)
        return out

    entries = library[layout["pack"]], library[kernel["run"]]
    launch(entries[0])
    return call


def _timer(call: Any) -> Any:
    """Calls are queued ahead of the GPU, so that no time of Python's or of launching is in them."""
    has_graphs = hasattr(torch.cuda, "graph") and not (torch.version.cuda or "").startswith("10.")

    def sampler(count: int) -> Any:
        def calls() -> None:
            for _ in range(count):
                call()

        keep_busy, work = _in_a_graph(calls) if has_graphs else _after_a_wait(calls)

        def sample() -> float:
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            keep_busy()
            start.record()
            work()
            stop.record()
            stop.synchronize()
            return float(start.elapsed_time(stop)) / 1e3 / count

        return sample

    return sampler(min(MOST_CALLS, int(SAMPLE_SECONDS / sampler(1)()) + 1))


def _in_a_graph(calls: Any) -> Any:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        calls()
    return graph.replay, graph.replay


def _after_a_wait(calls: Any) -> Any:
    """For a Jetson Nano or TX2: torch has no graphs before CUDA 11."""
    began = time.monotonic()
    calls()
    cycles = int((time.monotonic() - began) * WAITING_HERTZ)
    return partial(torch.cuda._sleep, cycles), calls


def _random(shape: Json, dtype: Any) -> Any:
    if dtype.is_floating_point:
        return (2 * torch.rand(shape, device=DEVICE) - 1).to(dtype)
    ends = torch.iinfo(dtype)
    return torch.randint(ends.min, ends.max + 1, shape, dtype=dtype, device=DEVICE)


def _require_right(name: str, got: Any, want: Any, tolerance: float) -> None:
    rounding = torch.finfo(got.dtype).eps if got.is_floating_point() else 0
    wrong = int((~torch.isclose(got.double(), want, rounding, tolerance)).sum())
    if wrong:
        raise ValueError(f"{wrong} of {name} {got.numel()} outputs differ from torch's")


def race(task: Json, seconds: float) -> Json:
    """Seconds a call in each round, for each of our kernels and for the library's fastest form.

    Every output of each is first compared with torch's in float64.
    """
    require_cuda()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    w, name = SimpleNamespace(**task["workload"]), task["library"]
    *inputs, out = (_random(shape, getattr(torch, dtype)) for shape, dtype in task["tensors"])
    want = next(iter(library_calls(w, [x.double() for x in inputs]).values()))()
    ours = {key: _ours(kernel, w, inputs, out) for key, kernel in task["kernels"].items()}
    for call in ours.values():
        out.fill_(float("nan") if out.is_floating_point() else -1)
        _require_right("our", call(), want, task["tolerance"])
    theirs = {}
    for form, call in library_calls(w, inputs).items():
        try:
            _require_right(f"{name}'s", call(), want, task["library_tolerance"])
        except RuntimeError as error:  # it lacks this type or shape
            refusal = str(error).strip().partition("\n")[0]
        else:
            theirs[form] = call
    if not theirs:
        raise ValueError(f"{name} cannot compute it: {refusal}")
    forms = {form: _timer(call) for form, call in theirs.items()}
    best = min(forms, key=lambda form: min(forms[form]() for _ in range(3)))
    timers = [(name, forms[best]), *((key, _timer(call)) for key, call in ours.items())]
    samples: Json = {key: [] for key, _ in timers}
    deadline = time.monotonic() + seconds
    while len(samples[name]) < (MOST_ROUNDS if time.monotonic() < deadline else ROUNDS):
        for key, timer in timers:
            samples[key].append(timer())
        timers.reverse()
    return {"library": name, "form": best, "samples": samples}
