"""Fixed weights of 4 or 8 bits, with a scale for each block of a row."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from rlens_tvm.ir.dtypes import INT32
from rlens_tvm.models import operators as ops
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.codegen.program import Layer
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph.nodes import Node, Operator, constant
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import product, varies
from rlens_tvm.models.operators import indexing
from rlens_tvm.ops.blocked import BLOCKS, LONGEST, STEPS, Blocked
from rlens_tvm.ops.workload import ACCURACY

_USUAL_BLOCK = 32


def unpacked(values: Tensor, bits: int) -> Tensor:
    """Of two in a byte, the low half comes first."""
    return values if bits == 8 else torch.stack([values & 15, values >> 4], -1).flatten(-2)


def _packed(values: Tensor, bits: int) -> Tensor:
    return values if bits == 8 else values[..., ::2] | values[..., 1::2] << 4


def _weights(q: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    blocks = unpacked(q, bits).view(*scales.shape, -1).float()
    return blocks.sub_(zeros[..., None]).mul_(scales[..., None]).flatten(-2)


def _rounding(_: Any, __: Tensor, x: Tensor, *fixed: Tensor, bits: int, rounds: bool) -> Tensor:
    """Rounding x moves each of its values by up to half a step, in no common direction."""
    q, scales, zeros = fixed
    weights = _weights(q, scales, zeros, bits)
    error: Tensor = ACCURACY * x.abs() @ weights.abs().T
    if not rounds:
        return error
    halves = x.unflatten(-1, (scales.shape[1], -1)).abs().amax(-1) / (2 * STEPS)
    return error + torch.sqrt(halves.square() @ weights.view(*scales.shape, -1).square().sum(-1).T)


def _lower(places: Places, node: Node) -> Layer[Any]:
    (x, *fixed), bits = node.inputs, node.attrs["bits"]
    q, scales, zeros = (own.value for own in fixed)
    rows, terms = product(x.shape[:-1]), q.shape[1] * 8 // bits
    workload = Blocked(
        *(ops.typical(rows), len(q), terms, bits, terms // scales.shape[1]),
        zeros=bool((zeros != 2 ** (bits - 1)).any()),
        half=ops.fits_half(scales),
        round_a=node.attrs["rounds"],
    )
    more: dict[str, View | Tensor] = {"scales": scales, "zeros": zeros}
    return Layer(workload, places.dense(x), View.like(node), q, more, (rows,) * varies(rows))


BLOCKED = Operator(
    "blocked_matmul",
    lambda x, q, scales, zeros, bits, rounds: x @ _weights(q, scales, zeros, bits).T,
    lambda x, q, *_, **__: [*x[:-1], q[0]],
    _lower,
    _rounding,
    terms=ops.row_length,
    float_only=True,
)


class Blocks(NamedTuple):
    """A matrix whose rows are filled up to whole blocks. Values and zero points are unsigned."""

    q: Tensor  # packed in bytes
    scales: Tensor
    zeros: Tensor
    bits: int

    @classmethod
    def of_values(
        cls, values: Tensor, scales: Tensor, zeros: Tensor, bits: int, block: int
    ) -> Self:
        """`values` and `zeros` have one in each element, and may be signed."""
        shift = 2 ** (bits - 1) * (values.dtype == torch.int8)
        values, zeros = ((x.short() + shift).to(torch.uint8) for x in (values, zeros))
        values = functional.pad(values, (0, -values.shape[1] % block))
        return cls(_packed(values, bits), scales, zeros, bits)

    @classmethod
    def nearest(cls, weights: Tensor, bits: int) -> Self:
        """The largest weight of a block takes the end of the range. A scale fits in float16."""
        middle, weights = (
            2 ** (bits - 1),
            functional.pad(weights, (0, -weights.shape[1] % _USUAL_BLOCK)),
        )
        blocks = weights.reshape(len(weights), -1, _USUAL_BLOCK)
        scales = blocks.gather(-1, blocks.abs().argmax(-1, True)) / -middle
        if ((scales.half() - scales).abs() <= 1e-3 * scales.abs().amax(1, True)).all():
            scales = scales.half().float()
        values = ((blocks / scales).nan_to_num(0, 0, 0).round() + middle).clip(0, 2 * middle - 1)
        q, zeros = _packed(values.flatten(1).to(torch.uint8), bits), torch.tensor(middle).byte()
        return cls(q, scales[..., 0], zeros.expand(blocks.shape[:2]), bits)

    def times(self, x: Node, rounds: bool = False) -> Node:
        """x times its transpose. If it `rounds`, blocks of x may be rounded to int8."""
        terms, none = self.q.shape[1] * 8 // self.bits, [0] * x.rank
        if terms // self.scales.shape[1] not in BLOCKS or terms > LONGEST:
            raise Unsupported(f"a block must be one of {BLOCKS}, in rows of up to {LONGEST:,}")
        x = ops.pad(x, none, [*none[1:], terms - x.shape[-1]], 0)
        return BLOCKED(x, *map(constant, self[:3]), bits=self.bits, rounds=rounds)

    def rows(self, index: Node, width: int, wraps: bool = True) -> Node:
        """Only the chosen rows are widened."""
        q, scales, zeros = (indexing.select(constant(x), 0, index, wraps) for x in self[:3])
        values = ops.unsqueeze(ops.cast(q, INT32), [-1])
        if self.bits == 4:
            shifts = constant(torch.tensor([0, 4], dtype=torch.int32))
            values = ops.BITWISE_AND(ops.BITWISE_RIGHT_SHIFT(values, shifts), 15)
        blocks = ops.reshape(
            values, [*scales.shape, self.q.shape[1] * 8 // self.bits // self.scales.shape[1]]
        )
        centred = ops.as_float(blocks) - ops.as_float(ops.unsqueeze(zeros, [-1]))
        whole = centred * ops.unsqueeze(scales, [-1])
        return ops.along(
            ops.reshape(whole, [*index.shape, product(whole.shape[-2:])]), -1, 0, width
        )


def of_dequantized(node: Node) -> Node | None:
    """A product of floats with weights that DequantizeLinear made. They stay narrow."""
    x, weights = node.inputs
    if weights.rank != 2 or "quantized" not in weights.attrs:
        return None
    values, scales, zeros = (own.T for own in weights.attrs["quantized"])
    if values.element_size() > 1:
        return None
    ends = (-8, 7) if values.dtype == torch.int8 else (0, 15)
    bits = 4 if all(own.clip(*ends).equal(own) for own in (values, zeros)) else 8
    for block in BLOCKS[::-1]:
        firsts = torch.arange(values.shape[1]) // block * block
        is_snug = -values.shape[1] % block < _USUAL_BLOCK
        if is_snug and all(own[:, firsts].equal(own) for own in (scales, zeros)):
            settings = (own[:, ::block].contiguous() for own in (scales, zeros))
            return Blocks.of_values(values, next(settings), next(settings), bits, block).times(x)
    return None
