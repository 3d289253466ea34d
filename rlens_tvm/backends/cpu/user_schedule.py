"""A user's own TVM schedule, brought under the kernel contract."""

import hashlib
import runpy
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from rlens_tvm.backends.cpu.code import Arguments, Code
from rlens_tvm.backends.cpu.compute.prim_func import as_function, read_compute
from rlens_tvm.ir.dtypes import FLOAT16, FLOAT32, Array, DType
from rlens_tvm.ir.stages import Unscheduled
from rlens_tvm.ir.tensor import MAX_RANK, MAX_TENSORS, Tensor
from rlens_tvm.ops.compute import Compute
from rlens_tvm.ops.user_schedule import UserSchedule
from rlens_tvm.ops.work_folder import best_records

_STACK_BYTES = 16 << 10  # larger buffers move to scratch memory
_RUNTIME_PASSES = ("MakePackedAPI", "FP8StorageLegalize", "BF16StorageLegalize")


def read_file(path: str, task: int | None) -> UserSchedule | Compute:
    """A Python file, for TVM's current target, or a task of a work directory."""
    if task is not None:
        return replace(
            read_schedule(_replay_best(Path(path), task)), path=path, task=task, is_file=True
        )
    if (folder := str(Path(path).resolve().parent)) not in sys.path:
        sys.path.append(folder)  # as for a script, the modules beside it can be imported
    defined = runpy.run_path(path)
    if callable(make := defined.get("schedule")):
        if not isinstance(schedule := make(tvm.target.Target.current()), s_tir.Schedule):
            raise TypeError(
                f"schedule() returned {type(schedule).__name__}, not a tvm.s_tir.Schedule"
            )
        return replace(read_schedule(schedule), path=path, is_file=True)
    if not callable(make := defined.get("compute")):
        raise TypeError("it defines no function schedule(target), and no compute()")
    names = defined.get("const", ())
    names = (names,) if isinstance(names, str) else tuple(names)
    return read_compute(as_function(make()), path).with_fixed(names)


def read_schedule(schedule: Any) -> UserSchedule:
    functions = list(schedule.mod.functions.values())
    if len(functions) != 1:
        raise ValueError(f"the schedule has {len(functions)} functions, not one")
    function = functions[0].with_attr("global_symbol", "main")
    *inputs, _ = tensors = tuple(_tensors_of(function))
    if outputs := sorted(_written(function) & {tensor.name for tensor in inputs}):
        raise ValueError(f"it writes {outputs[0]}, and only its last buffer may be an output")
    fingerprint = hashlib.sha256(function.script().encode()).hexdigest()[:16]
    flops = int(s_tir.analysis.estimate_tir_flops(tvm.IRModule({"main": function})))
    source = tvm.ir.save_json(function)
    return UserSchedule(f"schedule#{fingerprint}", fingerprint, tensors, flops, None, source, False)


def _replay_best(folder: Path, task: int) -> Any:
    from tvm.s_tir.meta_schedule import database

    best = best_records(folder)[task]
    workload = database.Workload.from_json(best.workload)
    return database.TuningRecord.from_json(best.record, workload).as_measure_candidate().sch


def _written(function: Any) -> set[str]:
    names = set()

    def note(store: Any) -> Any:
        if any(store.buffer.same_as(buffer) for buffer in function.params):
            names.add(store.buffer.name)
        return store

    tvm_ffi.structural_map(function.body, [(tirx.BufferStore, note)])
    return names


def _tensors_of(function: Any) -> list[Tensor]:
    if not 2 <= len(function.params) <= MAX_TENSORS:
        raise ValueError(f"its function must take from 2 to {MAX_TENSORS} buffers")
    tensors = []
    for buffer in function.params:
        if not tirx.is_buffer_var(buffer) or str(buffer.ty.dtype) not in (FLOAT32, FLOAT16):
            raise ValueError(f"its argument {buffer.name} is not a float32 or float16 buffer")
        shape = buffer.ty.shape
        if not 1 <= len(shape) <= MAX_RANK or not all(isinstance(n, tirx.IntImm) for n in shape):
            raise ValueError(f"{buffer.name} must have from 1 to {MAX_RANK} fixed dimensions")
        tensors.append(Tensor(buffer.name, tuple(map(int, shape)), DType(str(buffer.ty.dtype))))
    return tensors


def run_stock(stage: Unscheduled, inputs: Sequence[Array]) -> list[Array]:
    """By TVM's own build, on this machine. The outputs start with every bit set, as on a device."""
    here = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    blank = (np.full(t.nbytes, 255, np.uint8).view(t.dtype).reshape(t.shape) for t in stage.writes)
    tensors = list(map(tvm.runtime.tensor, (*inputs, *blank)))
    function = tvm.ir.load_json(stage.function).with_attr("global_symbol", "main")
    tirx.build(function, here)["main"](*tensors)
    return [tensor.numpy() for tensor in tensors[len(inputs) :]]


def write_run(code: Code, arguments: Arguments, function: Any) -> None:
    """Lowers the function by TVM's passes, short of those that tie it to TVM's runtime."""
    target, function = tvm.target.Target.current(), function.with_attr("global_symbol", "main")
    module = tirx.transform.BindTarget(target.with_host(target))(tvm.IRModule({"main": function}))
    with tvm.transform.PassContext(disabled_pass=[f"tirx.{name}" for name in _RUNTIME_PASSES]):
        lowered = tirx.get_tir_pipeline("default")[0](module)["main"]

    def to_scratch(allocation: Any) -> Any:
        kind = allocation.buffer.ty
        size = int(np.prod([int(n) for n in kind.shape])) * tvm.DataType(str(kind.dtype)).itemsize
        if size <= _STACK_BYTES:
            return allocation
        return code.view(allocation.buffer, code.scratch(-(-size // 4)))

    def serial(loop: Any, first: Any = None, count: Any = None) -> Any:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        bounds = (loop.min, loop.extent) if first is None else (loop.min + first, count)
        return tirx.For(loop.loop_var, *bounds, tirx.ForKind.SERIAL, loop.body)

    def adapt(statement: Any) -> Any:
        return tvm_ffi.structural_map(
            statement, [(tirx.AllocBuffer, to_scratch), (tirx.For, serial)]
        )

    for buffer, pointer in zip(lowered.params, arguments.tensors, strict=True):
        if isinstance(offset := buffer.ty.elem_offset, tirx.Var):
            code.add(tirx.Bind(offset, tirx.const(0, str(offset.ty))))
        code.add(code.view(buffer, pointer))
    *before, last = tirx.stmt_list(lowered.body)
    # The contract has no barrier, so threads can share only a body that is one parallel loop.
    shared = isinstance(last, tirx.For) and last.kind == tirx.ForKind.PARALLEL
    if shared and all(isinstance(statement, tirx.DeclBuffer | tirx.Bind) for statement in before):
        for statement in before:
            code.add(statement)
        with code.share(int(last.extent), arguments) as task:
            index = task.astype(last.loop_var.ty)
            code.add(adapt(serial(last, index, tirx.const(1, str(last.loop_var.ty)))))
    else:
        with code.when(arguments.thread == 0):
            code.add(adapt(lowered.body))
