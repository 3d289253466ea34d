"""A graph that torch has traced for sizes that vary, and the ranges to compile it for."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx

from rlens_tvm.models.frontend.torch.decompositions import decompositions
from rlens_tvm.models.graph.sizes import Dim

# A range's end is the first of these times a power of four that holds the sizes seen so far.
_FEW, _MANY = 32, 512


class Symbolic:
    """`module` is in core operators. It must be made while torch still collects its guards."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self._ends = module, dict[str, int]()
        self._symbols: dict[str, tuple[int, fx.Node]] = {}
        for number, node in enumerate(module.graph.find_nodes(op="placeholder")):
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol:
                self._symbols.setdefault(value.node.expr.name, (number, node))
        own = ((name, node.meta["val"].node) for name, (_, node) in self._symbols.items())
        self._limits = {name: each.shape_env.var_to_range[each.expr] for name, each in own}

    @classmethod
    def of(cls, graph: fx.GraphModule, examples: Sequence[Any]) -> "Symbolic | None":
        """None if its sizes are fixed, or if each shape is better compiled alone."""
        kinds = {type(value) for value in examples}
        if torch.SymInt not in kinds or kinds & {torch.SymFloat, torch.SymBool}:
            return None
        mode = detect_fake_mode(examples)
        if not mode or any(map(_needs_fixed_sizes, graph.graph.nodes)):
            return None
        try:
            with mode, enable_python_dispatcher():
                module = make_fx(graph, decompositions())(*examples)
        except Exception as error:
            logging.getLogger(__name__).info("compiling each shape alone: %.200s", error)
            return None
        module.graph.eliminate_dead_code()
        return cls(module)

    def dims_for(self, arguments: Sequence[Any]) -> dict[fx.Node, Dim]:
        """Ranges that hold those arguments' sizes and seldom change; none if one is under 1."""
        dims: dict[fx.Node, Dim] = {}
        for name, (place, node) in self._symbols.items():
            if (size := arguments[place]) < 1:
                return {}
            end = self._ends.get(name) or (_FEW if size < 8 and len(self._symbols) > 1 else _MANY)
            while end < size:
                end *= 4
            self._ends[name], limits = end, self._limits[name]
            low, high = int(max(1, limits.lower)), int(min(end, limits.upper))
            dims[node] = Dim(name, len(dims), low, high, min(high, low + 1 + len(dims)))
        return dims


def _needs_fixed_sizes(node: fx.Node) -> bool:
    """Convolutions are fast only for a known image, and a rewritten draw gives other numbers."""
    name = getattr(node.target, "__name__", "")
    if name.startswith("convolution"):
        return not all(isinstance(size, int) for size in node.meta["val"].shape[1:])
    draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return draws and "attention" not in name
