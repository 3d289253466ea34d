"""Compiles a program's steps, or takes a tuned artifact's, and makes a library of them."""

import ctypes
import hashlib
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlens_tvm.backends import catalog
from rlens_tvm.backends.base import TargetRequest
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.clang import read_source
from rlens_tvm.backends.cpu.features import Unit, used_features
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.backends.linking import rename
from rlens_tvm.backends.template import CpuTemplate
from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.decisions import STOCK
from rlens_tvm.ir.dtypes import FLOAT32
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.models import memory, routines
from rlens_tvm.models.driver import Call, Library, Place, Port, assemble
from rlens_tvm.models.program import Buffer, Layer, Program, Routine, View
from rlens_tvm.ops.workload import Workload
from rlens_tvm.runtime.artifact import Manifest
from rlens_tvm.support.files import write_file
from rlens_tvm.tuning.runner import Choice

_C_SECONDS = 600.0


def build_program(
    program: Program,
    choices: Mapping[Workload, Choice],
    target: Target,
    builder: Builder,
    name: str,
    *,
    portable: bool = False,
) -> Library:
    """A `portable` one demands only the features that it uses, which takes a while to learn."""
    prefix, calls = _prefix(name), list[Call]()
    kernels = {w: _Kernel(w, choice, builder, prefix) for w, choice in choices.items()}
    bodies: dict[tuple[str, int], tuple[str, Routine]] = {}
    for step in program.steps:
        if isinstance(step, Layer):
            calls += kernels[step.workload].calls(step)
            continue
        fresh = f"{prefix}_step{len(bodies)}", step
        symbol, _ = bodies.setdefault((step.body, len(step.tensors)), fresh)
        calls.append(Call(symbol, list(map(_place, step.tensors))))
    homes = memory.overwritten(program, {w for w, k in kernels.items() if k.adds_in_place})
    calls = [call.moved(homes) for call in calls]
    objects = list(dict.fromkeys(kernel.code for kernel in kernels.values()))
    objects.append((steps := _compile_routines(dict(bodies.values()), target, builder)).code)
    if portable:
        units = dict.fromkeys([*(kernel.unit for kernel in kernels.values()), steps])
        target = replace(target, features=used_features(builder.llc, target, units))
    arguments, results = (
        [Port(Tensor(name, tuple(v.form.shape), FLOAT32), v.buffer) for name, v in side.items()]
        for side in (program.arguments, program.results)
    )
    return assemble(prefix, target, objects, calls, (arguments, results))


def build_artifact(manifest: Manifest, code: bytes, name: str) -> Library:
    prefix = _prefix(name)
    code, layout = renamed(code, manifest.layout, prefix)
    ports = [Port(tensor, Buffer(tensor.nbytes)) for tensor in manifest.tensors]
    calls = _calls(layout, [Place(port.buffer) for port in ports])
    target = replace(manifest.target, features=manifest.features)
    return assemble(prefix, target, [code], calls, (ports[:-1], ports[-1:]), len(calls) - 1)


def renamed(code: bytes, layout: Layout, owner: str) -> tuple[bytes, Layout]:
    """Two libraries with the same kernel must not share its symbols. The new ones are as long."""
    old = layout.run.removesuffix("_run")
    new = _prefix(owner + hashlib.sha256(code).hexdigest())
    pack, run = (symbol.replace(old, new) for symbol in (layout.pack, layout.run))
    return rename(code, old, new), Layout(pack, run, layout.packed_bytes, layout.scratch_bytes)


def _prefix(name: str) -> str:
    return f"rlens_{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _place(view: View) -> Place:
    return Place(view.buffer, 4 * int(view.form.storage_offset()))


def _calls(layout: Layout, tensors: list[Place | None]) -> list[Call]:
    """For weights that are known only when it runs."""
    packed = Place(Buffer(layout.packed_bytes)) if layout.packed_bytes else None
    symbols = [layout.pack] * bool(packed) + [layout.run]
    return [Call(symbol, tensors, packed, layout.scratch_bytes) for symbol in symbols]


class _Kernel:
    def __init__(self, workload: Workload, choice: Choice, builder: Builder, owner: str) -> None:
        (schedule, hints), target = choice.candidate, choice.target
        template = catalog.instantiate(workload, target, schedule)
        self.adds_in_place = isinstance(template, CpuTemplate) and template.adds_in_place
        built = builder.emit(builder.lower(workload, target, schedule), hints)
        self.unit = Unit(built.lowered.ir, hints, built.code)
        self.code, self._layout = renamed(built.code, built.lowered.layout, owner)
        if workload.const and self._layout.packed_bytes:
            # This machine may not run the target's code, but it can lay weights out the same way.
            here = offline_target(TargetRequest(), builder.llc)
            binary = builder.emit(builder.lower(workload, target, schedule, packer_on=here)).binary
            with tempfile.NamedTemporaryFile(prefix="rlens-", suffix=f"{binary.name}.so") as file:
                write_file(Path(file.name), binary.library)
                self._packer = ctypes.CDLL(file.name)[binary.layout.pack]

    def calls(self, layer: Layer[Any]) -> list[Call]:
        layout, weights = self._layout, layer.weights
        bias = View.of(layer.bias) if isinstance(layer.bias, torch.Tensor) else layer.bias
        rest = [_place(view) for view in (bias, layer.residual, layer.out) if view]
        if isinstance(weights, torch.Tensor) and layout.packed_bytes:
            packed = Place(Buffer(layout.packed_bytes, self._pack(weights)))
            return [
                Call(layout.run, [_place(layer.data), None, *rest], packed, layout.scratch_bytes)
            ]
        weights = View.of(weights) if isinstance(weights, torch.Tensor) else weights
        return _calls(layout, [*(_place(view) for view in (layer.data, weights) if view), *rest])

    def _pack(self, weights: torch.Tensor) -> bytes:
        weights, layout = weights.float().contiguous(), self._layout
        packed, scratch = _zeros(layout.packed_bytes), _zeros(layout.scratch_bytes)
        table = (ctypes.c_void_p * 8)(None, weights.data_ptr())
        memories = (ctypes.c_void_p(array.ctypes.data) for array in (packed, scratch))
        self._packer(table, *memories, ctypes.c_int64(0), ctypes.c_int64(1))
        return packed.tobytes()


def _zeros(size: int) -> np.typing.NDArray[np.uint8]:
    array = np.zeros(size + memory.ALIGNMENT, np.uint8)
    return array[-array.ctypes.data % memory.ALIGNMENT :][:size]


def _compile_routines(named: Mapping[str, Routine], target: Target, builder: Builder) -> Unit:
    definitions = "".join(routines.definition(*pair) for pair in named.items())
    flags = f"-I{resources.files('rlens_tvm.native')}", "-fno-math-errno", "-fno-stack-protector"
    with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
        source = Path(folder, "steps.c")
        write_file(source, f'#include "model/operators.h"\n{definitions}'.encode())
        module = read_source(source, flags, target, _C_SECONDS)
    ir, _ = builder.llc.read(module, target)
    return Unit(ir, STOCK, builder.llc.emit(ir, target).code)
