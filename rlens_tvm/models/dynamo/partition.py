"""Cuts a functional torch graph into stretches that we compile, and leaves the rest to torch.

A stretch gives only fresh tensors, with the strides that torch's would have. Any view or constant
that is needed outside it is made again by torch, so results alias exactly as they would in torch.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from rlens_tvm.models.codegen.loaded import LoadedModel
from rlens_tvm.models.frontend.torch.nodes import Symbols, import_node, size_of
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.nodes import Graph, Node, constant, evaluate, in_order, new_input
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import Dim
from rlens_tvm.models.graph.torch_types import CARRIED, dtype_of
from rlens_tvm.models.operators import indexing
from rlens_tvm.support.errors import InputError

Loader = Callable[[Graph], LoadedModel | None]
_aten = torch.ops.aten
# Their results depend on where a tensor lies, of which a stretch knows nothing.
_OF_MEMORY = ("sym_storage_offset", "sym_stride", "empty", "new_empty")
_OF_TIES = ("topk", "sort")  # torch's order of equal values is its own


class Untraceable(Exception):
    """torch cannot tell the graph's shapes without running it."""


class _Stretch(dict[fx.Node, Any]):
    """Our nodes for a run of torch's. What it did not make is a constant, or else its input."""

    def __init__(
        self, traced: dict[fx.Node, Any], known: dict[fx.Node, Any], symbols: Symbols
    ) -> None:
        self.traced, self._known, self.symbols = traced, known, symbols
        self.inputs: dict[fx.Node, Node] = {}

    def __missing__(self, source: fx.Node) -> Any:
        if source in self._known:
            return self._known[source]
        value = self.traced[source]
        if not _is_plain(value, self.symbols) or value.dtype not in CARRIED:
            raise InputError(f"{source.name} is no tensor that we take")
        shape = [size_of(size, self.symbols) for size in value.shape]
        return self.inputs.setdefault(source, new_input(source.name, shape, dtype_of(value.dtype)))

    def take(self, node: fx.Node) -> bool:
        results = [self.traced.get(each) for each in _parts(node) or [node]]
        is_ours = getattr(node.target, "namespace", "aten") in ("aten", "prims")
        name = getattr(node.target, "__name__", "")
        # Attention counts as random because it may have dropout. If it has, it is refused below.
        is_impure = node.is_impure() and "attention" not in name
        if not is_ours or name.startswith(_OF_MEMORY + _OF_TIES) or is_impure:
            return False
        numbers = (int, float, torch.SymInt) if self.symbols else (int, float)
        if not all(_is_plain(x, self.symbols) or isinstance(x, numbers) for x in results):
            return False
        try:
            self[node] = import_node(node, self, self.symbols)
        except InputError:
            return False
        for each in (node, *_parts(node)):
            made = self[each] = self[node] if each is node else import_node(each, self)
            if _is_constant(made):
                self._known[each] = made
        return True


def partition(
    module: fx.GraphModule,
    arguments: Sequence[Any],
    frozen: Collection[int],
    load: Loader,
    dims: Mapping[fx.Node, Dim],
) -> fx.GraphModule:
    """For arguments of those shapes and strides. The `frozen` ones are built in.

    With `dims`, for the inputs that are torch's symbols, it is for all shapes in their ranges.
    torch runs any stretch that `load` declines.
    """
    graph, symbols = module.graph, {dim.name: dim.size for dim in dims.values()}
    traced = {n: n.meta.get("val") for n in graph.nodes} if dims else _trace(module, arguments)
    known: dict[fx.Node, Any] = {}
    for number, node in enumerate(graph.find_nodes(op="placeholder")):
        if number in frozen and _is_plain(traced[node], {}):
            known[node] = constant(arguments[number].detach())
        elif isinstance(traced[node], torch.SymInt):
            known[node] = size_of(traced[node], symbols)
        elif isinstance(arguments[number], int | float):
            known[node] = arguments[number]
    for node in graph.find_nodes(op="get_attr"):
        if all(user.target is _aten.lift_fresh_copy.default for user in node.users):  # a literal
            known[node] = constant(operator.attrgetter(node.target)(module))

    runs: list[_Stretch | list[fx.Node]] = [stretch := _Stretch(traced, known, symbols)]
    for node in graph.nodes:
        is_own = node.op == "call_function" and node.target is not operator.getitem
        if is_own and not stretch.take(node):
            runs += [[node, *_parts(node)], stretch := _Stretch(traced, known, symbols)]

    # From the end, because a stretch need give only what comes after it asks for.
    needed, steps = set(graph.output_node().all_input_nodes), list[Any]()
    for run in reversed(runs):
        if isinstance(run, _Stretch):
            steps += _compile(run, needed, load, dims)
        else:
            steps += reversed(run)
            needed.update(run[0].all_input_nodes)
    return _assemble(module, steps[::-1])


