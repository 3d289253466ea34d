"""Tunes six workloads with TVM's own MetaSchedule, and leaves its work directory for `tune`.

python docs/metaschedule.py FOLDER [--trials N] [--cpu CPU] [--only NAME...]
"""

import argparse

import tvm
from tvm import te, topi
from tvm.s_tir import meta_schedule

from rlens_tvm.backends.cpu.templates.sampled import without_intrinsics

WORKLOADS = {
    "matmul": (topi.nn.matmul, (256, 256), (256, 256)),
    "dense": (topi.nn.dense, (128, 768), (768, 768)),
    "batch_matmul": (topi.nn.batch_matmul, (12, 128, 64), (12, 128, 64)),
    "conv_nchw": (lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 1, 1), (1, 64, 28, 28), (64, 64, 3, 3)),
    "conv_nhwc": (lambda x, w: topi.nn.conv2d_nhwc(x, w, 1, 1, 1), (1, 28, 28, 64), (3, 3, 64, 64)),
    "pointwise": (
        lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 0, 1),
        (1, 64, 56, 56),
        (256, 64, 1, 1),
    ),
}


def build(module, target, _):
    """As the stock builder does it, which first spends a minute importing intrinsics."""
    strip = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
    return tvm.tirx.build(strip(module), target)


def main(folder, trials, cpu, only):
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": 1})
    builder = meta_schedule.builder.LocalBuilder(f_build=build, timeout_sec=60)
    for name in only:
        compute, *shapes = WORKLOADS[name]
        inputs = [te.placeholder(shape) for shape in shapes]
        function = te.create_prim_func([*inputs, compute(*inputs)])
        with without_intrinsics("cuda", "rocm", "hexagon"):
            meta_schedule.tune_tir(
                function,
                target,
                folder,
                trials,
                num_trials_per_iter=32,
                builder=builder,
                seed=1,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--cpu", default=tvm.target.codegen.llvm_get_system_cpu())
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    main(**vars(parser.parse_args()))
