"""Compiles a program's steps, or takes a tuned artifact's, and makes a library of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from rlens_tvm.backends import catalog
from rlens_tvm.backends.blocks import ceil_div, even_block
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.built import short_hash
from rlens_tvm.backends.cpu.clang import read_own_c
from rlens_tvm.backends.cpu.features import Unit, used_features
from rlens_tvm.backends.template import CpuTemplate
from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.target import Target
from rlens_tvm.models.codegen import memory, routines
from rlens_tvm.models.codegen.driver import Call, Library, Place, Port, Variant, assemble
from rlens_tvm.models.codegen.program import Kind, Layer, Program, Routine
from rlens_tvm.models.codegen.views import Buffer, View
from rlens_tvm.models.codegen.weights import Stored, Weights
from rlens_tvm.models.graph.torch_types import TORCH_TYPES
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.policy.checkpoint import Checkpoint
from rlens_tvm.runtime.artifact import Manifest
from rlens_tvm.search.chosen import ChosenKernel, advice, renamed
from rlens_tvm.search.runner import Choice

_C_SECONDS = 600.0


class Choices(NamedTuple):
    """A schedule for each kind of layer, on one target."""

    target: Target
    layers: Mapping[Kind, Choice]


def build_program(
    program: Program,
    choices: Sequence[Choices],
    builder: Builder,
    name: str,
    *,
    threads: int = 1,
    portable: bool = False,
    policy: Checkpoint | None = None,
) -> Library:
    """A `portable` one demands only the features that it uses, which takes a while to learn.

    The `policy` advises, in one compile, on the code that has not been timed as it is.
    """
    prefix, constants, variants = _prefix(name), _Constants(), []
    for number, (target, layers) in enumerate(choices):
        kernels = {k: _Kernel(k, layers[k], builder, prefix, threads, policy) for k in layers}
        calls, bodies = list[Call](), dict[str, tuple[str, Routine]]()
        for step in program.steps:
            if isinstance(step, Layer):
                calls += kernels[step.kind].calls(step, constants)
                continue
            fresh = f"{prefix}_{number}_step{len(bodies)}", step
            symbol, _ = bodies.setdefault(routines.definition("", step, target), fresh)
            places = list(map(constants.place, step.tensors))
            calls.append(Call(symbol, step.name, places, work=step.work, complaint=step.complaint))
        homes = memory.overwritten(program, {k for k, own in kernels.items() if own.adds_in_place})
        steps = _compile_routines(dict(bodies.values()), target, builder, policy)
        if portable:
            units = dict.fromkeys([*(kernel.unit for kernel in kernels.values()), steps])
            target = replace(target, features=used_features(builder.llc, target, units))
        objects = [*(kernel.code for kernel in kernels.values()), steps.code]
        variants.append(Variant(target, objects, [call.moved(homes) for call in calls]))
    arguments, results = (
        [Port(name, view.shape, view.dtype, view.buffer) for name, view in side.items()]
        for side in (program.arguments, program.results)
    )
    return assemble(prefix, variants, constants.weights, (arguments, results), program)


def build_artifact(manifest: Manifest, code: bytes, name: str) -> Library:
    prefix = _prefix(name)
    code, layout = renamed(code, manifest.layout, prefix)
    ports = [Port(t.name, t.shape, t.dtype, Buffer(t.nbytes)) for t in manifest.tensors]
    calls = _calls(layout, Call("", manifest.workload, [Place(port.buffer) for port in ports]))
    variant = Variant(replace(manifest.target, features=manifest.features), [code], calls)
    sides = ports[: -manifest.outputs], ports[-manifest.outputs :]
    return assemble(prefix, [variant], Weights(), sides, Program(), len(calls) - 1)


def _prefix(name: str) -> str:
    return f"rlens_{short_hash(name)}"


class _Constants:
    def __init__(self) -> None:
        self.weights, self._stored = Weights(), dict[Buffer, Stored]()

    def place(self, view: View) -> Place:
        buffer, offset = view.buffer, view.dtype.nbytes * view.offset
        if buffer.content is not None and buffer not in self._stored:
            self._stored[buffer] = self.weights.add(buffer.content)
        return Place(self._stored.get(buffer, buffer), offset)


def _calls(layout: Layout, call: Call) -> list[Call]:
    """For weights that are known only when it runs."""
    packed = Place(Buffer(layout.packed_bytes)) if layout.packed_bytes else None
    call = call._replace(packed=packed, scratch_bytes=layout.scratch_bytes, phases=layout.phases)
    return [call._replace(symbol=s) for s in [layout.pack] * bool(packed) + [layout.run]]


def _split_by_columns(schedule: Schedule, w: Matmul, lanes: int, threads: int) -> Schedule:
    """When the rows vary, there may be too few to share among threads."""
    knobs = dict(schedule.knobs)
    knobs["nc"] = min(knobs["nc"], even_block(w.N, ceil_div(w.N, threads), knobs["nv"] * lanes))
    return Schedule(schedule.family, tuple(knobs.items()))


class _Kernel(ChosenKernel):
    def __init__(
        self,
        kind: Kind,
        choice: Choice,
        builder: Builder,
        owner: str,
        threads: int,
        policy: Checkpoint | None,
    ) -> None:
        (workload, varying, _), schedule, target = kind, choice.candidate.schedule, choice.target
        if varying and isinstance(workload, Matmul):
            schedule = _split_by_columns(schedule, workload, target.lanes, threads)
        template = catalog.instantiate(workload, target, schedule)
        self.adds_in_place = isinstance(template, CpuTemplate) and template.adds_in_place
        choice = choice._replace(candidate=choice.candidate._replace(schedule=schedule))
        super().__init__(workload, choice, builder, owner, policy, varying)

    def calls(self, layer: Layer[Any], constants: _Constants) -> list[Call]:
        layout, tensors, places = self.layout, layer.workload.tensors, list[Place | None]()
        given = [layer.data, *[layer.weights] * (layer.weights is not None)]
        given += [*(layer.more[t.name] for t in tensors[len(given) : -1]), layer.out]
        packs = layer.workload.packed_inputs if layout.packed_bytes else ()
        fixed = dict[int, torch.Tensor]()
        for number, (operand, tensor) in enumerate(zip(given, tensors, strict=True)):
            if isinstance(operand, View):
                step = layer.step(operand, tensor.name)
                places.append(constants.place(operand)._replace(step=step))
                continue
            assert operand is not None
            values = operand.to(TORCH_TYPES[tensor.dtype]).contiguous()
            if number in packs:
                fixed[number] = values
            places.append(None if number in packs else Place(constants.weights.add(values)))
        packed = None
        if fixed:
            content = self.pack({number: values.data_ptr() for number, values in fixed.items()})
            packed = Place(constants.weights.add(torch.from_numpy(content)))
        call = Call(layout.run, str(layer.workload), places, packed, layout.scratch_bytes)
        call = call._replace(sizes=layer.sizes, times=layer.times * layer.when)
        return [call] if packed else _calls(layout, call)


def _compile_routines(
    named: Mapping[str, Routine], target: Target, builder: Builder, policy: Checkpoint | None
) -> Unit:
    definitions = "".join(routines.definition(*pair, target) for pair in named.items())
    module = read_own_c(f'#include "model/operators.h"\n{definitions}', target, _C_SECONDS)
    ir, _ = builder.llc.read(module, target)
    emitted = builder.llc.emit(ir, target)
    spilling = [name for name, report in emitted.functions.items() if report.hot_spills]
    hints = advice(ir, target, builder, policy, only=spilling)
    return Unit(ir, hints, (builder.llc.emit(ir, target, hints) if hints else emitted).code)
