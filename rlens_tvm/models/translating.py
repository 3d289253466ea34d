"""Imports one node of a model, so that none of its arguments can be overlooked.

A translator is a function from the node's arguments to our graph. It honours an argument by having
a parameter of that name. Any other argument must have its default value, or the node is refused.
As a second guard, the translation must agree with the node's own framework on several probes.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rlens_tvm.models.graph import Node, Unsupported, evaluate
from rlens_tvm.models.probes import agrees, probes
from rlens_tvm.support.errors import InputError

# Gives the node's first result, or a list of them all. It may ask for `result_shape`, the first's.
Translator = Callable[..., Any]
# From the values of the operands that vary, the framework's results by position.
Reference = Callable[[Mapping[Node, Tensor]], Mapping[int, Tensor]]


class Call(NamedTuple):
    operands: Sequence[Node]  # every tensor among the arguments
    positional: Sequence[Any]
    named: Mapping[str, Any]
    defaults: Mapping[str, Any]  # from the operator's schema


def translate(
    what: str, translator: Translator | None, call: Call, reference: Reference
) -> dict[int, Node]:
    """The results that `reference` gives, by position. `what` names the node in a refusal."""
    varying = [operand for operand in call.operands if not operand.is_constant]
    found: dict[int, Node] = {}
    try:
        if translator is None:
            raise Unsupported("there is no kernel for it")
        for probe in probes(varying):
            expected = reference(probe)
            found = found or _results(translator, call, expected)
            pairs = zip(evaluate(list(found.values()), probe), found, strict=True)
            if not all(agrees(got, expected[position]) for got, position in pairs):
                raise Unsupported("our result for it differs from its framework's")
    except Exception as error:  # torch and ONNX Runtime have no common base for theirs
        cause = str(error).strip().rpartition("\n")[2]
        reason = cause if isinstance(error, Unsupported) else f"it cannot be run ({cause:.200})"
        raise InputError(f"cannot import {what}: {reason}") from None
    return found


def _results(translator: Translator, call: Call, expected: Mapping[int, Tensor]) -> dict[int, Node]:
    parameters = inspect.signature(translator).parameters
    for name, value in call.named.items():
        if name not in parameters and (name not in call.defaults or value != call.defaults[name]):
            raise Unsupported(f"{name}={value} is not supported")
    named = {**call.defaults, **call.named, "result_shape": tuple(expected[min(expected)].shape)}
    made = translator(*call.positional, **{k: v for k, v in named.items() if k in parameters})
    results = dict(enumerate(made if isinstance(made, list) else [made]))
    found = {}
    for position, want in expected.items():
        if not (node := results.get(position)):
            raise Unsupported(f"its result number {position + 1} is not supported")
        if node.value.dtype != want.dtype:
            raise Unsupported.of_type(want)
        found[position] = node
    return found
