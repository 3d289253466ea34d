"""The sizes that a torch.export program leaves open, and the conditions that it puts on them."""

import itertools
import random
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from rlens_tvm.models.frontend.selection import Dimensions, Selection
from rlens_tvm.models.frontend.torch.nodes import Symbols, size_of
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.sizes import Binding, Dim
from rlens_tvm.support.errors import InputError, quote

_TRIED = 1024  # sizes of one dimension, and mixtures of several


def sizes_from_zero(
    program: ExportedProgram, arguments: Mapping[str, Tensor], selection: Selection
) -> list[str]:
    """The names of those whose range comes from the program, and starts at 0 there."""
    names, limits = _names(arguments, selection), program.range_constraints.items()
    found = (names.get(str(k)) for k, own in limits if own.lower == 0 and own.upper < 2**31)
    return [name for name in found if name and name not in selection.dims]


def read_sizes(
    program: ExportedProgram,
    arguments: Mapping[str, Tensor],
    selection: Selection,
    emptiable: Collection[str],
) -> tuple[Sequence[Dim], Symbols]:
    """Of the ranges that the program gives, only the `emptiable` start at 0."""
    names = _names(arguments, selection)
    limits = {str(k): own for k, own in program.range_constraints.items() if str(k) in names}
    # torch traces for sizes of 2 or more, and takes the result to hold for smaller ones.
    lows = {k: int(own.lower) if own.lower > 2 else 0 for k, own in limits.items()}
    bounded = (k for k, own in limits.items() if own.upper < 2**31)
    usual = {
        names[k]: (max(int(names[k] not in emptiable), lows[k]), int(limits[k].upper))
        for k in bounded
    }

    def declared(size: Any) -> int | str:
        text = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(size))
        return int(text) if text.isdigit() else text

    shapes = {name: list(map(declared, value.shape)) for name, value in arguments.items()}
    dimensions = Dimensions(selection, shapes, usual)
    chosen = dimensions.shapes(arguments)
    symbols = {symbol: dimensions.size(name) for symbol, name in names.items()}
    for symbol, own in limits.items():
        low, high = sizes.bounds(symbols[symbol])
        if low < lows[symbol] or high > own.upper:
            allowed = f"from {max(1, lows[symbol])} to {own.upper}"
            raise InputError(f"the model was exported for {quote(names[symbol])} {allowed}")
    for name, value in arguments.items():
        if list(chosen[name]) != [size_of(size, symbols) for size in value.shape]:
            raise InputError(f"--shape gives {quote(name)} a size that another input must share")
    if symbols:
        _require_guards(program, arguments, symbols, dimensions.dims)
    return dimensions.dims, symbols


def _names(arguments: Mapping[str, Tensor], selection: Selection) -> dict[str, str]:
    """A .pt2 file keeps a Dim's range but not its name, so a size goes by an input's axis."""
    names = dict[str, str]()
    for name, value in arguments.items():
        for axis, size in enumerate(value.shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                given = size.node.shape_env.source_name_to_debug_name
                sources = size.node.shape_env.var_to_sources.get(size.node.expr, ())
                own = next((given[s.name] for s in sources if s.name in given), f"{name}_{axis}")
                names.setdefault(str(size), own)
    # Other names are taken in order for the sizes that the user has not named.
    foreign = [name for name in selection.dims if name not in names.values()]
    unnamed = [symbol for symbol, name in names.items() if name not in selection.dims]
    return names | dict(zip(unnamed, foreign, strict=True) if len(foreign) == len(unnamed) else ())


def _bindings(dims: Sequence[Dim]) -> Iterator[Binding]:
    draw, ranges = random.Random(0), {d.name: range(d.low, d.high + 1) for d in dims}
    for corner in itertools.product(*((own[:3][-1], own[-1]) for own in ranges.values())):
        yield dict(zip(ranges, corner, strict=True))
    for name, own in ranges.items():
        yield from ({name: size} for size in own[:_TRIED])
    for _ in range(_TRIED * bool(dims)):
        yield {name: draw.choice(own) for name, own in ranges.items()}


def _require_guards(
    program: ExportedProgram, arguments: Mapping[str, Tensor], symbols: Symbols, dims: Sequence[Dim]
) -> None:
    """Where the model chose a path by a size, torch kept only that path, and a test of the size."""
    assertion = torch.ops.aten._assert_scalar.default
    asserts = program.graph.find_nodes(op="call_function", target=assertion)
    truths = (getattr(node.args[0], "meta", {}).get("val") for node in asserts)
    tests = {truth.node.expr for truth in truths if isinstance(truth, torch.SymBool)}
    tests = {test for test in tests if {s.name for s in test.free_symbols} <= symbols.keys()}
    with warnings.catch_warnings(action="ignore"):
        guards = getattr(program.module(), "_guards_fn", None) if program._guards_code else None
    if program._guards_code and not guards:
        raise InputError("torch cannot test the sizes of a program that lacks its example inputs")
    shapes = {name: [size_of(n, symbols) for n in x.shape] for name, x in arguments.items()}
    for binding in _bindings(dims) if guards or tests else ():
        values = {symbol: sizes.at(size, binding) for symbol, size in symbols.items()}
        if min(values.values()) < 2:
            continue
        leaves = (
            torch.empty(sizes.at(shapes[leaf], binding), device="meta") if leaf in shapes else leaf
            for leaf in program.graph_signature.user_inputs
        )
        try:
            if guards:
                guards(*leaves)
            for test in tests:
                holds = test.xreplace({s: values[s.name] for s in test.free_symbols})
                torch._assert(bool(holds), str(test))
        except AssertionError as error:
            where = "".join(f" {d.name}={sizes.at(d.size, binding)}" for d in dims)
            reason = f"torch traced a path that does not hold at{where or ' those sizes'}"
            raise InputError(f"{reason}: {error!s:.200}") from None
