"""A user's own TVM schedule, brought under the kernel contract."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from rlens_tvm.backends.cpu.code import Arguments, Code
from rlens_tvm.ir.dtypes import FLOAT16, FLOAT32, Array, DType
from rlens_tvm.ir.tensor import MAX_RANK, MAX_TENSORS, Tensor
from rlens_tvm.ops.work_folder import best_records

_STACK_BYTES = 16 << 10  # larger buffers move to scratch memory
_RUNTIME_PASSES = ("MakePackedAPI", "FP8StorageLegalize", "BF16StorageLegalize")


def read_function(path: str, task: int | None) -> Any:
    """The scheduled function of a file, for TVM's current target, or of a work directory's task."""
    schedule = _run_file(path) if task is None else _replay_best(Path(path), task)
    functions = list(schedule.mod.functions.values())
    if len(functions) != 1:
        raise ValueError(f"the schedule has {len(functions)} functions, not one")
    return functions[0].with_attr("global_symbol", "main")


def _replay_best(folder: Path, task: int) -> Any:
    from tvm.s_tir.meta_schedule import database

    best = best_records(folder)[task]
    workload = database.Workload.from_json(best.workload)
    for function in workload.mod.functions.values():
        *inputs, _ = (buffer.name for buffer in tensors_of(function))
        if outputs := sorted(_written(function) & set(inputs)):
            raise ValueError(f"it writes {outputs[0]}, and only its last buffer may be an output")
    return database.TuningRecord.from_json(best.record, workload).as_measure_candidate().sch


def _written(function: Any) -> set[str]:
    names = set()

    def note(store: Any) -> Any:
        if any(store.buffer.same_as(buffer) for buffer in function.params):
            names.add(store.buffer.name)
        return store

    tvm_ffi.structural_map(function.body, [(tirx.BufferStore, note)])
    return names


def _run_file(path: str) -> Any:
    if (folder := str(Path(path).resolve().parent)) not in sys.path:
        sys.path.append(folder)  # as for a script, the modules beside it can be imported
    make = runpy.run_path(path).get("schedule")
    if not callable(make):
        raise TypeError("it defines no function schedule(target)")
    schedule = make(tvm.target.Target.current())
    if not isinstance(schedule, s_tir.Schedule):
        raise TypeError(f"schedule() returned {type(schedule).__name__}, not a tvm.s_tir.Schedule")
    return schedule


def tensors_of(function: Any) -> list[Tensor]:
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


def count_flops(function: Any) -> int:
    return int(s_tir.analysis.estimate_tir_flops(tvm.IRModule({"main": function})))


def stock_output(function: Any, inputs: Sequence[Array], output: Tensor) -> Array:
    """What TVM's own build of the function computes on this machine."""
    here = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    blank = np.full(output.shape, np.nan, output.dtype.storage)
    arrays = [tvm.runtime.tensor(array) for array in (*inputs, blank)]
    tirx.build(function, here)["main"](*arrays)
    return np.asarray(arrays[-1].numpy())


def write_run(code: Code, arguments: Arguments, function: Any) -> None:
    """Lowers the function by TVM's passes, short of those that tie it to TVM's runtime."""
    target = tvm.target.Target.current()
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
