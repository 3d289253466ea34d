"""Where a workload's IR comes from: one of our templates, a user's TVM schedule, or C."""

import hashlib
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np

from rlens_tvm.backends.built import UNNAMED, Generated, Lowered
from rlens_tvm.backends.catalog import backend_of, instantiate
from rlens_tvm.backends.cpu import caller
from rlens_tvm.backends.cpu.clang import read_source
from rlens_tvm.backends.llc import Defined
from rlens_tvm.backends.tools import Tools
from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.gpu import Launch
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.function import Function
from rlens_tvm.ops.reference import Expected, expect, sample_positions
from rlens_tvm.ops.user_schedule import UserSchedule
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import InputError, WorkerError, as_bad_input, quote
from rlens_tvm.support.process import Message


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class TemplateSource:
    def __init__(self, tools: Tools) -> None:
        self._tools = tools

    def inspect(self, workload: Any, target: Target) -> Workload:
        """Reads a user's file to learn what it computes. A spec knows that already."""
        return cast(Workload, workload)

    def expect(self, workload: Any, target: Target, seed: int) -> Expected | None:
        return expect(workload, seed)

    def lower(
        self,
        workload: Any,
        target: Target,
        schedule: Schedule,
        packer_on: Target | None,
        varying: bool,
    ) -> Lowered:
        more: Message = {"schedule": str(schedule), "varying": varying}
        more["packer_on"] = packer_on and asdict(packer_on)
        generated = Generated(**self._ask("lower", workload, target, **more))
        template, target = instantiate(workload, target, schedule), packer_on or target
        ir = backend_of(target).optimize(generated, target, self._tools)
        # Symbols follow from the code, so different kernels never clash and equal ones are a tie.
        name, packed = f"rlens_{_hash(ir)}", template.packed
        sizes = packed.nbytes, generated.scratch_bytes
        return Lowered(
            *(ir.replace(UNNAMED, name), target, Layout(f"{name}_pack", f"{name}_run", *sizes)),
            hot_function=generated.hot_function.replace(UNNAMED, name),
            slack=template.slack,
            tensors=len(workload.tensors),
            launches=tuple(Launch(*launch) for launch in generated.launches),
        )

    def _ask(self, op: str, workload: Workload, target: Target, **more: Any) -> Message:
        what: Message = {"workload": str(workload)}
        if isinstance(workload, UserSchedule):
            what |= {"path": workload.path, "task": workload.task}
        return self._tools.ask({"op": op, **what, "target": asdict(target), **more})


class ScheduleSource(TemplateSource):
    def inspect(self, workload: UserSchedule, target: Target) -> Workload:
        with as_bad_input(f"cannot use {quote(workload)}", WorkerError):
            reply = self._ask("inspect", workload, target)
        buffers = (Tensor(name, tuple(shape), DType(t)) for name, shape, t in reply["tensors"])
        return replace(
            workload,
            fingerprint=reply["fingerprint"],
            buffers=tuple(buffers),
            operations=reply["flops"],
        )

    def expect(self, workload: UserSchedule, target: Target, seed: int) -> Expected:
        """It has no reference but TVM's own build of it."""
        positions = sample_positions(workload, seed)
        with as_bad_input(f"TVM cannot run {quote(workload)}", WorkerError):
            reply = self._ask("expect", workload, target, seed=seed, positions=positions.tolist())
        values = np.array(reply["values"])
        if not np.isfinite(values).all():
            raise InputError(f"{quote(workload)} gives NaN or infinity for inputs in (-1, 1)")
        # Two compilers may fuse other multiply-adds, and the function may sum in a narrow type.
        rounding = 3e-2 if workload.is_narrow else 1e-4
        return Expected(
            workload, seed, positions, values, np.full_like(values, rounding * np.abs(values).max())
        )


class FunctionSource(TemplateSource):
    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._read = cache(self._read_afresh)  # an edit during a run must not change the code

    def inspect(self, workload: Function, target: Target) -> Workload:
        ir, defined = self._read(workload.path, workload.cflags, target)
        result = caller.RESULTS[caller.find(workload, defined).result]
        return replace(workload, result=result, fingerprint=_hash(f"{workload!r}{ir}"))

    def expect(self, workload: Function, target: Target, seed: int) -> None:
        """It has no reference; hinted code is only compared with stock."""

    def lower(self, workload: Function, target: Target, *_: Any) -> Lowered:
        ir, defined = self._read(workload.path, workload.cflags, target)
        callee, name = caller.find(workload, defined), f"rlens_{workload.fingerprint}"
        layout = Layout(f"{name}_pack", f"{name}_run", 0, 0)
        ir += caller.entry_points(workload, callee, layout.pack, layout.run)
        # The work may be in a function that it calls, so hints go to whichever spills most.
        calls, reached = {f.symbol: f.calls for f in defined}, [callee.symbol]
        for symbol in reached:
            reached += [other for other in calls[symbol] if other in calls and other not in reached]
        if len(reached) > 1:
            reports = self._tools.llc.emit(ir, target).functions
            reached.sort(key=lambda symbol: -reports[symbol].weighted.stack_traffic)
        return Lowered(ir, target, layout, reached[0], 1.0)

    def _read_afresh(
        self, path: str, cflags: tuple[str, ...], target: Target
    ) -> tuple[str, list[Defined]]:
        module = read_source(Path(path), cflags, target, self._tools.timeout)
        with as_bad_input(f"cannot use {quote(path)}", WorkerError):
            return self._tools.llc.read(module, target)


SOURCES = {"template": TemplateSource, "schedule": ScheduleSource, "C": FunctionSource}
