"""Imports one node of a torch graph. torch judges it, and folds it if it is constant."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from rlens_tvm.models.frontend.torch.aten import TRANSLATORS
from rlens_tvm.models.frontend.torch.decompositions import decompositions
from rlens_tvm.models.frontend.translation import Call, translate
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.nodes import SIZES, Node, constant
from rlens_tvm.models.graph.refusals import Refusal, Unsupported
from rlens_tvm.models.graph.sizes import Extent
from rlens_tvm.support.errors import quote

Symbols = Mapping[str, Extent]  # our size for each of torch's symbols
_OF_SHAPE_ALONE = ("full_like", "empty_like", "sym_size", "sym_numel")
# A graph holds values, and has no say in how they lie in memory.
_OF_MEMORY = "device", "layout", "pin_memory", "memory_format", "non_blocking"


def size_of(value: Any, symbols: Symbols) -> Any:
    """Our form of one of torch's sizes, or of an expression in its symbols."""
    if isinstance(value, torch.SymInt):
        value = value.node.expr
    if isinstance(value, int) or value.is_Integer:
        return int(value)
    if value.is_Symbol and value.name in symbols:
        return symbols[value.name]
    if not (join := _ARITHMETIC.get(type(value).__name__)):
        raise Unsupported(f"its size {value} depends on the model's values")
    return reduce(join, (size_of(part, symbols) for part in value.args))


_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    **{"Add": operator.add, "Mul": operator.mul, "Max": sizes.most, "Min": sizes.least},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Pow": lambda base, exponent: sizes.product([base] * exponent),
}


def describe(node: fx.Node) -> tuple[str, str]:
    """How a refusal names it, and its operator."""
    name = getattr(node.target, "__name__", str(node.target))
    shown = [str(a) for a in node.args if not isinstance(a, fx.Node)]
    shown += [f"{k}={v}" for k, v in node.kwargs.items()]
    return f"node {quote(node.name)} ({quote(' '.join([name, *shown]))})", name.partition(".")[0]


def translator_of(node: fx.Node) -> Any:
    known = TRANSLATORS if getattr(node.target, "namespace", "") == "aten" else {}
    name = getattr(node.target, "__name__", "")
    return known.get(name) or known.get(name.partition(".")[0])


def import_node(node: fx.Node, nodes: Mapping[fx.Node, Any], symbols: Symbols | None = None) -> Any:
    """Our node for torch's; for one with several results, those that are used, by position.

    `nodes` has the same for its operands, or plain numbers. With `symbols`, sizes are those that
    torch traced, and otherwise the operands' own.
    """
    try:
        if symbols and isinstance(node.meta.get("val"), torch.SymInt):
            return size_of(node.meta["val"], symbols)
        return _import(node, {source: nodes[source] for source in node.all_input_nodes}, symbols)
    except Unsupported as error:
        raise Refusal(*describe(node), error) from None


def _import(node: fx.Node, sources: Mapping[fx.Node, Any], symbols: Symbols | None) -> Any:
    if (target := node.target) is operator.getitem:
        return next(iter(sources.values()))[node.args[1]]
    operands, name = [x for x in sources.values() if isinstance(x, Node)], describe(node)[1]
    is_sized = sizes.varies([x.shape if isinstance(x, Node) else x for x in sources.values()])
    is_sized = is_sized or any(x.op is SIZES for x in operands)
    if not isinstance(target, torch._ops.OpOverload) or name.startswith("as_strided"):
        if operands or is_sized:
            raise Unsupported
        return _run(node, sources, {})  # arithmetic on sizes
    if not is_sized and target in decompositions() and (parts := _decomposed(node, sources)):
        return _import_parts(node, parts, operands)
    if torch.Tag.nondeterministic_seeded in target.tags:
        raise Unsupported("it draws random numbers; call eval() first")

    def reference(probe: Mapping[Node, Tensor]) -> dict[int, Any]:
        value = _run(node, sources, probe)
        if name.startswith("empty"):
            value.zero_()
        return {n: value[n] for n in _used(node)} if _used(node) else {0: value}

    found: Mapping[int, Any]
    if not is_sized and (name in _OF_SHAPE_ALONE or all(x.is_constant for x in operands)):
        found = {n: constant(v) if isinstance(v, Tensor) else v for n, v in reference({}).items()}
    else:
        call = _call(node, sources, operands, symbols if is_sized else None)
        found = translate(translator_of(node), call, reference)
    return found if _used(node) else found[0]


def _used(node: fx.Node) -> list[Any]:
    """The positions that are picked from its results."""
    return sorted({user.args[1] for user in node.users if user.target is operator.getitem})


def _run(node: fx.Node, sources: Mapping[fx.Node, Any], probe: Mapping[Node, Tensor]) -> Any:
    def value_of(source: fx.Node) -> Any:
        given = sources[source]
        return probe.get(given, given.value) if isinstance(given, Node) else sizes.at(given, {})

    arguments, keywords = fx.map_arg((node.args, node.kwargs), value_of)
    # Our values need not have the strides that would let torch view them in another shape.
    target: Any = torch.reshape if node.target is torch.ops.aten.view.default else node.target
    return target(*arguments, **keywords)


def _call(
    node: fx.Node, sources: Mapping[fx.Node, Any], operands: list[Node], symbols: Symbols | None
) -> Call:
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    (first, *rest), keywords = fx.map_arg((node.args, node.kwargs), sources.__getitem__)
    named: dict[str, Any] = dict(zip((a.name for a in schema[1:]), rest, strict=False)) | keywords
    device, layout, *_ = (named.pop(name, None) for name in _OF_MEMORY)
    if (device and device.type != "cpu") or layout not in (None, torch.strided):
        raise Unsupported("models are compiled for dense tensors on the CPU")
    defaults = {a.name: a.default_value for a in schema if a.has_default_value()}
    if symbols:
        traced = node.meta["val"]
        result = traced[0] if isinstance(traced, tuple | list) else traced
        defaults["result_shape"] = [size_of(size, symbols) for size in result.shape]
    return Call(*describe(node), operands, [first], named, defaults)


def _decomposed(node: fx.Node, sources: Mapping[fx.Node, Any]) -> fx.GraphModule | None:
    """The node as a graph over its tensors; None if torch keeps it whole, or cannot trace it."""
    tensors = [source for source in sources.values() if isinstance(source, Node)]

    def alone(*values: Tensor) -> Any:
        result = _run(node, sources, dict(zip(tensors, values, strict=True)))
        return [result[n] for n in _used(node)] or [result]

    trace = make_fx(torch.func.functionalize(alone), decompositions(), tracing_mode="fake")
    try:
        parts: fx.GraphModule = trace(*(x.value.new_empty(x.value.shape) for x in tensors))
    except Exception:
        return None
    parts.graph.eliminate_dead_code()
    return None if parts.graph.find_nodes(op="call_function", target=node.target) else parts


def _import_parts(node: fx.Node, parts: fx.GraphModule, operands: list[Node]) -> Any:
    sources = parts.graph.find_nodes(op="placeholder")
    nodes: dict[fx.Node, Any] = dict(zip(sources, operands, strict=True))
    for part in parts.graph.nodes:
        if part.op == "get_attr":
            nodes[part] = constant(getattr(parts, part.target))
        elif part.op == "call_function":
            nodes[part] = import_node(part, nodes)
    results = [nodes[result] for result in parts.graph.output_node().all_input_nodes]
    return dict(zip(_used(node), results, strict=True)) if _used(node) else results[0]
