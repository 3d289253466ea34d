"""Folds an element-wise node into the layer whose output it alone uses."""

from dataclasses import replace

import torch
from torch import Tensor

from rlens_tvm.models.graph import Node
from rlens_tvm.models.program import Layer, View
from rlens_tvm.ops.weighted_sum import WeightedSum


def fuse_activation(layer: Layer[WeightedSum], node: Node) -> bool:
    bounds = [bound.number for bound in node.inputs[1:]]
    act = "relu6" if node.op == "clip" and bounds == [0, 6] else node.op
    if layer.workload.act != "none" or act not in ("relu", "relu6", "gelu"):
        return False
    layer.workload = replace(layer.workload, act=act)
    return True


def fuse_constant(layer: Layer[WeightedSum], seen: View, op: str, value: Tensor) -> bool:
    """A bias, or a half of batch norm. `seen` is the layer's output as the node sees it."""
    w = layer.workload
    vector = _by_channel(layer, seen, value.float())
    if vector is None or w.act != "none" or isinstance(layer.bias, View):
        return False
    if op in ("add", "subtract"):
        vector = vector if op == "add" else -vector
        layer.bias = vector if layer.bias is None else layer.bias + vector
        layer.workload = replace(w, bias=True)
        return True
    vector = vector if op == "multiply" else 1 / vector
    foldable = op in ("multiply", "divide") and not w.residual and vector.isfinite().all()
    if not foldable or not isinstance(layer.weights, Tensor):
        return False
    trailing = 3 if w.kind == "conv2d" else int(getattr(w, "tb", False))
    layer.weights = layer.weights * vector.view(-1, *[1] * trailing)
    layer.bias = None if layer.bias is None else layer.bias * vector
    return True


def fuse_residual(layer: Layer[WeightedSum], seen: View, other: View) -> bool:
    """The fast depthwise kernels take none, and a separate pass costs less than losing them."""
    w = layer.workload
    if w.residual or w.act != "none" or getattr(w, "groups", 1) > 1:
        return False
    if other.form.shape != seen.form.shape or not other.is_dense(seen.order):
        return False
    layer.workload, layer.residual = replace(w, residual=True), other
    return True


def fuse_bias(layer: Layer[WeightedSum], seen: View, bias: View) -> bool:
    """One whose values are known only when it runs."""
    w, places = layer.workload, torch.arange(bias.form.numel(), dtype=torch.float32)
    if w.bias or w.act != "none" or not bias.form.is_contiguous():
        return False
    vector = _by_channel(layer, seen, places.view(bias.form.shape))
    if vector is None or not vector.equal(places):
        return False
    layer.workload, layer.bias = replace(w, bias=True), bias
    return True


def _by_channel(layer: Layer[WeightedSum], seen: View, value: Tensor) -> Tensor | None:
    """`value` as one number for each output channel, if it is that."""
    channels = layer.workload.tensors[-1].shape[-1]
    laid_out = value.new_empty(seen.form.numel())
    laid_out.as_strided(seen.form.shape, seen.form.stride()).copy_(value)
    rows = laid_out.view(-1, channels)
    return rows[0].clone() if (rows == rows[0]).all() else None
