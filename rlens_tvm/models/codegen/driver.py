"""Lays out a model's memory, and compiles the driver that makes its calls in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlens_tvm.backends import arena
from rlens_tvm.backends.linker import compile_c, literal, requirements
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import MAX_TENSORS, MOST_SIZES
from rlens_tvm.models.codegen.program import Program, State
from rlens_tvm.models.codegen.views import Buffer
from rlens_tvm.models.codegen.weights import Stored, Weights
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.sizes import Dim, Extent, Shape
from rlens_tvm.support.errors import quote

_ALWAYS_SHARED = 1 << 30


class Place(NamedTuple):
    home: Buffer | Stored
    offset: Extent = 0  # in bytes
    step: Extent = 0  # from one turn of a repeated call to the next


class Call(NamedTuple):
    symbol: str
    name: str
    tensors: Sequence[Place | None]
    packed: Place | None = None
    scratch_bytes: int = 0
    sizes: Shape = ()  # with none, it is given the dimensions
    times: Extent = 1
    work: Extent = _ALWAYS_SHARED
    complaint: str = ""
    phases: int = 1

    def moved(self, homes: Mapping[Any, Buffer]) -> "Call":
        places = (at and at._replace(home=homes.get(at.home, at.home)) for at in self.tensors)
        return self._replace(tensors=list(places))


class Port(NamedTuple):
    name: str
    shape: Shape
    dtype: DType
    buffer: Buffer


class Variant(NamedTuple):
    """A model's code for one target, which lists the features that it demands."""

    target: Target
    objects: list[bytes]  # they define the calls' symbols
    calls: list[Call]


@dataclass(frozen=True)
class Library:
    """Its C functions are named `prefix`_create and so on; native/model/driver.h has them."""

    prefix: str
    targets: list[Target]
    objects: list[bytes]
    weights: Weights
    arguments: Sequence[Port]
    results: Sequence[Port]
    dims: Sequence[Dim]
    states: Sequence[State]
    advances: Mapping[Dim, Extent]
    draws: bool  # random numbers
    packing_calls: int  # the first ones, which need not be repeated while the weights stay the same
    arena_bytes: int
    thread_bytes: int


class _Values(list[Extent]):
    """The sizes that an instance works out whenever a dimension changes."""

    def number(self, *run: Extent) -> int:
        """Where those values lie, one after another."""
        starts = (n for n, value in enumerate(self) if value == run[0])
        found = next((n for n in starts if tuple(self[n : n + len(run)]) == run), None)
        if found is None:
            self.extend(run)
        return len(self) - len(run) if found is None else found


