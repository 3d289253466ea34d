"""Runs a new library here: against the model that it came from, and to see where its time goes."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from rlens_tvm.ir.dtypes import FLOAT16, FLOAT32, INT8, UINT8
from rlens_tvm.models.codegen.loaded import LoadedModel
from rlens_tvm.models.codegen.program import typical_sizes
from rlens_tvm.models.frontend import probes
from rlens_tvm.models.frontend.probes import Probe
from rlens_tvm.models.graph.leeway import distance, leeways, longest_sum
from rlens_tvm.models.graph.nodes import Graph, evaluate, in_order
from rlens_tvm.models.graph.sizes import Binding
from rlens_tvm.models.graph.torch_types import dtype_of
from rlens_tvm.models.operators import found, quantized
from rlens_tvm.support.errors import FarmError, InputError, quote

# In a quantized model or in bfloat16, a value that rounds the other way moves all after it.
_COARSE = 0.1
HALF = 0.02  # a runtime may round a float16 model's values after every node
_TINY = 1e-30  # kernels flush what is far smaller to 0


def tolerance(graph: Graph, precision: str) -> float:
    return _COARSE if _quantizes(graph) or precision != "float32" else probes.TOLERANCE


def _quantizes(graph: Graph) -> bool:
    nodes = in_order(graph.ends)
    return any(node.op is quantized.QUANTIZE or node.attrs.get("rounds") for node in nodes)


def compare(graph: Graph, model: LoadedModel, precision: str) -> dict[str, float]:
    """Each output's largest difference from the model's on usual inputs.

    Raises if one is wrong, or if no input gives it a number.
    """
    check, inputs = _Comparison(graph, model, precision), graph.inputs.values()
    odd = {dim.name: min(dim.high, dim.low + 20 + dim.number) for dim in graph.dims}
    for binding in [odd, *[{}, {dim.name: dim.low for dim in graph.dims}] * bool(graph.dims)]:
        check.until_all_tell(binding)
    if unchecked := [name for name in graph.outputs if name not in check.differences]:
        raise InputError(
            f"the model gives {', '.join(map(quote, unchecked))} no number on any input that we "
            "tried, so a library could not be checked; name the other outputs with --output"
        )
    if not _quantizes(graph) and any(x.dtype.is_float for x in inputs):
        for kind, change in probes.HARD.items():  # a quantized model's ranges leave them no meaning
            for probe in probes.for_model(graph, odd, [change, change]):
                if check.run(probe, odd, f"an input with {kind}"):
                    break
    return check.differences


def _are_alike(some: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return [x.shape for x in some] == [x.shape for x in others]


def _is_as_near(name: str, error: Tensor, want: Tensor, moved: Tensor) -> bool:
    """As the model is to itself. A deep one, on inputs of no meaning, magnifies each rounding."""
    return bool(error.isfinite().all() and error.norm() <= moved.nan_to_num(0, 0).norm())


class _Comparison:
    def __init__(self, graph: Graph, model: LoadedModel, precision: str) -> None:
        self._graph, self._model, self._outputs = graph, model, graph.ends
        self._tolerance, self._bfloat16 = tolerance(graph, precision), precision != "float32"
        draws = any(node.op is found.NOISE for node in in_order(graph.ends))
        self._original = Graph.open_original() if draws else graph.open_original()
        self.differences: dict[str, float] = {}

    def until_all_tell(self, binding: Binding) -> None:
        """An output that is only ever zero, or partly NaN, is compared on every input."""
        left, is_first = set(self._graph.outputs), True
        for probe in probes.for_model(self._graph, binding, (*probes.USUAL, *probes.NARROW)):
            if not (results := self.run(probe, binding, "random inputs")):
                continue
            if is_first:
                self._against_file(probe, binding, *results)
            is_first = False
            for name, got, want in zip(self._graph.outputs, *results, strict=True):
                is_empty = not want.numel() and bool(self._graph.setters)  # for these values
                if name in left and ((is_number := want.isfinite()).any() or is_empty):
                    apart = 0 if is_empty else float(distance(got, want)[is_number].max())
                    self.differences[name] = max(self.differences.get(name, 0), apart)
                if probes.tells(want) or not (want.numel() or is_empty):
                    left.discard(name)
            if not left:
                return

    def run(
        self, probe: Probe, binding: Binding, what: str
    ) -> tuple[list[Tensor], list[Tensor]] | None:
        """The library's results and the model's, unless those are no inputs for it."""
        graph = self._graph
        for name in graph.inputs.keys() & graph.half_ports:
            probe[graph.inputs[name]] = probe[graph.inputs[name]].half().float()
        try:
            wanted = evaluate(self._outputs, probe, binding)[len(graph.setters) :]
            made = self._model.as_graph(
                {name: probe[x] for name, x in graph.inputs.items()}, binding
            )
        except (IndexError, ValueError):  # an index is out of range, or an integer is divided by 0
            return None
        results = [made[name] for name in graph.outputs]
        for number, name in enumerate(graph.outputs):
            if name in graph.half_ports and name not in graph.states.values():
                wanted[number] = wanted[number].half().float()
        if graph.setters and not _are_alike(results, wanted):  # a size hung on a rounding
            return None
        self._judge(probe, binding, results, wanted, wanted, f"the model's on {what}")
        return results, wanted

    def _against_file(
        self, probe: Probe, binding: Binding, results: Sequence[Tensor], own: Sequence[Tensor]
    ) -> None:
        """Its runtime has rough functions and plain sums, and ways of its own with a NaN."""
        theirs = self._original(list(probe.values()))
        if not theirs or (self._graph.setters and not _are_alike(results, theirs)):
            return
        rough = longest_sum(self._outputs) * FLOAT32.epsilon / 2
        rough = max(rough, self._tolerance, HALF * self._graph.half)
        wanted = [
            got if probes.agrees(got, want, rough, least=1e-2) else want
            for got, other in zip(results, theirs, strict=True)
            for want in [other.where(other.isfinite() & got.isfinite(), got)]
        ]
        self._judge(probe, binding, results, wanted, own, "ONNX Runtime's result for the file")

    def _judge(
        self,
        probe: Probe,
        binding: Binding,
        results: Sequence[Tensor],
        wanted: Sequence[Tensor],
        own: Sequence[Tensor],
        source: str,
    ) -> None:
        """`own` are the graph's results, round which the leeway is found."""
        names, errors = list(self._graph.outputs), list(map(distance, results, wanted))
        wrong, is_within = names, self._is_within
        if _quantizes(self._graph):
            is_within = _is_as_near
            wrong = [
                name
                for name, got, want in zip(names, results, wanted, strict=True)
                # A position or a truth follows from the last digits, which then need not agree.
                if dtype_of(want.dtype) in (FLOAT32, INT8, UINT8)
                and not probes.agrees(got, want, self._tolerance)
            ]
        for moved in leeways(self._outputs, probe, dict(binding), own, self._bfloat16):
            rows = zip(names, errors, wanted, moved, strict=True)
            if not (wrong := [k for k, *row in rows if k in wrong and not is_within(k, *row)]):
                break
        for number in map(names.index, wrong):
            apart = float(distance(results[number], wanted[number]).max())
            raise FarmError(
                f"the library's {quote(names[number])} differs from {source} by up to {apart:.3g}, "
                "so it was not written"
            )

    def _is_within(self, name: str, error: Tensor, want: Tensor, moved: Tensor) -> bool:
        """Errors seldom all come near the rule's limit, so a deep model is held to less."""
        if not want.is_floating_point():
            return bool(((error == 0) | (moved > 0)).all())
        closer = (moved / 10).clamp(min=self._tolerance * probes.magnitude(want))
        rounding = 8 * FLOAT32.epsilon * want.abs().nan_to_num(0, 0) + _TINY
        if name in self._graph.half_ports:
            rounding = FLOAT16.epsilon * (want.abs().nan_to_num(0, 0) + 2.0**-14)
        if error.norm() <= moved.norm() / 4 < math.inf:  # a few outputs may still come near
            closer = moved
        return bool((error <= moved.minimum(closer) + rounding).all())


def profile(graph: Graph, model: LoadedModel) -> list[dict[str, Any]]:
    """The time in each kind of step, the most first."""
    sizes = typical_sizes(graph.dims)
    for probe in probes.for_model(graph, sizes):
        with suppress(ValueError):
            given = model.prepare({name: probe[x] for name, x in graph.inputs.items()}, sizes)
            runs = [model.time_steps(*given) for _ in range(2)]
            counts, seconds = Counter(name for name, _ in runs[0]), Counter[str]()
            for (name, first), (_, second) in zip(*runs, strict=True):
                seconds[name] += min(first, second)
            return [{"step": k, "count": counts[k], "seconds": v} for k, v in seconds.most_common()]
    return []
