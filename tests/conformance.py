"""Exports ONNX's own node tests, and compares each library with the published results.

python tests/conformance.py [PATTERN] [--jobs N] [--relax]

A case counts if its tensors are float32, integers or booleans and ONNX Runtime passes it. Training,
classical ML, signals, control flow and shapes that depend on values are left out. An input that
only gives a shape, axes or a count becomes a constant, as in a real model; `as supplied` counts the
cases that have none. `--relax` tries TVM's own importer in place of ours.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from rlens_tvm import InputError
from rlens_tvm.backends.base import TargetRequest
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.config.options import Options
from rlens_tvm.models.codegen.library import build_program
from rlens_tvm.models.codegen.loaded import LoadedModel
from rlens_tvm.models.compiler import choose, read_model
from rlens_tvm.models.passes.planner import plan

LEFT_OUT = re.compile(
    "training|adagrad|adam|momentum|gradient|nllloss|sce_|ai_onnx_ml|tfidf|dft|stft|(hann|hamming|blackman)window"
    "|melweight|_if|loop|scan|nonzero|compress|unique|nonmax|bernoulli|random|_expanded"
)
# By operator, the inputs that decide a shape or an axis.
SETTINGS = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Split", "TopK"), (1,)),
    **dict.fromkeys(
        ("CumSum", "CumProd", "OneHot", "CenterCropPad", "AffineGrid", "Upsample"), (1,)
    ),
    **{"Slice": (1, 2, 3, 4), "Resize": (1, 2, 3), "Pad": (1, 3), "Range": (0, 1, 2)},
    **{"ConstantOfShape": (0,), "MaxUnpool": (2,), "Col2Im": (1, 2)},
}


def as_array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def matches(got, want):
    return len(got) == len(want) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a, b, 1e-3, 1e-5, equal_nan=True)
        for a, b in zip(got, want, strict=True)
    )


def counts(case):
    values = [*case.data_sets[0][0], *case.data_sets[0][1]]
    if LEFT_OUT.search(case.name) or any(isinstance(v, list) or v is None for v in values):
        return False
    return all(x.dtype == np.float32 or x.dtype.kind in "biu" for x in map(as_array, values))


def prepared(case):
    """Its model, the inputs that are left, the results, and whether it was changed."""
    model, (inputs, outputs) = (
        onnx.ModelProto.FromString(case.model.SerializeToString()),
        case.data_sets[0],
    )
    feeds = {v.name: as_array(x) for v, x in zip(model.graph.input, inputs, strict=True)}
    for node in model.graph.node:
        places = (1,) if node.op_type.startswith("Reduce") else SETTINGS.get(node.op_type, ())
        for name in (name for n, name in enumerate(node.input) if n in places and name in feeds):
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
            model.graph.input.remove(next(v for v in model.graph.input if v.name == name))
    return model, feeds, list(map(as_array, outputs)), len(feeds) < len(inputs)


@cache
def tools():
    builder = Builder()
    return builder, offline_target(TargetRequest(), builder.llc)


def ours(model, feeds):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "m.onnx"))
        options, (builder, target) = Options(out=folder), tools()
        program = plan(read_model(path, options))
        library = build_program(program, [choose(program, target, builder, options)], builder, "m")
    return [x.numpy() for x in LoadedModel(library, 2)([torch.tensor(x) for x in feeds.values()])]


def relax(model, feeds):
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    try:
        built = tvm.compile(
            tvm.relax.transform.DecomposeOpsForInference()(from_onnx(model)), "llvm"
        )
        machine = tvm.relax.VirtualMachine(built, tvm.cpu())
        made = machine["main"](*map(tvm.runtime.tensor, feeds.values()))
    except Exception as error:
        raise InputError(error) from None
    made = [made] if len(model.graph.output) == 1 else made
    return [x.numpy() if hasattr(x, "numpy") else np.array(x) for x in made]


def judge(job):
    """Gives the outcome, and its cause. A case that ONNX Runtime fails has none."""
    compute, (model, feeds, want, _) = job
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    try:
        assert matches(
            onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, feeds), want
        )
    except Exception:
        return None, ""
    try:
        with warnings.catch_warnings(action="ignore"):
            return "right" if matches(compute(model, feeds), want) else "WRONG", ""
    except InputError as error:
        return "refused", " ".join(str(error).split())[-150:]
    except Exception as error:
        return "CRASHED", repr(error)[:300]


def cases(pattern):
    with warnings.catch_warnings(action="ignore"):
        return {
            c.name: prepared(c)
            for c in collect_testcases(None)
            if re.search(pattern, c.name) and counts(c)
        }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--relax", action="store_true")
    flags, totals = parser.parse_args(), Counter()
    chosen, compute = cases(flags.pattern), relax if flags.relax else ours
    with ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("spawn")) as pool:
        outcomes = pool.map(judge, [(compute, case) for case in chosen.values()])
        for (name, case), (outcome, cause) in zip(chosen.items(), outcomes, strict=True):
            if outcome:
                totals.update(
                    [
                        outcome,
                        "cases",
                        *["right as supplied"] * (outcome == "right" and not case[-1]),
                    ]
                )
            if outcome not in (None, "right"):
                print(outcome, name, cause, flush=True)
    print(dict(totals))
    return bool(totals["WRONG"] or totals["CRASHED"])


if __name__ == "__main__":
    sys.exit(main())
