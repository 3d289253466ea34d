"""TVM's own tuner as a peer: the best kernel that MetaSchedule finds in 256 trials."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.s_tir import meta_schedule

from rlens_tvm.backends.codegen import tvm_target
from rlens_tvm.backends.cpu.templates.sampled import computation, without_intrinsics
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.files import locked

TRIALS = 256


def _build(module: Any, machine: Any, _parameters: object) -> Any:
    # As in the stock builder: its runner hands a candidate the weights already rearranged.
    strip = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
    return tvm.tirx.build(strip(module), machine)


def operator_call(w: Workload, inputs: list[Array], *tuner: Any) -> Callable[[], Any]:
    """For a spec, on TVM's own operator."""
    if isinstance(w, Conv2d) and w.layout == "nhwc":  # TVM's operator wants [R, S, C, K]
        inputs = [inputs[0], np.ascontiguousarray(inputs[1].transpose(2, 3, 1, 0))]
    call, _ = tuned_calls(computation(w, [array.shape for array in inputs]), inputs, *tuner)
    return lambda: call()[0]


def tuned_calls(
    function: Any, inputs: list[Array], target: Target, threads: int, folder: Path
) -> tuple[Callable[[], list[Array]], Callable[[], list[Array]]]:
    """Searches unless `folder` already holds the trials, and gives two calls of the best kernel.

    The second is only for timing: it takes any fixed weights as if they were rearranged already.
    """
    os.environ["TVM_NUM_THREADS"] = str(threads)
    machine = tvm_target(target, **{"num-cores": threads})
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        database = meta_schedule.database.JSONDatabase(work_dir=str(folder))
        if not (folder / "finished").exists():
            # The stock builder spends most of its time limit on intrinsics that it never uses.
            builder = meta_schedule.builder.LocalBuilder(f_build=_build, timeout_sec=60)
            parts = {"builder": builder, "database": database, "seed": 1}
            other_cpu = "arm_cpu" if target.arch == "x86_64" else "x86"
            with without_intrinsics("cuda", "rocm", "hexagon", other_cpu):
                meta_schedule.tune_tir(function, machine, str(folder), TRIALS, **parts)
            (folder / "finished").touch()
    best = meta_schedule.tir_integration.compile_tir(database, function, machine)
    if best is None:
        raise RuntimeError(f"MetaSchedule built no kernel; its logs are in {folder}")
    timed = meta_schedule.arg_info.ArgInfo.from_entry_func(best.mod, remove_preproc=True)
    outputs = [np.empty(tuple(own.shape), str(own.dtype)) for own in timed[len(inputs) :]]
    moved = [np.resize(x, tuple(own.shape)) for x, own in zip(inputs, timed, strict=False)]
    whole, bare = tvm.tirx.build(best.mod, machine), _build(best.mod, machine, None)
    return _call(whole, inputs, outputs), _call(bare, moved, outputs)


def _call(module: Any, inputs: list[Array], outputs: list[Array]) -> Callable[[], list[Array]]:
    tensors, main = [tvm.runtime.tensor(array) for array in (*inputs, *outputs)], module["main"]
    results = list(map(np.from_dlpack, tensors[len(inputs) :]))

    def call() -> list[Array]:
        main(*tensors)
        return results

    return call
