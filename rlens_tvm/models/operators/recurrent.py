"""The steps of an RNN, a GRU or an LSTM. Their inputs' products are a layer of their own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rlens_tvm.models.codegen import routines
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.codegen.program import Routine
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph.nodes import Node, Operator
from rlens_tvm.ops.workload import ACCURACY

# Each with the defaults of the parameters that it takes. native/model/recurrent.h has them too.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "affine": (lambda x, a, b: a * x + b, (1, 0)),
    "leakyrelu": (functional.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, a: x.where(x > a, 0), (1,)),
    "scaledtanh": (lambda x, a, b: a * (b * x).tanh(), (1, 1)),
    "hardsigmoid": (lambda x, a, b: (a * x + b).clip(0, 1), (0.2, 0.5)),
    "elu": (functional.elu, (1,)),
    "softsign": (functional.softsign, ()),
    "softplus": (functional.softplus, ()),
}
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


class Cell(NamedTuple):
    kind: str
    activations: tuple[tuple[str, tuple[float, ...]], ...]  # with their parameters
    clip: float  # of each gate's sum
    variant: bool  # a GRU resets after its product; an LSTM's forget gate follows its input gate
    backwards: bool

    def act(self, number: int, x: Tensor, clips: bool = True) -> Tensor:
        name, parameters = self.activations[number]
        return ACTIVATIONS[name][0](x.clip(-self.clip, self.clip) if clips else x, *parameters)

    def step(
        self, given: Tensor, r: Tensor, more: Tensor, h: Tensor, c: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`more` is the bias of the recurrent products, and then three peepholes."""
        size, gates = h.shape[-1], GATES[self.kind]
        x, matrices, shifts = given.split(size, -1), r.split(size, -1), more.split(size)

        def gate(n: int, state: Tensor = h) -> Tensor:
            return torch.addmm(shifts[n], state, matrices[n])

        if self.kind == "RNN":
            return self.act(0, x[0] + gate(0)), c
        if self.kind == "GRU":
            update, reset = (self.act(0, x[n] + gate(n)) for n in (0, 1))
            new = self.act(1, x[2] + (reset * gate(2) if self.variant else gate(2, reset * h)))
            return (1 - update) * new + update * h, c
        admit, forget = (self.act(0, x[n] + gate(n) + shifts[gates + n] * c) for n in (0, 2))
        c = (1 - admit if self.variant else forget) * c + admit * self.act(1, x[3] + gate(3))
        return self.act(0, x[1] + gate(1) + shifts[gates + 1] * c) * self.act(2, c, False), c


def _steps(
    given: Tensor, r: Tensor, more: Tensor, firsts: Tensor, lengths: Tensor, cell: Cell
) -> Tensor:
    """Every step's output, and then the two last states. Steps beyond an item's length give 0."""
    states, out = firsts, firsts.new_zeros(len(given), *firsts.shape[1:])
    for step in range(len(given))[:: -1 if cell.backwards else 1]:
        is_inside = (lengths > step)[:, None]
        states = torch.stack(cell.step(given[step], r, more, *states)).where(is_inside, states)
        out[step] = states[0].where(is_inside, 0)
    return torch.cat([out, states.where((lengths > 0)[:, None], 0)])


def _lower(places: Places, node: Node) -> Routine:
    cell, (steps, batch, width) = node.attrs["cell"], node.inputs[0].shape
    acts = ", ".join(
        f"{{ACT_{name.upper()}, {', '.join(routines.in_c(float(p)) for p in (*own, 0, 0)[:2])}}}"
        for name, own in cell.activations
    )
    fields: Any = GATES[cell.kind], int(cell.variant), int(cell.backwards), routines.in_c(cell.clip)
    described = f"(cell){{{', '.join(map(str, fields))}, {{{acts}}}}}"
    tensors = [*map(places.dense, node.inputs), View.new([batch, width]), View.like(node)]
    return routines.call("recurrence", tensors, steps, batch, node.shape[2], described)


RECUR = Operator(
    "recur",
    _steps,
    lambda given, r, *_, cell: [given[0] + 2, given[1], r[0]],
    _lower,
    lambda _, value, *__, cell: torch.full_like(value, ACCURACY) * value.nan_to_num(0).abs().max(),
    float_only=True,
)
