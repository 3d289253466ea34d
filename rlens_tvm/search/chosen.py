"""Kernels for a model's layers: tuned under one budget, and built from the store's best."""

import ctypes
import json
import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rlens_tvm.backends.arena import ALIGNMENT
from rlens_tvm.backends.base import TargetRequest
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.built import short_hash
from rlens_tvm.backends.cpu.features import Unit
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.backends.linker import rename
from rlens_tvm.backends.targets import parse_target
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import Options
from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.decisions import STOCK, Hints
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.result import Result
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import MAX_TENSORS
from rlens_tvm.ops.workload import Workload
from rlens_tvm.policy import one_pass
from rlens_tvm.policy.checkpoint import Checkpoint
from rlens_tvm.search.runner import Choice
from rlens_tvm.search.tuner import tune_each
from rlens_tvm.support.errors import FarmError
from rlens_tvm.support.files import write_file

# More weights than this fit no core's own cache, so every run fetches them again.
COLD_BYTES = 8 << 20


def tune_or_raise(entries: list[Entry], options: Options, quiet: bool) -> Result:
    """Gives the last entry's result."""
    with closing(tune_each(entries, options, quiet=quiet)) as results:
        for result in results:
            if result.status == "interrupted":
                raise KeyboardInterrupt
            if result.error:
                raise FarmError(result.error)
    return result


def tune_layers(entries: list[Entry], options: Options, quiet: bool) -> TargetRequest:
    """Gives the target as the device had it."""
    with tempfile.TemporaryDirectory(prefix="rlens-") as artifacts:
        tuning = options.model_copy(update={"out": Path(artifacts), "db": options.store})
        return parse_target(json.dumps(tune_or_raise(entries, tuning, quiet).target))


def advice(
    ir: str, target: Target, builder: Builder, policy: Checkpoint | None, only: list[str]
) -> Hints:
    """The policy's one compile, for those functions."""
    if not policy or not only:
        return STOCK
    policy.require_fit(target)
    return builder.llc.converse(ir, target, partial(one_pass.advise, policy), only=only)[1]


def renamed(code: bytes, layout: Layout, owner: str) -> tuple[bytes, Layout]:
    """Two libraries with the same kernel must not share its symbols. The new ones are as long."""
    old, new = layout.stem, f"rlens_{short_hash(owner + code.hex())}"
    pack, run = (symbol.replace(old, new) for symbol in (layout.pack, layout.run))
    return rename(code, old, new), replace(layout, pack=pack, run=run)


class ChosenKernel:
    """The `policy` advises on a loop that spills, unless that very code was tuned."""

    def __init__(
        self,
        workload: Workload,
        choice: Choice,
        builder: Builder,
        owner: str,
        policy: Checkpoint | None,
        varying: bool = False,
    ) -> None:
        (schedule, hints), target = choice.candidate, choice.target
        lowered = builder.lower(workload, target, schedule, varying=varying)
        hints = STOCK if varying else hints  # tuned ones belong to the very code that was timed
        built = builder.emit(lowered, hints)
        if (varying or not choice.tuned) and built.registers.hot_spills:
            hints = advice(lowered.ir, target, builder, policy, only=[lowered.hot_function])
            built = builder.emit(lowered, hints)
        self.unit, self.target = Unit(lowered.ir, hints, built.code), target
        self.code, self.layout = renamed(built.code, lowered.layout, owner)
        if workload.const and self.layout.packed_bytes:
            # This machine may not run the target's code, but it can lay weights out the same way.
            here = offline_target(TargetRequest(), builder.llc)
            if here.to_json() != target.to_json():
                built = builder.emit(builder.lower(workload, target, schedule, packer_on=here))
            binary, self._scratch_bytes = built.binary, built.lowered.layout.scratch_bytes
            with tempfile.NamedTemporaryFile(prefix="rlens-", suffix=f"{binary.name}.so") as file:
                write_file(Path(file.name), binary.library)
                self._packer = ctypes.CDLL(file.name)[binary.layout.pack]

    def pack(self, addresses: Mapping[int, int]) -> Array:
        """The packed weights as bytes, from those of the fixed inputs by their numbers."""
        packed, scratch = map(_aligned_zeros, (self.layout.packed_bytes, self._scratch_bytes))
        table = (ctypes.c_void_p * MAX_TENSORS)(*map(addresses.get, range(MAX_TENSORS)))
        memories = (ctypes.c_void_p(own.ctypes.data) for own in (packed, scratch))
        self._packer(table, *memories, ctypes.c_int64(0), ctypes.c_int64(1))
        return packed


def _aligned_zeros(size: int) -> Array:
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]
