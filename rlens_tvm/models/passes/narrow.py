"""Stores a model's fixed weights in fewer bits."""

from dataclasses import replace

from torch import Tensor

from rlens_tvm.ir.dtypes import FLOAT16, FLOAT32, DType
from rlens_tvm.models import operators as ops
from rlens_tvm.models.codegen.places import Places
from rlens_tvm.models.graph.nodes import Graph, Node, constant
from rlens_tvm.models.operators import indexing, windows
from rlens_tvm.models.operators.blocked import Blocks
from rlens_tvm.ops.blocked import LONGEST
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.support.errors import InputError

_FEWEST = 256  # weights; a smaller tensor stays as it is


def rounded(graph: Graph, dtype: DType) -> Graph:
    """For --weights. This is another model, so its file no longer says what is right."""
    changed = []

    def change(node: Node) -> Node:
        place = {ops.MATMUL: 1, windows.CONV: 1, indexing.TAKE: 0}.get(node.op)
        if place is None or not _is_narrowable(weights := node.inputs[place]):
            return node
        changed.append(node)
        is_matrix = dtype != FLOAT16 and weights.rank == 2
        if is_matrix and node.op is ops.MATMUL and len(weights.value) <= LONGEST:
            return Blocks.nearest(weights.value.T, dtype.bits).times(node.inputs[0])
        if is_matrix and node.op is indexing.TAKE and node.attrs["axes"] == (None, node.rank - 1):
            index = ops.squeeze(node.inputs[1], [-1])
            return Blocks.nearest(weights.value, dtype.bits).rows(index, weights.value.shape[1])
        halves = constant(weights.value.half().float())
        return replace(node, inputs=tuple(halves if x is weights else x for x in node.inputs))

    graph = graph.rebuilt(change)
    if not changed:
        raise InputError(f"--weights {dtype} finds no fixed float weights in the model to store so")
    return replace(graph, half=True, open_original=Graph.open_original)


def _is_narrowable(weights: Node) -> bool:
    if not weights.is_constant or weights.dtype != FLOAT32 or weights.value.numel() < _FEWEST:
        return False
    return bool(weights.value.half().isfinite().all())


def keep_halves(places: Places) -> None:
    """Where no scale was folded into them, a float16 model's weights lose nothing by that."""
    for layer in places.program.layers if places.graph.half else ():
        w, weights = layer.workload, layer.weights
        is_float = isinstance(w, WeightedSum) and w.dtype == FLOAT32
        if is_float and isinstance(weights, Tensor) and ops.fits_half(weights):
            layer.workload = replace(w, b=FLOAT16)