def assemble(
    prefix: str,
    variants: Sequence[Variant],
    weights: Weights,
    ports: tuple[Sequence[Port], Sequence[Port]],
    program: Program,
    packing_calls: int = 0,
) -> Library:
    """`ports` are the arguments and the results. The first variant that a CPU can run is used."""
    every_port, dims = [port for side in ports for port in side], program.dims
    values = _Values([dim.size for dim in dims] + [n for port in every_port for n in port.shape])
    shapes = len(values) - sum(len(port.shape) for port in ports[1]), len(values)
    buffers = [port.buffer for port in every_port] + [state.old.buffer for state in program.states]
    spaces = {buffer: (f"FIRST_PORT + {n}", 0) for n, buffer in enumerate(buffers)}
    laid_out = (_table(n, variant, spaces, values) for n, variant in enumerate(variants))
    tables, arenas = zip(*laid_out, strict=True)
    port_offsets = [max(arenas)]
    for buffer in buffers:
        port_offsets.append(port_offsets[-1] + arena.aligned(buffer.nbytes))
    calls = [call for variant in variants for call in variant.calls]
    thread_bytes = arena.aligned(max(call.scratch_bytes for call in calls))
    ranges = "".join(_dimension(dim, program, values) for dim in dims)
    grown = [dim.size for dim in program.advances]  # a state with such a size starts empty
    is_empty = (any(size in grown for size in state.old.shape) for state in program.states)
    cleared = "".join(
        f"{b.nbytes * (not e)}, " for b, e in zip(buffers[len(every_port) :], is_empty, strict=True)
    )
    formulas = "".join(f"  d[{n}] = {sizes.text(value)};\n" for n, value in enumerate(values))
    choices = (f"{{needs{n}, calls{n}, {len(v.calls)}}}" for n, v in enumerate(variants))
    source = f"""#include "model/driver.h"
#define TABLES_ARE_DEFINED
#define API(name) {prefix}_##name
#define MEMORY_BYTES {port_offsets.pop()}
#define THREAD_BYTES {thread_bytes}
#define DIMS {len(dims)}
#define PORTS {len(every_port)}
#define STATES {len(program.states)}
enum {{ RESULT_SHAPES = {shapes[0]}, END_OF_SHAPES = {shapes[1]} }};
#define VALUES {len(values) + MOST_SIZES}
extern __attribute__((visibility("hidden"))) __typeof__(*(rlens_entry)0)
  {", ".join(dict.fromkeys(call.symbol for call in calls))};
static const int64_t port_offsets[] = {{{", ".join(map(str, port_offsets))}}};
static const int64_t cleared_bytes[] = {{{cleared}0}};
static const dimension dimensions[] = {{{ranges}{{0}}}};
static void work_out(long *d) {{
{formulas}}}
{"".join(tables)}static const variant variants[] = {{{", ".join(choices)}}};
#include "model/driver.h"
"""
    objects = [compile_c(source, variants[0].target.arch)]
    objects += dict.fromkeys(code for variant in variants for code in variant.objects)
    targets, amounts = [v.target for v in variants], (packing_calls, max(arenas), thread_bytes)
    kept = program.states, program.advances, any(call.name == "noise" for call in calls)
    return Library(prefix, targets, objects, weights, ports[0], ports[1], dims, *kept, *amounts)


def _dimension(dim: Dim, program: Program, values: _Values) -> str:
    role, complaint = "FREE", f"{quote(dim.name)} must be from {dim.low} to {dim.high}"
    if dim in program.advances:
        role, complaint = (
            "GROWS",
            f"the state is full, as {quote(dim.name)} is over {dim.high}; reset it",
        )
    elif any(dim.size in state.old.shape for state in program.states):
        role = "HELD"
    following = values.number(program.advances.get(dim, dim.size))
    fields = dim.low, dim.high, literal(complaint), "FOUND" if dim.is_found else role, following
    return f"{{{', '.join(map(str, fields))}}}, "


def _table(
    number: int, variant: Variant, ports: Mapping[Buffer, tuple[str, int]], values: _Values
) -> tuple[str, int]:
    """Its requirements and its calls in C, and the size of its arena."""
    homes = ([at.home for at in (*call.tensors, call.packed) if at] for call in variant.calls)
    used = [[b for b in own if isinstance(b, Buffer) and b not in ports] for own in homes]
    offsets, arena_bytes = arena.place(used)
    spaces = {**ports, **{buffer: ("ARENA", offset) for buffer, offset in offsets.items()}}

    def cell(at: Place) -> str:
        home = at.home
        space, start = spaces[home] if isinstance(home, Buffer) else ("WEIGHTS", home.start)
        fixed, shift = (at.offset, 0) if isinstance(at.offset, int) else (0, at.offset)
        return f"{{{start + fixed}, {space}, {values.number(shift)}, {values.number(at.step)}}}"

    def row(call: Call) -> str:
        places = {**dict(enumerate(call.tensors)), MAX_TENSORS: call.packed}
        cells = (f"[{n}] = {cell(at)}" for n, at in places.items() if at)
        own = values.number(*call.sizes) if call.sizes else 0
        fields = literal(call.name), literal(call.complaint), values.number(call.times), own
        head = ", ".join(map(str, (call.symbol, *fields, values.number(call.work), call.phases)))
        return f"  {{{head}, {{{', '.join(cells)}}}}},\n"

    text = f"static const requirement needs{number}[] = {requirements(variant.target)};\n"
    text += f"static const call calls{number}[] = {{\n{''.join(map(row, variant.calls))}}};\n"
    return text, arena_bytes
