"""Runs what gpu_corpus.py built on a real GPU, and compares every output with torch's in float64.

python tests/gpu_check.py FOLDER        needs a CUDA build of torch, and no compiler

Code for an architecture older than the GPU's goes through the driver's own compiler.
"""

import ctypes
import json
import multiprocessing
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from accuracy import assert_computes, assert_keeps_the_rule, random_inputs

from rlens_tvm.ir.binary import Layout
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.runtime.cuda import CudaKernel


def to_gpu(array, tensor):
    words = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return words.cuda().view(getattr(torch, tensor.dtype)).view(tensor.shape)


def in_two_graphs(path, layout, tensors):
    """The outputs of graphs that run at once, on scratch memory that the launcher finds them."""
    library, outputs, graphs = ctypes.CDLL(path), [], []
    packed = tensors[0].new_empty(layout.packed_bytes, dtype=torch.uint8)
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

    try:
        if workload.tensors[0].dtype.is_float:
            assert_keeps_the_rule(spec, call, random_inputs(spec))
        else:
            assert_computes(spec, call)
    except (AssertionError, RuntimeError) as error:
        print(spec, schedule, arch, path.name, " ".join(str(error).split())[:300], flush=True)
        return "WRONG"
    return f"{schedule.partition(':')[0]} {arch}"


def main(folder):
    with multiprocessing.get_context("fork").Pool(None, torch.set_num_threads, [1]) as pool:
        found = Counter(pool.imap_unordered(check, sorted(folder.glob("*.so"))))
    print(found.total(), "kernels:", dict(sorted(found.items())))
    sys.exit(not found or "WRONG" in found)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
