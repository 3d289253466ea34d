"""Schedules drawn from MetaSchedule's search space. They train and test the hint policy."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

from rlens_tvm.backends.cpu.code import Arguments, Code
from rlens_tvm.backends.cpu.templates.own import Foreign
from rlens_tvm.backends.template import knob
from rlens_tvm.ir.dtypes import FLOAT32
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.weighted_sum import WeightedSum
from rlens_tvm.ops.workload import Workload


def is_plain(w: Workload) -> bool:
    """Whether TVM's own operators compute it."""
    if not (isinstance(w, WeightedSum) and w.is_standard):
        return False
    extras = w.is_narrow or w.is_quantized or w.const or w.bias or w.act != "none"
    return not extras and getattr(w, "batch", 1) == getattr(w, "groups", 1) == 1


def computation(w: Workload, shapes: list[tuple[int, ...]]) -> Any:
    """TVM's own operator, unscheduled. For NHWC it takes its weights as [R, S, C, K]."""
    from tvm import te, topi

    x, weights = (te.placeholder(shape, FLOAT32) for shape in shapes)
    if isinstance(w, Conv2d):
        convolve = topi.nn.conv2d_nhwc if w.layout == "nhwc" else topi.nn.conv2d_nchw
        out = convolve(x, weights, w.stride, w.pad, w.dilation)
    else:
        assert isinstance(w, Matmul)
        out = topi.nn.matmul(x, weights, transpose_a=w.ta, transpose_b=w.tb)
    return te.create_prim_func([x, weights, out])


@contextmanager
def without_intrinsics(*chips: str) -> Iterator[None]:
    """MetaSchedule spends minutes importing intrinsics that float32 on a CPU never uses.

    This skips those of `chips`, or all. A target with AVX-512 looks its own up regardless.
    """
    package = "tvm.s_tir.tensor_intrin"
    stand_ins = [ModuleType(name) for name in [f"{package}.{chip}" for chip in chips] or [package]]
    for stand_in in stand_ins:
        sys.modules.setdefault(stand_in.__name__, stand_in)
    try:
        yield
    finally:
        for stand_in in stand_ins:
            if sys.modules[stand_in.__name__] is stand_in:
                del sys.modules[stand_in.__name__]


@dataclass(frozen=True)
class Sampled(Foreign[Workload]):
    family = "sampled"

    seed: int = knob(1)

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return is_plain(workload) and getattr(workload, "layout", "") != "nhwc"

    @classmethod
    def space(cls, workload: Workload, target: Target, threads: int) -> Iterator[Self]:
        return iter(())  # a random draw is no rival for the templates

    def run(self, code: Code, arguments: Arguments) -> None:
        import tvm
        from tvm.s_tir import meta_schedule

        from rlens_tvm.backends.cpu import user_schedule

        with without_intrinsics():
            context = meta_schedule.TuneContext(
                computation(self.workload, [tensor.shape for tensor in self.workload.tensors[:2]]),
                target=tvm.target.Target({"kind": "llvm", "num-cores": 1}),
                space_generator="post-order-apply",
                search_strategy="replay-trace",
                rand_state=self.seed,
                num_threads=1,
            )
        context.pre_tuning(max_trials=1, num_trials_per_iter=1)
        (drawn,) = context.generate_measure_candidates()
        user_schedule.write_run(code, arguments, drawn.sch.mod["main"])