def _trace(module: fx.GraphModule, arguments: Sequence[Any]) -> dict[fx.Node, Any]:
    """Each node's shape, strides and type. Nothing is computed, drawn or changed."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(a) if isinstance(a, Tensor) else a for a in arguments]
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    try:
        with mode, enable_python_dispatcher():
            interpreter.run(*fakes)
    except Exception as error:
        raise Untraceable(error) from None
    return interpreter.env


def _compile(
    stretch: _Stretch, needed: set[fx.Node], load: Loader, dims: Mapping[fx.Node, Dim]
) -> list[Any]:
    """The stretch's steps, last first. Adds what they read to `needed`."""

    def left_to_torch(chosen: Callable[[fx.Node], bool]) -> list[fx.Node]:
        nodes = []
        for node in reversed(stretch):
            if node in needed and chosen(node):
                nodes.append(node)
                needed.update(node.all_input_nodes)
        return nodes

    again = left_to_torch(lambda node: _is_view(node) or _is_constant(stretch[node]))
    outputs = [node for node in stretch if node in needed and node not in again]
    results = {node.name: stretch[node] for node in outputs}
    read = set(in_order(list(results.values())))
    indices = [node for node in read if node.op is indexing.INDEX]
    inputs = {source: node for source, node in stretch.inputs.items() if node in read}
    arguments = {source.name: node for source, node in inputs.items()}
    if not outputs or not (model := load(Graph(arguments, results, list(dims.values())))):
        return left_to_torch(lambda _: True)
    traced = (stretch.traced[node] for node in outputs)
    strides = [[size_of(step, stretch.symbols) for step in value.stride()] for value in traced]

    def library(*given: Any) -> list[Tensor]:
        tensors, lengths = given[: len(inputs)], given[len(inputs) :]
        binding = dict(zip(stretch.symbols, lengths, strict=True))
        try:
            made = model(tensors, lengths)
        except ValueError as error:  # torch has kinds of its own for these
            try:
                values = {x: own.detach() for x, own in zip(inputs.values(), tensors, strict=True)}
                evaluate(indices, values, binding)
            except IndexError:
                raise IndexError(error) from None
            raise RuntimeError(error) from None
        return [
            _with_strides(x, sizes.at(own, binding)) for x, own in zip(made, strides, strict=True)
        ]

    needed.update(inputs)
    return [*again, (library, [*inputs, *dims], outputs)]


def _assemble(module: fx.GraphModule, steps: Sequence[Any]) -> fx.GraphModule:
    graph, new = fx.Graph(), dict[fx.Node, fx.Node]()
    sources = (node for node in module.graph.nodes if node.op in ("placeholder", "get_attr"))
    for step in (*sources, *steps, module.graph.output_node()):
        if isinstance(step, fx.Node):
            new[step] = graph.node_copy(step, new.__getitem__)
            continue
        library, inputs, outputs = step
        call = graph.call_function(library, tuple(new[node] for node in inputs))
        for number, node in enumerate(outputs):
            new[node] = graph.call_function(operator.getitem, (call, number))
    return fx.GraphModule(module, graph)


def _is_plain(value: Any, symbols: Symbols) -> bool:
    """A dense tensor on the CPU, whose shape and strides depend on those symbols alone."""
    if not (isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided):
        return False
    try:
        for size in (*value.shape, *value.stride()):
            size_of(size, symbols)
    except Unsupported:
        return False
    return True


def _is_constant(made: Any) -> bool:
    if isinstance(made, dict):
        return all(map(_is_constant, made.values()))
    return not isinstance(made, Node) or made.is_constant


def _is_view(node: fx.Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return getattr(source.target, "is_view", False)


def _parts(node: fx.Node) -> list[fx.Node]:
    """The nodes that pick from its results. They go with it, wherever the graph lists them."""
    picks = [user for user in node.users if user.target is operator.getitem]
    return [each for pick in picks for each in (pick, *_parts(pick))]


def _with_strides(result: Tensor, strides: Sequence[int]) -> Tensor:
    if result.stride() == tuple(strides):
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)
