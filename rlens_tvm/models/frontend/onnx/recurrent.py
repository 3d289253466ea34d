"""ONNX's RNN, GRU and LSTM."""

import math
from collections.abc import Sequence
from typing import Any

from rlens_tvm.ir.dtypes import INT64
from rlens_tvm.models import operators as ops
from rlens_tvm.models.frontend.translation import Translator, slots
from rlens_tvm.models.graph.nodes import Node
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.operators import indexing
from rlens_tvm.models.operators.recurrent import ACTIVATIONS, RECUR, Cell

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _activations(names: Sequence[str], *parameters: Sequence[float]) -> list[Any]:
    """Each takes the next alpha and beta, if it has a use for them."""
    given = list(map(iter, parameters))
    for name in (name for name in names if name.lower() not in ACTIVATIONS):
        raise Unsupported(f"the activation {name} is not supported")
    return [(name, tuple(map(next, given, ACTIVATIONS[name][1]))) for name in map(str.lower, names)]


def _translator(kind: str) -> Translator:
    def translator(
        x: Node,
        weights: Node,
        recurrence: Node,
        *rest: Node | None,
        direction: str,
        hidden_size: int,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float = math.inf,
        layout: int = 0,
        linear_before_reset: int = 0,
        input_forget: int = 0,
    ) -> list[Node]:
        bias, lengths, h, c, peepholes = slots(rest, 5)
        x, *starts = (ops.move(v, 0, 1) if v and layout else v for v in (x, h, c))
        (steps, batch, _), count = x.shape, len(_USUAL[kind])
        acts = _activations(activations or _USUAL[kind] * 2, activation_alpha, activation_beta)
        lengths, sides = (
            ops.cast(lengths, INT64) if lengths else ops.full([batch], steps, INT64),
            [],
        )
        for side in range(2 if direction == "bidirectional" else 1):
            w, r = (indexing.select(v, 0, side) for v in (weights, recurrence))
            b, p, *states = (v and indexing.select(v, 0, side) for v in (bias, peepholes, *starts))
            shifts = ops.reshape(b or ops.full([2 * r.shape[0]], 0, x.dtype), [2, -1])
            own, later = (indexing.select(shifts, 0, n) for n in (0, 1))
            firsts = [state or ops.full([batch, hidden_size], 0, x.dtype) for state in states]
            forms = bool(linear_before_reset or input_forget), bool(side) or direction == "reverse"
            made = RECUR(
                ops.matmul(x, ops.permute(w, (1, 0))) + own,
                ops.permute(r, (1, 0)),
                ops.concat([later, p or ops.full([3 * hidden_size], 0, x.dtype)], 0),
                ops.concat([ops.unsqueeze(state, [0]) for state in firsts], 0),
                lengths,
                cell=Cell(kind, tuple(acts[side * count :][:count]), float(clip), *forms),
            )
            sides.append(ops.unsqueeze(made, [1]))
        whole = ops.concat(sides, 1)
        made_all = [
            ops.along(whole, 0, 0, steps),
            *(indexing.select(whole, 0, n) for n in (-2, -1)),
        ]
        return [ops.move(v, -2, 0) for v in made_all] if layout else made_all

    return translator


TRANSLATORS = {kind: _translator(kind) for kind in _USUAL}
