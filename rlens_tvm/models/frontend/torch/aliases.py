"""The shared memory that torch would get wrong when it makes a graph functional."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

_DROPOUTS = (
    *(torch.nn.functional.dropout, torch.dropout),
    *(torch.ops.aten.dropout, torch.ops.aten.dropout.default),
)
_UNEVEN = [
    form
    for name in ("unfold", "expand", "expand_as", "broadcast_to")
    for packet in [getattr(torch.ops.aten, name)]
    for form in (name, getattr(Tensor, name), packet, packet.default)
] + [torch.broadcast_to]


@contextmanager
def for_idle_dropouts(module: fx.GraphModule) -> Iterator[None]:
    """They give their very input, but torch would trace a copy, which hides changes to either."""

    def is_idle(input: Any, p: Any = 0.5, training: Any = True, *_: Any, **more: Any) -> bool:
        return p == 0 or not more.get("train", training)

    nodes = (
        n for n in module.graph.nodes if n.target in _DROPOUTS and is_idle(*n.args, **n.kwargs)
    )
    calls = {node: (node.target, node.args, node.kwargs) for node in nodes}
    try:
        for node in calls:
            source = node.kwargs.get("input") or node.args[0]
            node.target, node.args, node.kwargs = torch.ops.aten.alias.default, (source,), {}
        module.recompile()
        yield
    finally:
        for node, call in calls.items():
            node.target, node.args, node.kwargs = call
        module.recompile()


def changes_uneven_view(module: fx.GraphModule) -> bool:
    """Whether it writes through an expanded or an unfolded view.

    torch carries such a change back as it would a gradient: it adds up the copies of an element,
    and clears those that lie in no window.
    """

    def is_changed(node: fx.Node) -> bool:
        if "example_value" in node.meta:  # Dynamo's, which shares a version counter with its views
            return bool(node.meta["example_value"]._version)
        through = (user for user in node.users if user.args[:1] == (node,))
        schemas = {user: getattr(user.target, "_schema", None) for user in through}
        return any(
            (schema and schema.is_mutable)
            or (getattr(user.target, "is_view", not schema) and is_changed(user))
            for user, schema in schemas.items()
        )

    values = {n: n.meta.get("example_value", n.meta.get("val")) for n in module.graph.nodes}
    dense = {n: v for n, v in values.items() if isinstance(v, Tensor) and v.layout == torch.strided}
    return any(
        (node.target in _UNEVEN or "0" in map(str, value.stride())) and is_changed(node)
        for node, value in dense.items()
    )
