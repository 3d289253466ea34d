"""The run behind `bench MODEL.onnx`: the whole model against the runtimes that are installed."""

import importlib.util
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from rlens_tvm.bench import convnet
from rlens_tvm.bench.race import race_calls, rough_seconds
from rlens_tvm.bench.standings import Peer
from rlens_tvm.config.options import Options
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.ir.spec import whole_number
from rlens_tvm.models import checks
from rlens_tvm.models.codegen.loaded import LoadedModel
from rlens_tvm.models.codegen.program import typical_sizes
from rlens_tvm.models.compiler import compile_program, read_model
from rlens_tvm.models.frontend import probes
from rlens_tvm.models.frontend.probes import Probe
from rlens_tvm.models.graph.leeway import distance
from rlens_tvm.models.graph.nodes import Graph, evaluate
from rlens_tvm.models.graph.sizes import Binding
from rlens_tvm.models.passes.planner import plan
from rlens_tvm.runtime.loader import why_not_here
from rlens_tvm.support.errors import FarmError, InputError, quote, suggest

RACE_SECONDS = 30.0  # for all of a model's rows
_log = logging.getLogger(__name__)
_Runner = Callable[[dict[str, Array]], Any]


def bench_models(
    paths: Sequence[str], options: Options, at: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Each of `at` gives some of the sizes that vary, for one row."""
    for path in (path for path in paths if not path.lower().endswith(".onnx")):
        raise InputError(f"models race ONNX Runtime, and {quote(path)} is not a .onnx file")
    return (row for path in paths for row in _bench(path, options, at))


def _sizes(graph: Graph, text: str) -> dict[str, int]:
    sizes, dims = typical_sizes(graph.dims), {dim.name: dim for dim in graph.dims}
    for item in filter(str.strip, text.split(",")):
        name, _, size = (part.strip() for part in item.rpartition("="))
        if name not in dims:
            raise InputError(f"--at takes sizes that vary, not {quote(item)}{suggest(name, dims)}")
        sizes[name] = whole_number(f"--at {quote(name)}", size, dims[name].low, dims[name].high)
    return sizes


def _openvino(path: str, options: Options) -> _Runner:
    import openvino

    # Unless told, it would take bfloat16 wherever the CPU has it.
    precision = {"float32": "f32", "bfloat16": "bf16"}[options.precision]
    settings = {"INFERENCE_NUM_THREADS": options.threads, "INFERENCE_PRECISION_HINT": precision}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


def _bench(path: str, options: Options, at: Sequence[str]) -> Iterator[dict[str, Any]]:
    graph = read_model(path, options)
    bindings = [_sizes(graph, text) for text in at]
    program = plan(graph, options.precision, options.threads)
    library, (choices,) = compile_program(program, options, "bench", quiet=False)
    if reason := why_not_here(choices.target):
        raise InputError(f"bench runs the model here, but it {reason}")
    from rlens_tvm.bench.onnx_runtime import model_runner

    model = LoadedModel(library, options.threads)
    runners = {"ONNX Runtime": model_runner(path, options.threads)}
    if importlib.util.find_spec("openvino"):
        try:
            runners["OpenVINO"] = _openvino(path, options)
        except RuntimeError as error:
            _log.warning("leaving out OpenVINO: %.300s", " ".join(str(error).split()))
    for binding in bindings:
        peers, largest = _entrants(path, graph, binding, model, runners, options)
        yield {
            "schema": SCHEMA,
            "workload": path,
            "dims": binding,
            "threads": options.threads,
            "untuned": sum(not choice.tuned for choice in choices.layers.values()),
            "scratch_bytes": library.arena_bytes + options.threads * library.thread_bytes,
            "difference": largest,
            **race_calls(peers, RACE_SECONDS / len(bindings), options.threads),
        }


def _entrants(
    path: str,
    graph: Graph,
    binding: dict[str, int],
    model: LoadedModel,
    runners: dict[str, _Runner],
    options: Options,
) -> tuple[list[Peer], float]:
    """With our largest difference from ONNX Runtime. Its int8 sums may saturate."""
    if not (trial := next(_telling_trials(graph, binding), None)):
        raise InputError(f"{quote(path)} gives NaNs or only zeros for every input that was tried")
    inputs, allowed = list(trial[0].values()), checks.tolerance(graph, options.precision)
    inputs = [
        x.half() if name in graph.half_ports else x
        for name, x in zip(graph.inputs, inputs, strict=True)
    ]
    allowed = max(allowed, checks.HALF * graph.half)
    feeds = {name: x.numpy() for name, x in zip(graph.inputs, inputs, strict=True)}
    got, theirs = model(inputs), list(map(torch.from_numpy, runners["ONNX Runtime"](feeds)))
    wanted = theirs if allowed == probes.TOLERANCE else trial[1]
    if not all(
        probes.agrees(x.to(want.dtype), want, allowed) for x, want in zip(got, wanted, strict=True)
    ):
        raise FarmError(f"our results for {quote(path)} differ from the model's")
    peers = [Peer(name, "", partial(runner, feeds)) for name, runner in runners.items()]
    peers += _convnet_peers(path, inputs[0].numpy(), theirs[0], options.threads)
    apart = max(float(distance(*pair).max()) for pair in zip(got, theirs, strict=True))
    return [Peer("ours", "", partial(model, inputs)), *peers], apart


def _convnet_peers(path: str, x: Array, wanted: torch.Tensor, threads: int) -> list[Peer]:
    """Each one's fastest form, of those that agree with ONNX Runtime."""
    try:
        steps = convnet.of_model(path)
    except convnet.NoConvnet:
        return []
    fastest: dict[str, tuple[float, Peer]] = {}
    for peer in convnet.peers(steps, x, threads):
        got = torch.as_tensor(peer.result())
        if got.numel() != wanted.numel() or not probes.agrees(got.reshape_as(wanted), wanted, 1e-2):
            _log.warning("leaving out %s (%s): its results differ", peer.library, peer.form)
        elif (seconds := rough_seconds(peer)) < fastest.get(peer.library, [math.inf])[0]:
            fastest[peer.library] = seconds, peer
    return [peer for _, peer in fastest.values()]


def _telling_trials(graph: Graph, binding: Binding) -> Iterator[tuple[Probe, list[torch.Tensor]]]:
    for probe in probes.for_model(graph, binding):
        with suppress(IndexError):
            if all(
                map(
                    probes.tells,
                    wanted := evaluate(graph.ends, probe, binding)[len(graph.setters) :],
                )
            ):
                yield probe, wanted
