"""Builds a schedule in two steps: from its source to IR, and from that and hints to code.

The source is one of our templates, a user's TVM operator or schedule, or a function in C.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from rlens_tvm.backends.built import UNNAMED, Built, Generated, Lowered, short_hash
from rlens_tvm.backends.catalog import backend_of, instantiate
from rlens_tvm.backends.compute_builder import ComputeBuilder
from rlens_tvm.backends.cpu import caller
from rlens_tvm.backends.cpu.clang import read_source
from rlens_tvm.backends.llc import Defined
from rlens_tvm.backends.tools import Tools
from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.decisions import STOCK, Hints, Schedule
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.gpu import Launch
from rlens_tvm.ir.stages import Unscheduled
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops import compute_reference
from rlens_tvm.ops.compute import Compute
from rlens_tvm.ops.function import Function
from rlens_tvm.ops.reference import Expected, expect, make_inputs, sample_positions
from rlens_tvm.ops.user_schedule import UserSchedule
from rlens_tvm.ops.workload import Operator, Stress, Workload
from rlens_tvm.support.errors import InputError, WorkerError, as_bad_input, quote
from rlens_tvm.support.files import writing
from rlens_tvm.support.process import Message


class Builder(Tools):
    """Raises WorkerError for a candidate that cannot be built; the next one is unaffected."""

    def __init__(self, timeout: float = 60.0, jobs: int = 1) -> None:
        super().__init__(timeout, jobs)
        self._read = cache(self._read_afresh)  # an edit during a run must not change the code
        self._computes = ComputeBuilder(self, self.lower)

    def version(self, target: Target) -> str:
        return backend_of(target).version(self)

    def inspect(self, workload: Workload, target: Target) -> Workload:
        """Reads a user's file to learn what it computes. A spec knows that already."""
        if isinstance(workload, Function):
            ir, defined = self._read(workload.path, workload.cflags, target)
            result = caller.RESULTS[caller.find(workload, defined).result]
            return replace(workload, result=result, fingerprint=short_hash(f"{workload!r}{ir}"))
        if isinstance(workload, UserSchedule) and workload.is_file:
            request = {"op": "inspect", "path": workload.path, "task": workload.task}
            with as_bad_input(f"cannot use {quote(workload)}", WorkerError):
                facts = self.ask(request | {"target": asdict(target)})
            if "stages" in facts:
                return Compute.from_json(facts)
            facts["tensors"] = tuple(map(Tensor.from_json, facts["tensors"]))
            return UserSchedule(**facts)
        return workload

    def with_domains(self, compute: Compute) -> Compute:
        return compute_reference.with_domains(compute, self._run_by_tvm)

    def expect(self, workload: Workload, seed: int, stress: Stress = Stress.NONE) -> list[Expected]:
        """One for each output. A user's schedule has no reference but TVM's own build of it.

        A function has none at all; its hinted code is only compared with stock.
        """
        if isinstance(workload, Compute):
            return list(compute_reference.expect(workload, seed, stress, self._run_by_tvm))
        if not isinstance(workload, UserSchedule):
            return [expect(workload, seed, stress)] if isinstance(workload, Operator) else []
        positions, tensors = sample_positions(workload, seed), workload.tensors
        whole = Unscheduled(str(workload), "", workload.source, tensors[:-1], tensors[-1:])
        (output,) = self._run_by_tvm(whole, make_inputs(workload, seed))
        if not np.isfinite(values := output.ravel()[positions].astype(np.float64)).all():
            raise InputError(f"{quote(workload)} gives NaN or infinity for inputs in (-1, 1)")
        # Two compilers may fuse other multiply-adds, and the function may sum in a narrow type.
        tolerance = (3e-2 if workload.is_narrow else 1e-4) * np.abs(values).max()
        return [Expected(workload, seed, positions, values, np.full_like(values, tolerance))]

    def lower(
        self,
        workload: Workload,
        target: Target,
        schedule: Schedule,
        packer_on: Target | None = None,
        varying: bool = False,
    ) -> Lowered:
        """With `packer_on`, it is only `pack`, and for that machine to run.

        A `varying` kernel is for a model's driver, which tells it its sizes in each call.
        """
        if isinstance(workload, Function):
            return self._lower_function(workload, target)
        if isinstance(workload, Compute):
            return self._computes.lower(workload, target, schedule, packer_on)
        request: Message = {"op": "lower", "workload": str(workload), "target": asdict(target)}
        request |= {"schedule": str(schedule), "varying": varying}
        if isinstance(workload, UserSchedule):
            request |= {"source": workload.source, "tensors": workload.tensors}
        generated = Generated(**self.ask(request | {"packer_on": packer_on and asdict(packer_on)}))
        template, target = instantiate(workload, target, schedule), packer_on or target
        ir = generated.ir
        # Symbols follow from the code, so different kernels never clash and equal ones are a tie.
        name, sizes = f"rlens_{short_hash(ir)}", (template.packed.nbytes, generated.scratch_bytes)
        return Lowered(
            *(ir.replace(UNNAMED, name), target, Layout(f"{name}_pack", f"{name}_run", *sizes)),
            hot_function=generated.hot_function.replace(UNNAMED, name),
            slack=template.slack,
            tensors=len(workload.tensors),
            launches=tuple(Launch(*launch) for launch in generated.launches),
            separable=generated.separable,
        )

    def emit(self, lowered: Lowered, hints: Hints = STOCK, **fields: Any) -> Built:
        return backend_of(lowered.target).emit(lowered, hints, self, **fields)

    def _lower_function(self, workload: Function, target: Target) -> Lowered:
        ir, defined = self._read(workload.path, workload.cflags, target)
        callee, name = caller.find(workload, defined), f"rlens_{workload.fingerprint}"
        layout = Layout(f"{name}_pack", f"{name}_run", 0, 0)
        ir += caller.entry_points(workload, callee, layout.pack, layout.run)
        # The work may be in a function that it calls, so hints go to whichever spills most.
        calls, reached = {f.symbol: f.calls for f in defined}, [callee.symbol]
        for symbol in reached:
            reached += [other for other in calls[symbol] if other in calls and other not in reached]
        if len(reached) > 1:
            reports = self.llc.emit(ir, target).functions
            reached.sort(key=lambda symbol: -reports[symbol].weighted.stack_traffic)
        return Lowered(ir, target, layout, reached[0], 1.0)

    def _read_afresh(
        self, path: str, cflags: tuple[str, ...], target: Target
    ) -> tuple[str, list[Defined]]:
        module = read_source(Path(path), cflags, target, self.timeout)
        with as_bad_input(f"cannot use {quote(path)}", WorkerError):
            return self.llc.read(module, target)

    def _run_by_tvm(self, stage: Unscheduled, inputs: Sequence[Array]) -> list[Array]:
        with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
            with writing(path := Path(folder, "arrays.npz"), "wb") as file:
                np.savez(file, *inputs)
            with as_bad_input(f"TVM cannot run {quote(stage.name)}", WorkerError):
                self.ask({"op": "run", "stage": stage, "arrays": str(path)})
            with np.load(path) as arrays:
                return list(arrays.values())
