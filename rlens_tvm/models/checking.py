"""Runs a new library here: against the model that it came from, and to see where its time goes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from rlens_tvm.models.graph import Graph, Node, evaluate, in_order
from rlens_tvm.models.layers import TYPICAL
from rlens_tvm.models.loaded import LoadedModel
from rlens_tvm.models.probes import COARSE_TOLERANCE, TOLERANCE, agrees, difference, probes, tells
from rlens_tvm.models.sizes import Binding
from rlens_tvm.support.errors import FarmError, quote


def tolerance(graph: Graph, precision: str) -> float:
    quantizes = any(node.op == "quantize" for node in in_order(list(graph.outputs.values())))
    return COARSE_TOLERANCE if quantizes or precision != "float32" else TOLERANCE


def typical_sizes(graph: Graph) -> dict[str, int]:
    """One item of a batch, and about as many tokens as the kernels were tuned for."""
    return {
        dim.name: max(dim.low, 1 if "batch" in dim.name.lower() else min(dim.high, TYPICAL))
        for dim in graph.dims
    }


def trials(graph: Graph, binding: Binding) -> Iterator[tuple[dict[Node, Tensor], list[Tensor]]]:
    """Inputs that the model accepts, with its results."""
    for probe in probes(list(graph.inputs.values()), binding, plain=True):
        with suppress(IndexError):
            yield probe, evaluate(list(graph.outputs.values()), probe, binding)


def compare(graph: Graph, model: LoadedModel, precision: str) -> dict[str, float]:
    """Each output's largest difference from the model's, on the first probe that can tell."""
    allowed, differences = tolerance(graph, precision), dict[str, float]()
    odd = {dim.name: min(dim.high, dim.low + 20 + dim.number) for dim in graph.dims}
    for binding in [{}, *[odd, {dim.name: dim.low for dim in graph.dims}] * bool(graph.dims)]:
        left = {
            name
            for name, node in graph.outputs.items()
            # A position or a truth follows from the last digits, which then need not agree.
            if allowed == TOLERANCE or node.dtype in (torch.float32, torch.int8, torch.uint8)
        }
        for probe, wanted in trials(graph, binding):
            try:
                results = model(list(probe.values()))
            except ValueError:  # it divides by an input's zero
                continue
            for name, got, want in zip(graph.outputs, results, wanted, strict=True):
                if name in left and tells(want):
                    left.remove(name)
                    differences[name] = max(differences.get(name, 0), difference(got, want))
                    if not agrees(got, want, allowed):
                        raise FarmError(
                            f"the library's {quote(name)} differs from the model's by "
                            f"{differences[name]:.3g}, so it was not written; try --no-winograd"
                        )
            if not left:
                break
    return differences


def profile(graph: Graph, model: LoadedModel) -> list[dict[str, Any]]:
    """The time in each kind of step, the most first."""
    for probe in probes(list(graph.inputs.values()), typical_sizes(graph), plain=True):
        with suppress(ValueError):
            runs = [model.time_steps(list(probe.values())) for _ in range(2)]
            counts, seconds = Counter(name for name, _ in runs[0]), Counter[str]()
            for (name, first), (_, second) in zip(*runs, strict=True):
                seconds[name] += min(first, second)
            return [{"step": k, "count": counts[k], "seconds": v} for k, v in seconds.most_common()]
    return []
