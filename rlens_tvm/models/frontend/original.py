"""A graph that knows the file it came from, so that a library can be compared with that file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from rlens_tvm.models.graph.nodes import Graph

# From the inputs to the outputs, both in order; None if the file's own runtime cannot run it.
Original = Callable[[Sequence[Tensor]], list[Tensor] | None]


def _nothing() -> Original:
    return lambda _: None


@dataclass(frozen=True)
class FileGraph(Graph):
    open_original: Callable[[], Original] = _nothing


def original_of(graph: Graph) -> Original:
    """It holds a copy of the weights. It may crash on inputs that the library would refuse."""
    return graph.open_original() if isinstance(graph, FileGraph) else _nothing()
