"""ONNX's RNN, GRU and LSTM, with a step in the graph for each of a fixed number of tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rlens_tvm.models import operators as ops
from rlens_tvm.models.frontend.translation import Translator
from rlens_tvm.models.graph.nodes import Node
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.operators import indexing

MOST_STEPS = 256
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_BY_NAME = {op.name: op for op in (ops.SIGMOID, ops.TANH, ops.RELU)}
_Activations = Sequence[Callable[[Node], Node]]
# From the input's part of each gate, a function for the state's part, the states and any settings.
_Cell = Callable[..., list[Node]]


def _plain(acts: _Activations, given: list[Node], recur: Any, h: Node) -> list[Node]:
    return [acts[0](given[0] + recur(0, h))]


def _gated(
    acts: _Activations, given: list[Node], recur: Any, h: Node, *, resets_last: bool
) -> list[Node]:
    update, reset = (acts[0](given[n] + recur(n, h)) for n in (0, 1))
    new = acts[1](given[2] + (reset * recur(2, h) if resets_last else recur(2, reset * h)))
    return [(-update + 1) * new + update * h]


def _long(
    acts: _Activations, given: list[Node], recur: Any, h: Node, c: Node, *, peepholes: Any
) -> list[Node]:
    def gate(n: int, cell: Node) -> Node:
        return acts[0](ops.affine(given[n] + recur(n, h), None, peepholes and peepholes[n] * cell))

    c = gate(2, c) * c + gate(0, c) * acts[1](given[3] + recur(3, h))
    return [gate(1, c) * acts[2](c), c]


def _activations(kind: str, names: Sequence[str], side: int) -> _Activations:
    """`names` has those of one direction, and then those of the other."""
    count = len(_USUAL[kind])
    own = names[side * count : (side + 1) * count] if names else _USUAL[kind]
    for name in own:
        if name.lower() not in _BY_NAME:
            raise Unsupported(f"the activation {name} is not supported")
    return [_BY_NAME[name.lower()] for name in own]


def _translator(kind: str) -> Translator:
    def translator(
        x: Node,
        weights: Node,
        recurrence: Node,
        *rest: Node | None,
        direction: str,
        hidden_size: int,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),  # none of our activations takes either
        activation_beta: Sequence[float] = (),
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Node]:
        bias, lengths, h, c, peepholes = (*rest, *[None] * 5)[:5]
        x, *starts = (ops.move(v, 0, 1) if v and layout else v for v in (x, h, c))  # type: ignore[assignment]
        if ops.fixed(x.shape[:1], "the number of its steps")[0] > MOST_STEPS:
            raise Unsupported(f"it has over {MOST_STEPS} steps")
        zeros, sides = ops.full([x.shape[1], hidden_size], 0, x.dtype), []
        for side in range(2 if direction == "bidirectional" else 1):
            w, r, b, p, *states = (
                v and indexing.select(v, 0, side)
                for v in (weights, recurrence, bias, peepholes, *starts)
            )
            cells: dict[str, _Cell] = {
                "RNN": _plain,
                "GRU": partial(_gated, resets_last=bool(linear_before_reset)),
                "LSTM": partial(_long, peepholes=p and _gates(p, hidden_size)),
            }
            firsts = [state or zeros for state in states[: 1 + (kind == "LSTM")]]
            backwards = bool(side) or direction == "reverse"
            cell = partial(cells[kind], _activations(kind, activations, side))
            sides.append(_run(cell, x, (w, r, b), firsts, lengths, backwards))
        y, *last = (
            ops.concat([ops.unsqueeze(v, [-3]) for v in both], -3)
            for both in zip(*sides, strict=True)
        )
        return [ops.move(v, -2, 0) for v in (y, *last)] if layout else [y, *last]

    return translator


def _gates(x: Node, size: int) -> list[Node]:
    return [ops.along(x, -1, n, n + size) for n in range(0, x.value.shape[-1], size)]


def _run(
    cell: _Cell, x: Node, learned: Sequence[Any], states: list[Node], lengths: Any, backwards: bool
) -> list[Node]:
    """Every step's output, and the last states. Steps beyond an item's length change nothing."""
    (w, r, bias), size, outputs = learned, states[0].value.shape[-1], {}
    own, recurrent = ops.split(bias, [r.shape[0]] * 2, 0) if bias else (None, None)
    given = ops.affine(ops.matmul(x, ops.permute(w, (1, 0))), None, own)
    matrices, shifts = _gates(ops.permute(r, (1, 0)), size), recurrent and _gates(recurrent, size)

    def recur(gate: int, h: Node) -> Node:
        return ops.affine(ops.matmul(h, matrices[gate]), None, shifts[gate] if shifts else None)

    for step in range(x.value.shape[0])[:: -1 if backwards else 1]:
        new = cell(_gates(indexing.select(given, 0, step), size), recur, *states)
        outputs[step] = new[0]
        if lengths:
            is_inside = ops.unsqueeze(ops.GREATER(lengths, step), [1])
            outputs[step] = ops.WHERE(is_inside, new[0], 0.0)
            new = [ops.WHERE(is_inside, *pair) for pair in zip(new, states, strict=True)]
        states = new
    if lengths:  # an empty item gives zeros
        states = [ops.WHERE(ops.unsqueeze(ops.truth(lengths), [1]), v, 0.0) for v in states]
    return [ops.concat([ops.unsqueeze(outputs[n], [0]) for n in sorted(outputs)], 0), *states]


TRANSLATORS = {kind: _translator(kind) for kind in ("RNN", "GRU", "LSTM")}
