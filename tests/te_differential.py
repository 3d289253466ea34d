"""Compares our kernels for drawn TE programs with TVM's own build, and with our float64 reference.

python tests/te_differential.py FIRST_SEED COUNT
"""

import random
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import tvm
from te_programs import Drawer
from tvm import te

from rlens_tvm.backends import catalog
from rlens_tvm.backends.base import TargetRequest
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.compute import products
from rlens_tvm.backends.cpu.compute.plan import plan_of
from rlens_tvm.backends.cpu.compute.prim_func import read_compute
from rlens_tvm.backends.cpu.compute.steps import Call
from rlens_tvm.backends.cpu.targets import describe
from rlens_tvm.backends.cpu.user_schedule import run_stock
from rlens_tvm.backends.targets import choose_target
from rlens_tvm.farm import loopback
from rlens_tvm.farm.harness import Harness
from rlens_tvm.farm.pool import Pool
from rlens_tvm.ir.stages import Unscheduled
from rlens_tvm.ir.target import Target
from rlens_tvm.ops import compute_reference
from rlens_tvm.ops.reference import make_inputs
from rlens_tvm.ops.workload import Stress
from rlens_tvm.runtime.kernel import Kernel
from rlens_tvm.search.ranking import Ranking


def drawn(builder, seed, target):
    """A program, as a function and as a workload, with any of its schedules and threads."""
    r, (inputs, outputs) = random.Random(seed), Drawer(seed).draw()
    function, threads = te.create_prim_func([*inputs, *outputs]), r.choice([1, 1, 2, 3])
    fixed = tuple(x.name for x in inputs[1:] if r.random() < 0.8) if seed % 2 else ()
    compute = builder.with_domains(
        replace(read_compute(function).with_fixed(fixed), threads=threads)
    )
    ranking = Ranking(catalog.templates(compute, target, threads), threads, 0)
    schedule = r.choice(ranking.schedules) if r.random() < 0.6 else ranking.default
    return function, compute, schedule


def check_on_device(builder, pool, compute, built, seed):
    harness, stress = Harness(pool, compute, compute.threads, 60), Stress(1 + seed % 4)
    for own in [Stress.NONE] + [stress] * bool(compute.stressed(stress)):
        for expected in builder.expect(compute, seed, own):
            digest = harness.check(built.binary, expected, 1 if own else built.lowered.slack)
            assert isinstance(digest, str), digest


def compare(builder, pool, target, folder, seed):
    """Programs this small are mostly left to loops, so two in three are pressed into families."""
    with mock.patch.object(products, "_LEAST_REUSE", 1e-3 if seed % 3 else products._LEAST_REUSE):
        return _compare(builder, pool, target, folder, seed)


def _compare(builder, pool, target, folder, seed):
    function, compute, schedule = drawn(builder, seed, target)
    try:
        built = builder.emit(builder.lower(compute, target, schedule))
        check_on_device(builder, pool, compute, built, seed)
        (library := Path(folder, f"{built.binary.name}.so")).exists() or library.write_bytes(
            built.binary.library
        )
        settings = built.binary.layout, compute.threads, compute.outputs, compute.fixed
        kernel, inputs = (
            Kernel("drawn", compute.tensors, library, *settings),
            make_inputs(compute, seed),
        )
        if compute.fixed:
            layer = kernel.bind(*(inputs[n] for n in compute.fixed))
            ours = layer(*(x for n, x in enumerate(inputs) if n not in compute.fixed))
        else:
            ours = kernel(*inputs)
        outputs = compute.tensors[-compute.outputs :]
        theirs = run_stock(Unscheduled("", "", tvm.ir.save_json(function), (), outputs), inputs)
        # The reference says only how far rounding can move each output.
        leeway = compute_reference._Evaluation(compute, seed, Stress.NONE, run_stock)
        for tensor, got, want in zip(outputs, ours if outputs[1:] else [ours], theirs, strict=True):
            with np.errstate(all="ignore"):
                slack = np.nan_to_num(leeway.read(tensor, np.arange(tensor.size)).error, nan=np.inf)
                got, want = (x.astype(np.float64).ravel() for x in (got, want))
                allowed = 8 * built.lowered.slack * slack + 2 * tensor.dtype.epsilon * (
                    abs(want) + 1e-4
                )
                wrong = (abs(got - want) > allowed) | (np.isnan(got) != np.isnan(want))
            assert not wrong.any(), f"{tensor.name}: {got[wrong][:4]}, not {want[wrong][:4]}"
    except Exception as error:
        error.add_note(f"seed {seed}, {schedule}, {compute.threads} threads, for {target.mcpu}")
        raise
    steps = (step for phase in plan_of(compute).phases for step in phase)
    return {step.workload.kind if isinstance(step, Call) else "loops" for step in steps}


def main(first, count):
    counts = Counter()
    with (
        closing(Builder()) as builder,
        tempfile.TemporaryDirectory() as folder,
        loopback.local_farm() as tracker,
        closing(Pool(tracker, loopback.KEY, longest=60, wait=60)) as pool,
    ):
        own = choose_target(TargetRequest(), pool.device, builder)
        plainest = describe(
            Target(own.arch, "x86-64" if own.arch == "x86_64" else "generic"), builder.llc
        )
        for seed in range(first, first + count):
            try:
                counts.update(
                    [*compare(builder, pool, own if seed % 8 else plainest, folder, seed), "agreed"]
                )
            except Exception as error:
                counts["failed"] += 1
                print(f"seed {seed}", *traceback.format_exception(error, limit=-2), flush=True)
    print(dict(counts))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
