"""The run behind `bench MODEL.onnx`: the whole exported model against ONNX Runtime."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from rlens_tvm.bench.race import race_calls
from rlens_tvm.bench.standings import Peer
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.models.compiling import compile_program, read_model
from rlens_tvm.models.loaded import LoadedModel
from rlens_tvm.models.planning import plan
from rlens_tvm.models.probes import agrees, probes, tells
from rlens_tvm.runtime.loading import why_not_here
from rlens_tvm.support.errors import FarmError, InputError, quote
from rlens_tvm.tuning.options import Options

RACE_SECONDS = 60.0


def bench_models(paths: Sequence[str], options: Options) -> Iterator[dict[str, Any]]:
    for path in (path for path in paths if not path.lower().endswith(".onnx")):
        raise InputError(f"models race ONNX Runtime, and {quote(path)} is not a .onnx file")
    return (_bench(path, options) for path in paths)


def _bench(path: str, options: Options) -> dict[str, Any]:
    graph = read_model(path, options)
    library, target, choices = compile_program(plan(graph), options, "bench", quiet=False)
    if reason := why_not_here(target):
        raise InputError(f"bench runs the model here, but it {reason}")
    from rlens_tvm.bench.onnx_runtime import model_call

    model = LoadedModel(library, options.threads)
    for probe in probes(list(graph.inputs.values())):
        feeds = dict(zip(graph.inputs, probe.values(), strict=True))
        ours, theirs = (
            partial(model, list(feeds.values())),
            model_call(path, feeds, options.threads),
        )
        pairs = list(zip(ours(), map(torch.from_numpy, theirs()), strict=True))
        if all(tells(want) for _, want in pairs):
            break
    else:
        raise InputError(f"{quote(path)} gives NaNs or only zeros for every input that was tried")
    if not all(agrees(*pair) for pair in pairs):
        raise FarmError(f"our results for {quote(path)} differ from ONNX Runtime's")
    peers = [Peer("ours", "", ours), Peer("ONNX Runtime", "", theirs)]
    return {
        "schema": SCHEMA,
        "workload": path,
        "threads": options.threads,
        "untuned": sum(not choice.tuned for choice in choices.values()),
        "scratch_bytes": library.arena_bytes + options.threads * library.thread_bytes,
        "difference": max(float((a - b).where(a != b, 0).abs().max()) for a, b in pairs),
        **race_calls(peers, RACE_SECONDS, options.threads),
    }
