"""Imports one node of a model, so that none of its arguments can be overlooked.

A translator is a function from the node's arguments to our graph. It honours an argument by having
a parameter of that name. Any other argument must have its default value, or the node is refused.
As a second guard, the translation must agree with the node's own framework on several probes.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rlens_tvm.models.frontend import probes
from rlens_tvm.models.frontend.probes import Probe
from rlens_tvm.models.graph.leeway import longest_sum
from rlens_tvm.models.graph.nodes import INPUT, SIZES, Node, evaluate
from rlens_tvm.models.graph.refusals import Mismatch, OutOfBounds, Refusal, Unsupported
from rlens_tvm.models.graph.sizes import varies
from rlens_tvm.models.graph.torch_types import dtype_of, unsupported_type

# Gives the node's first result, or a list of them all. It may ask for `results`, the positions of
# those that are used, and for the first one's `result_type` and `result_shape`. That shape is the
# one at the example sizes, unless the call offers a better.
Translator = Callable[..., Any]
# From the values of the operands that vary, the framework's results by position.
Reference = Callable[[Mapping[Node, Tensor]], Mapping[int, Tensor]]


class Call(NamedTuple):
    what: str  # names the node in a refusal
    operator: str
    operands: Sequence[Node]  # every tensor among the arguments
    positional: Sequence[Any]
    named: Mapping[str, Any]
    offered: Mapping[str, Any]  # the defaults of the operator's schema, and what else is known
    pinned: Mapping[Node, Tensor] = {}  # operands that only these values suit
    is_random: bool = False


def translate(translator: Translator | None, call: Call, reference: Reference) -> dict[int, Node]:
    """The results that `reference` gives, by position."""
    found: dict[int, Node] = {}
    expected: Mapping[int, Tensor] = {}
    floors: dict[int, float] = {}  # from the first probe: a framework's sigmoid is coarse near 0

    def holds(probe: Probe, wanted: Mapping[int, Tensor]) -> bool:
        try:
            pairs = zip(evaluate(list(found.values()), probe), found, strict=True)
        except OutOfBounds:
            return True
        if call.is_random:
            return all(got.shape == wanted[n].shape for got, n in pairs)
        return all(probes.agrees(got, wanted[n], least=floors.get(n, 0)) for got, n in pairs)

    try:
        for probe, expected in _answers(call, reference):
            if translator is None:
                raise Unsupported
            found = found or _results(translator, call, expected)
            floors = floors or {n: min(1e-2, probes.magnitude(x)) for n, x in expected.items()}
            if holds(probe, expected):
                continue
            is_long = longest_sum(list(found.values()), call.operands) > probes.FEW_TERMS
            if not (is_long and holds(thin := probes.thinned(probe), reference(thin))):
                raise Unsupported("our result for it differs from its framework's")
    except Exception as error:  # torch and ONNX Runtime have no common base for theirs
        cause = error if isinstance(error, Unsupported) else _cannot_run(error, call, bool(found))
        refusal = Refusal(call.what, call.operator, cause if translator else None)
        is_fixed = not any(varies(x.shape) or x.op is SIZES for x in call.operands)
        is_fixed &= not (translator and "find" in inspect.signature(translator).parameters)
        if is_fixed and all(isinstance(x, Tensor) for x in expected.values()):
            refusal.stand_ins = {n: Node(INPUT, x, tuple(x.shape)) for n, x in expected.items()}
        raise refusal from None
    return found


def _cannot_run(error: Exception, call: Call, is_translated: bool) -> Unsupported:
    said, shapes = str(error).strip().rpartition("\n")[2], [list(x.shape) for x in call.operands]
    reason = f"it cannot be run ({said:.200})"
    if is_translated or not varies(shapes):
        return Unsupported(reason)
    return Mismatch(f"{reason} on the shapes {' and '.join(map(str, shapes))}")


def _answers(call: Call, reference: Reference) -> Iterator[tuple[Probe, Mapping[int, Tensor]]]:
    """For each probe that the framework accepts; it may not take an integer as an index."""
    varying = [operand for operand in dict.fromkeys(call.operands) if not operand.is_known]
    answered, errors = False, []
    for turn, probe in enumerate(probes.for_node(varying)):
        if answered and turn >= (probes.VARIED if varying else 1):
            return
        probe |= {x: value for x, value in call.pinned.items() if x in probe}
        try:
            expected = reference(probe)
        except Exception as error:
            errors.append(error)
            continue
        answered = True
        yield probe, expected
    if not answered:
        raise errors[0]


def _results(translator: Translator, call: Call, expected: Mapping[int, Tensor]) -> dict[int, Node]:
    parameters = inspect.signature(translator).parameters
    for name, value in call.named.items():
        if name not in parameters and (name not in call.offered or value != call.offered[name]):
            raise Unsupported(f"{name}={value} is not supported")
    first = expected[min(expected)]
    known = {"results": list(expected), "result_shape": first.shape}
    named = {**known, "result_type": dtype_of(first.dtype), **call.offered, **call.named}
    made = translator(*call.positional, **{k: v for k, v in named.items() if k in parameters})
    results = dict(enumerate(made if isinstance(made, list) else [made]))
    found = {}
    for position, want in expected.items():
        if not (node := results.get(position)):
            raise Unsupported(f"its result number {position + 1} is not supported")
        if node.value.dtype != want.dtype:
            raise unsupported_type(want.dtype)
        found[position] = node
    return found


def slots(inputs: Sequence[Any], count: int) -> list[Any]:
    """The first so many of a node's inputs, with None for those that it leaves out."""
    return [*inputs, *[None] * count][:count]
