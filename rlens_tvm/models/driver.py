"""Lays out a model's memory, and compiles the driver that makes its calls in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlens_tvm.backends.linking import compile_c
from rlens_tvm.ir import cpu
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import MAX_TENSORS, Tensor
from rlens_tvm.models import memory
from rlens_tvm.models.program import Buffer
from rlens_tvm.support.errors import InputError

MAX_WEIGHT_BYTES = 1792 << 20  # a program's code must reach its data with 32-bit offsets


class Place(NamedTuple):
    buffer: Buffer
    offset: int = 0  # in bytes


class Call(NamedTuple):
    symbol: str
    tensors: Sequence[Place | None]
    packed: Place | None = None
    scratch_bytes: int = 0

    def moved(self, homes: Mapping[Buffer, Buffer]) -> "Call":
        places = (at and Place(homes.get(at.buffer, at.buffer), at.offset) for at in self.tensors)
        return self._replace(tensors=list(places))


class Port(NamedTuple):
    tensor: Tensor
    buffer: Buffer


@dataclass(frozen=True)
class Library:
    """Its C functions are named `prefix`_create and so on; native/model/driver.h has them."""

    prefix: str
    target: Target  # with the features that it demands
    objects: list[bytes]
    arguments: list[Tensor]
    results: list[Tensor]
    calls: int
    packing_calls: int  # the first ones, which need not be repeated while the weights stay the same
    weight_bytes: int
    arena_bytes: int
    thread_bytes: int


def assemble(
    prefix: str,
    target: Target,
    objects: list[bytes],
    calls: Sequence[Call],
    ports: tuple[Sequence[Port], Sequence[Port]],
    packing_calls: int = 0,
) -> Library:
    """`objects` define the calls' symbols. `ports` are the arguments and the results."""
    every_port = [port.buffer for side in ports for port in side]
    spaces = {buffer: (f"FIRST_PORT + {n}", 0) for n, buffer in enumerate(every_port)}
    used = [[place.buffer for place in (*call.tensors, call.packed) if place] for call in calls]
    weights = bytearray()
    for buffer in (buffer for buffers in used for buffer in buffers):  # in the order of their use
        if buffer.content is not None and buffer not in spaces:
            spaces[buffer] = "WEIGHTS", len(weights)
            weights += buffer.content.ljust(memory.aligned(buffer.nbytes), b"\0")
    if len(weights) > MAX_WEIGHT_BYTES:
        raise InputError(f"the packed weights are over the limit of {MAX_WEIGHT_BYTES >> 20} MiB")
    offsets, arena_bytes = memory.place([[b for b in step if b not in spaces] for step in used])
    spaces |= {buffer: ("ARENA", offset) for buffer, offset in offsets.items()}
    port_offsets = [arena_bytes]
    for buffer in every_port:
        port_offsets.append(port_offsets[-1] + memory.aligned(buffer.nbytes))

    def row(call: Call) -> str:
        places = {**dict(enumerate(call.tensors)), MAX_TENSORS: call.packed}
        found = ((n, *spaces[at.buffer], at.offset) for n, at in places.items() if at)
        cells = (f"[{n}] = {{{space}, {start + offset}}}" for n, space, start, offset in found)
        return f"  {{{call.symbol}, {{{', '.join(cells)}}}}},\n"

    thread_bytes = memory.aligned(max(call.scratch_bytes for call in calls))
    symbols = ", ".join(dict.fromkeys(call.symbol for call in calls))
    needs = "".join(
        f'{{{word}, {bits}u, "this CPU lacks {name}, which the library was built to use"}}, '
        for name in target.features
        for word, bits in cpu.evidence(target.arch, name)
    )
    source = f"""#include "model/driver.h"
#define TABLES_ARE_DEFINED
#define API(name) {prefix}_##name
#define MEMORY_BYTES {port_offsets.pop()}
#define THREAD_BYTES {thread_bytes}
extern __attribute__((visibility("hidden"))) __typeof__(*(rlens_entry)0) {symbols};
extern __attribute__((visibility("hidden"))) const char weights[] __asm__(".Lweights");
__asm__(".pushsection .rodata\\n.balign 64\\n.Lweights: .incbin \\"weights\\"\\n.popsection");
static const int64_t port_offsets[] = {{{", ".join(map(str, port_offsets))}}};
static const requirement requirements[] = {{{needs}{{0}}}};
static const call calls[] = {{
{"".join(map(row, calls))}}};
#include "model/driver.h"
"""
    driver = compile_c(source, target.arch, {"weights": weights})
    arguments, results = ([port.tensor for port in side] for side in ports)
    sizes = len(calls), packing_calls, len(weights), arena_bytes, thread_bytes
    return Library(prefix, target, [driver, *objects], arguments, results, *sizes)
