"""Builds a schedule: TVM lowers it, and rlens-llc or NVRTC generates code."""

import hashlib
import re
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlens_tvm.backends.built import Built, Lowered
from rlens_tvm.backends.cpu import caller
from rlens_tvm.backends.cpu.clang import read_source
from rlens_tvm.backends.cpu.llc import Defined, Llc, spill_cost
from rlens_tvm.backends.cuda import building as cuda
from rlens_tvm.backends.cuda.nvrtc import Nvrtc, nvrtc_version
from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.decisions import STOCK, Hints, Schedule
from rlens_tvm.ir.gpu import Launch
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.function import Function
from rlens_tvm.ops.reference import Expected, expect, sample_positions
from rlens_tvm.ops.workload import Tensor, UserSchedule, Workload
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.process import Message, Worker, WorkerError

_PLACEHOLDER = "rlens_unnamed"


class _Source(NamedTuple):
    ir: str
    functions: list[Defined]


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _without_addresses(ir: str) -> str:
    """TVM names alias classes after its own pointers, which differ from run to run."""
    numbers: dict[str, int] = {}
    return re.sub(
        r'!"0x[0-9a-f]+', lambda found: f'!"buffer{numbers.setdefault(found[0], len(numbers))}', ir
    )


class Builder:
    """Raises WorkerError for a candidate that cannot be built; the next one is unaffected."""

    def __init__(self, timeout: float = 60.0) -> None:
        self.llc = Llc(timeout)
        self._nvrtc = Nvrtc(timeout)
        self._tvm = Worker.for_module("TVM", "rlens_tvm.backends.tvm_worker")
        self._timeout = timeout
        self._read = cache(self._read_afresh)  # an edit during a run must not change the code

    def start(self) -> None:
        self._tvm.start()

    def version(self, target: Target) -> str:
        return nvrtc_version() if target.gpu else self.llc.llvm_version

    def inspect(self, workload: Workload, target: Target) -> Workload:
        """Reads a user's file to learn what it computes. A spec knows that already."""
        if isinstance(workload, Function):
            source = self._read(workload.path, workload.cflags, target)
            result = caller.result_dtype(caller.find(workload, source.functions))
            return replace(workload, result=result, fingerprint=_hash(f"{workload!r}{source.ir}"))
        if not isinstance(workload, UserSchedule):
            return workload
        try:
            reply = self._ask("inspect", workload, target)
        except WorkerError as error:
            raise InputError(f"cannot use {quote(workload.path)}: {error}") from None
        buffers = tuple(
            Tensor(name, tuple(shape), dtype) for name, shape, dtype in reply["tensors"]
        )
        found = workload.path, reply["fingerprint"], buffers, reply["flops"]
        return UserSchedule(*found, dtype=buffers[0].dtype, out=buffers[-1].dtype)

    def expect(self, workload: Workload, target: Target, seed: int) -> Expected | None:
        """A schedule file has no reference but TVM's own build of it, and a function has none."""
        if isinstance(workload, Function):
            return None
        if not isinstance(workload, UserSchedule):
            return expect(workload, seed)
        positions = sample_positions(workload, seed)
        try:
            reply = self._ask("expect", workload, target, seed=seed, positions=positions.tolist())
        except WorkerError as error:
            raise InputError(f"TVM cannot run {quote(workload.path)}: {error}") from None
        values = np.array(reply["values"])
        if not np.isfinite(values).all():
            raise InputError(f"{quote(workload.path)} gives NaN or infinity for inputs in (-1, 1)")
        # Two compilers may fuse other multiply-adds, and the function may sum in float16.
        rounding = 3e-2 if workload.has_float16 else 1e-4
        return Expected(workload, seed, positions, values, rounding * np.abs(values).max())

    def lower(
        self,
        workload: Workload,
        target: Target,
        schedule: Schedule,
        packer_on: Target | None = None,
    ) -> Lowered:
        """With `packer_on`, it is only `pack`, and for that machine to run."""
        if isinstance(workload, Function):
            return self._lower_function(workload, target)
        names = {"pack": f"{_PLACEHOLDER}_pack", "run": f"{_PLACEHOLDER}_run"}
        more = {"schedule": str(schedule), "packer_on": packer_on and asdict(packer_on)}
        reply = self._ask("lower", workload, target, **more, **names)
        ir, target = reply["ir"], packer_on or target
        if not target.gpu:
            ir = self.llc.optimize(_without_addresses(ir), target, reply["exports"])
        # Symbols follow from the code, so different kernels never clash and equal ones are a tie.
        name = f"rlens_{_hash(ir)}"
        layout = Layout(
            f"{name}_pack", f"{name}_run", reply["packed_bytes"], reply["scratch_bytes"]
        )
        ir = ir.replace(_PLACEHOLDER, name)
        if target.gpu:
            launches = tuple(Launch(*launch) for launch in reply["launches"])
            shape = launches, len(workload.tensors)
            return cuda.Source(ir, target, layout, cuda.HINTED, reply["slack"], *shape)
        hot_function = reply["hot_function"].replace(_PLACEHOLDER, name)
        return Lowered(ir, target, layout, hot_function, reply["slack"])

    def emit(self, lowered: Lowered, hints: Hints = STOCK, **fields: Any) -> Built:
        if isinstance(lowered, cuda.Source):
            return cuda.emit(self._nvrtc, lowered, hints)
        emitted = self.llc.emit(lowered.ir, lowered.target, hints, **fields)
        for name in emitted.functions.keys() - {lowered.hot_function}:
            emitted.functions[name].pop("regalloc", None)  # large, and never hinted from here
        return Built(lowered, emitted.code, emitted.functions)

    def close(self) -> None:
        self._tvm.close()
        self._nvrtc.close()
        self.llc.close()

    def _read_afresh(self, path: str, cflags: tuple[str, ...], target: Target) -> _Source:
        module = read_source(Path(path), cflags, target, self._timeout)
        try:
            return _Source(*self.llc.read(module, target))
        except WorkerError as error:
            raise InputError(f"cannot use {quote(path)}: {error}") from None

    def _lower_function(self, function: Function, target: Target) -> Lowered:
        source = self._read(function.path, function.cflags, target)
        callee, name = caller.find(function, source.functions), f"rlens_{function.fingerprint}"
        layout = Layout(f"{name}_pack", f"{name}_run", 0, 0)
        ir = source.ir + caller.entry_points(function, callee, layout.pack, layout.run)
        # The work may be in a function that it calls, so hints go to whichever spills most.
        calls, reached = {f.symbol: f.calls for f in source.functions}, [callee.symbol]
        for symbol in reached:
            reached += [other for other in calls[symbol] if other in calls and other not in reached]
        if len(reached) > 1:
            reports = self.llc.emit(ir, target).functions
            reached.sort(key=lambda symbol: -spill_cost(reports[symbol]))
        return Lowered(ir, target, layout, reached[0], 1.0)

    def _ask(self, op: str, workload: Workload, target: Target, **more: Any) -> Message:
        what = {"workload": str(workload), "is_file": isinstance(workload, UserSchedule)}
        return self._tvm.call({"op": op, **what, "target": asdict(target), **more}, self._timeout)
