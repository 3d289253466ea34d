"""Drawn CUDA kernels on a real GPU, with every output compared with torch's in float64.

python tests/gpu_corpus.py build FOLDER SEED COUNT   needs no GPU
python tests/gpu_corpus.py run FOLDER [COUNT]        needs a CUDA build of torch, and no TVM

Code for an architecture older than the GPU's goes through the driver's own compiler.
"""

import ctypes
import json
import multiprocessing
import random
import sys
from collections import Counter
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from accuracy import assert_keeps_the_rule
from gpus import gpu_target
from hypothesis import HealthCheck, Phase, given, seed, settings
from strategies import gpu_cases
from support import assert_computes, random_inputs

from rlens_tvm.backends import catalog
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cuda.templates import FAMILIES
from rlens_tvm.ir.binary import Layout
from rlens_tvm.learn.corpus import draw_gpu_workload
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.policy import occupancy
from rlens_tvm.runtime.cuda import CudaKernel
from rlens_tvm.support.errors import WorkerError

ARCHITECTURES = "sm_53", "sm_72", "sm_75", "sm_80", "sm_87", *["sm_90"] * 5


def small_cases(family, number, count):
    """Odd sizes and every flag, with any schedule."""
    found = []

    @seed(number)
    @settings(
        max_examples=count,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(gpu_cases(family))
    def collect(case):
        found.append((parse_workload(case[0]), catalog.parse_schedule(case[1])))

    collect()
    return found


def cases(draw, count):
    """Half are small. Half fill the GPU, where a race would show, with a searched schedule."""
    for family in FAMILIES:
        for workload, schedule in small_cases(
            family.family, draw.random(), count // 2 // len(FAMILIES)
        ):
            yield workload, gpu_target(draw.choice(ARCHITECTURES)), schedule
    for _ in range(count // 2):
        workload, target = draw_gpu_workload(draw), gpu_target(draw.choice(ARCHITECTURES))
        space = catalog.templates(workload, target, 1)
        family = draw.choice(sorted({t.family for t in space}))
        yield workload, target, draw.choice([t for t in space if t.family == family]).schedule


def build(folder, number, count):
    folder.mkdir(exist_ok=True)
    draw = random.Random(number)
    with closing(Builder()) as builder:
        for workload, target, schedule in cases(draw, count):
            if catalog.instantiate(workload, target, schedule).obstacle:
                continue
            built = builder.emit(builder.lower(workload, target, schedule))
            if draw.random() < 0.25:
                with suppress(WorkerError, IndexError):  # there may be no hint that it can take
                    built = builder.emit(built.lowered, draw.choice(occupancy.actions(built)).hints)
            (path := folder / f"{built.binary.name}.so").write_bytes(built.binary.library)
            case = str(workload), str(schedule), target.mcpu, asdict(built.binary.layout)
            path.with_suffix(".json").write_text(json.dumps(case))


def to_gpu(array, tensor):
    words = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return words.cuda().view(getattr(torch, tensor.dtype)).view(tensor.shape)


def in_two_graphs(path, layout, tensors):
    """The outputs of graphs that run at once, on scratch memory that the launcher finds them."""
    library, outputs, graphs = ctypes.CDLL(path), [], []
    packed = torch.empty(layout.packed_bytes, dtype=torch.uint8, device="cuda")
    for _ in range(2):
        outputs.append(torch.zeros_like(tensors[-1]))
        table = (ctypes.c_void_p * len(tensors))(
            *(x.data_ptr() for x in (*tensors[:-1], outputs[-1]))
        )
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            rest = packed.data_ptr(), torch.cuda.current_stream().cuda_stream
            for name in (layout.pack, layout.run):
                assert library[name](table, *map(ctypes.c_void_p, rest)) == 0
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    return outputs


def check(path):
    spec, schedule, arch, fields = json.loads(path.with_suffix(".json").read_text())
    workload, layout = parse_workload(spec), Layout(**fields)
    kernel = CudaKernel(spec, workload.tensors, path, layout, 1)

    def call(*arrays):
        inputs = list(map(to_gpu, arrays, workload.tensors))
        out = kernel(*inputs)
        others = [kernel(*inputs, out=torch.ones_like(out)) for _ in range(4)]
        others += in_two_graphs(path, layout, [*inputs, out]) if layout.scratch_bytes else []
        first, *rest = (x.view(torch.uint8) for x in (out, *others))
        assert all(map(first.equal, rest)), "its bits differ from call to call"
        return first.cpu().numpy()

    torch.set_num_threads(1)
    try:
        if workload.tensors[0].dtype.is_float:
            assert_keeps_the_rule(spec, call, random_inputs(spec))
        else:
            assert_computes(spec, call)
    except (AssertionError, RuntimeError) as error:
        print(spec, schedule, arch, path.name, " ".join(str(error).split())[:300], flush=True)
        return "WRONG"
    return f"{schedule.partition(':')[0]} {arch}"


def run(folder, count=None):
    with multiprocessing.get_context("fork").Pool() as pool:
        found = Counter(pool.imap_unordered(check, sorted(folder.glob("*.so"))[:count]))
    print(found.total(), "kernels:", dict(sorted(found.items())))
    sys.exit(not found or "WRONG" in found)


if __name__ == "__main__":
    {"build": build, "run": run}[sys.argv[1]](Path(sys.argv[2]).absolute(), *map(int, sys.argv[3:]))
