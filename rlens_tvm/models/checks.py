"""Runs a new library here: against the model that it came from, and to see where its time goes."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from rlens_tvm.ir.dtypes import FLOAT32, INT8, UINT8
from rlens_tvm.models.codegen.loaded import LoadedModel
from rlens_tvm.models.codegen.program import TYPICAL
from rlens_tvm.models.frontend import probes
from rlens_tvm.models.frontend.probes import Probe
from rlens_tvm.models.graph.leeway import distance, leeways, longest_sum
from rlens_tvm.models.graph.nodes import Graph, evaluate, in_order
from rlens_tvm.models.graph.sizes import Binding
from rlens_tvm.models.graph.torch_types import dtype_of
from rlens_tvm.models.operators import quantized
from rlens_tvm.support.errors import FarmError, InputError, quote

# In a quantized model or in bfloat16, a value that rounds the other way moves all after it.
_COARSE = 0.1
_TINY = 1e-30  # kernels flush what is far smaller to 0


def tolerance(graph: Graph, precision: str) -> float:
    return _COARSE if _quantizes(graph) or precision != "float32" else probes.TOLERANCE


def _quantizes(graph: Graph) -> bool:
    return any(node.op is quantized.QUANTIZE for node in in_order(list(graph.outputs.values())))


def typical_sizes(graph: Graph) -> dict[str, int]:
    """One item of a batch, and about as many tokens as the kernels were tuned for."""
    return {
        dim.name: max(dim.low, 1 if "batch" in dim.name.lower() else min(dim.high, TYPICAL))
        for dim in graph.dims
    }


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


class _Comparison:
    def __init__(self, graph: Graph, model: LoadedModel, precision: str) -> None:
        self._graph, self._model, self._outputs = graph, model, list(graph.outputs.values())
        self._tolerance, self._bfloat16 = tolerance(graph, precision), precision != "float32"
        self._original = graph.open_original()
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
                if name in left and (is_number := want.isfinite()).any():
                    apart = float(distance(got, want)[is_number].max())
                    self.differences[name] = max(self.differences.get(name, 0), apart)
                if not want.numel() or probes.tells(want):
                    left.discard(name)
            if not left:
                return

    def run(
        self, probe: Probe, binding: Binding, what: str
    ) -> tuple[list[Tensor], list[Tensor]] | None:
        """The library's results and the model's, unless those are no inputs for it."""
        try:
            wanted = evaluate(self._outputs, probe, binding)
            results = self._model(list(probe.values()))
        except (IndexError, ValueError):  # an index is out of range, or an integer is divided by 0
            return None
        self._judge(probe, binding, results, wanted, wanted, f"the model's on {what}")
        return results, wanted

    def _against_file(
        self, probe: Probe, binding: Binding, results: Sequence[Tensor], own: Sequence[Tensor]
    ) -> None:
        """Its runtime has rough functions and plain sums, and ways of its own with a NaN."""
        if not (theirs := self._original(list(probe.values()))):
            return
        rough = max(self._tolerance, longest_sum(self._outputs) * FLOAT32.epsilon / 2)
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
        names = list(self._graph.outputs)
        if _quantizes(self._graph):
            wrong = [
                name
                for name, got, want in zip(names, results, wanted, strict=True)
                # A position or a truth follows from the last digits, which then need not agree.
                if dtype_of(want.dtype) in (FLOAT32, INT8, UINT8)
                and not probes.agrees(got, want, self._tolerance)
            ]
        else:
            errors = list(map(distance, results, wanted))
            for moved in leeways(self._outputs, probe, binding, own, self._bfloat16):
                rows = zip(names, errors, wanted, moved, strict=True)
                wrong = [name for name, *row in rows if not self._is_within(*row)]
                if not wrong:
                    break
        for number in map(names.index, wrong):
            apart = float(distance(results[number], wanted[number]).max())
            raise FarmError(
                f"the library's {quote(names[number])} differs from {source} by up to {apart:.3g}, "
                "so it was not written"
            )

    def _is_within(self, error: Tensor, want: Tensor, moved: Tensor) -> bool:
        """Errors seldom all come near the rule's limit, so a deep model is held to less."""
        if not want.is_floating_point():
            return bool(((error == 0) | (moved > 0)).all())
        closer = (moved / 10).clamp(min=self._tolerance * probes.magnitude(want))
        rounding = 8 * FLOAT32.epsilon * want.abs().nan_to_num(0, 0) + _TINY
        return bool((error <= moved.minimum(closer) + rounding).all())


def profile(graph: Graph, model: LoadedModel) -> list[dict[str, Any]]:
    """The time in each kind of step, the most first."""
    for probe in probes.for_model(graph, typical_sizes(graph)):
        with suppress(ValueError):
            runs = [model.time_steps(list(probe.values())) for _ in range(2)]
            counts, seconds = Counter(name for name, _ in runs[0]), Counter[str]()
            for (name, first), (_, second) in zip(*runs, strict=True):
                seconds[name] += min(first, second)
            return [{"step": k, "count": counts[k], "seconds": v} for k, v in seconds.most_common()]
    return []
