"""Prints what the default CUDA schedules' inner loops hold. It needs no GPU, and measures nothing.

python docs/sass.py sm_87 sm_90      (after `pip install nvidia-cuda-nvdisasm`)

Instructions are counted in the SASS, and bank conflicts in the PTX interpreter of the tests.
"""

import re
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from rlens_tvm.backends import catalog
from rlens_tvm.backends.builder import Builder
from rlens_tvm.config.suites import read_entries
from rlens_tvm.search.ranking import Ranking

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from accuracy import random_inputs  # noqa: E402
from gpus import Interpreted, gpu_target  # noqa: E402


def inner_loop(cubin: bytes, kernel: str) -> list[str]:
    """The opcodes of the loop with the most multiply-adds, or of all of it if it has no loop."""
    program = next(
        f.locate() for f in metadata.files("nvidia-cuda-nvdisasm") if f.name == "nvdisasm"
    )
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        text = subprocess.check_output(
            [program, "-c", file.name], text=True, stderr=subprocess.DEVNULL
        )
    text = text.partition(f".text.{kernel}:")[2].partition("//-----")[0]
    jumps = re.finditer(r"BRA.*`\((\.L_\w+)\)", text)
    loops = [text[text.index(f"{jump[1]}:") : jump.end()] for jump in jumps]
    loops = [loop for loop in loops if re.search("FFMA|MMA", loop)] or [text]
    best = max(loops, key=lambda loop: len(re.findall("FFMA|MMA", loop)))
    return [op for op in re.findall(r"\*/\s+(?:@\S+ )?([A-Z]\w*)", best) if op != "NOP"]


def smaller(w):
    """With the same alignments, and so the same accesses, in a few blocks and turns."""

    def cut(size, most):
        return size if size <= most else most + size % 16

    if w.kind == "matmul":
        return replace(w, M=cut(w.M, 64), N=cut(w.N, 64), K=cut(w.K, 640))
    if w.kind == "conv2d":
        return replace(w, N=1, H=min(w.H, 12), W=min(w.W, 12))
    return replace(w, M=4)


with closing(Builder()) as builder:
    for entry in read_entries([ROOT / "schedules/cuda.txt"]):
        for target in map(gpu_target, sys.argv[1:]):
            w, small = entry.workload, smaller(entry.workload)
            schedule = Ranking(catalog.templates(w, target, 1), 1, 0).default
            built = builder.emit(builder.lower(w, target, schedule))
            unsplit = replace(
                schedule, knobs=tuple((k, 1 if k == "split" else v) for k, v in schedule.knobs)
            )
            few = builder.emit(builder.lower(small, target, unsplit))
            (kernel := Interpreted(str(small), few.lowered, few.compiled.ptx))(
                *random_inputs(str(small))
            )
            row = {"registers": built.registers.per_thread, "spills": built.registers.hot_spills}
            row |= {"conflicts": kernel.run.conflicts_in_loops}
            row |= {"load efficiency": round(kernel.run.load_efficiency, 2)}
            if int(target.mcpu[3:]) >= 75:  # nvdisasm has dropped the older ones
                ops = inner_loop(built.compiled.cubin, built.lowered.layout.run)
                row |= {
                    "multiply-adds": sum(op.endswith(("FFMA", "MMA")) for op in ops),
                    "of": len(ops),
                }
            print(w, target.mcpu, schedule, row, flush=True)
