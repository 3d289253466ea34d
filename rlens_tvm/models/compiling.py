"""Models as users give them, and the way from one to a library."""

import importlib.util
import json
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.backends.targets import parse_cpu_target, parse_target
from rlens_tvm.ir.spec import whole_number
from rlens_tvm.ir.target import Target
from rlens_tvm.models import from_torch
from rlens_tvm.models.building import build_program
from rlens_tvm.models.driver import Library
from rlens_tvm.models.graph import Graph, Selection
from rlens_tvm.models.planning import plan
from rlens_tvm.models.program import Program
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import FarmError, InputError, quote
from rlens_tvm.support.process import WorkerError
from rlens_tvm.tuning.config import Entry
from rlens_tvm.tuning.options import Options
from rlens_tvm.tuning.records import best_known
from rlens_tvm.tuning.runner import Choice
from rlens_tvm.tuning.running import tune_each
from rlens_tvm.tuning.suite import models_among


class Compiled(NamedTuple):
    library: Library
    target: Target
    choices: dict[Workload, Choice]


def read_model(model: Any, options: Options, example_inputs: Sequence[Any] = ()) -> Graph:
    """`model` is a file, a torch module with its example inputs, or an exported program."""
    refusal = "a whole model cannot be built for --target cuda yet; single kernels can"
    parse_cpu_target(options.target, refusal)
    selection = Selection(options.input, options.output, dict(map(_shape, options.shape)))
    if isinstance(model, torch.nn.Module):
        if not len(example_inputs):
            raise InputError("a torch module needs example_inputs")
        model = from_torch.export_module(model, example_inputs)
    if isinstance(model, torch.export.ExportedProgram):
        return from_torch.read_program(model, selection)
    (path,) = models_among([model])
    if path.suffix.lower() == ".pt2":
        return from_torch.read_pt2(path, selection)
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise InputError("ONNX models need onnx and onnxruntime: pip install 'rlens_tvm[onnx]'")
    from rlens_tvm.models.from_onnx import read_onnx

    return read_onnx(path, selection)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, equals, sizes = text.rpartition("=")
    if not equals:
        raise InputError(f"--shape must be like input=1x3x224x224, not {quote(text)}")
    parts = sizes.lower().replace(",", "x").replace("×", "x").split("x")
    return name.strip(), tuple(whole_number("a size in --shape", size.strip()) for size in parts)


def layer_entries(program: Program, model: str) -> list[Entry]:
    counts = Counter(layer.workload for layer in program.layers)
    return [Entry(workload, model=model, repeats=count) for workload, count in counts.items()]


def model_entries(path: str | os.PathLike[str], options: Options) -> list[Entry]:
    if entries := layer_entries(plan(read_model(path, options)), os.fspath(path)):
        return entries
    raise InputError(f"{quote(path)} has no matmul, convolution or softmax to tune")


def compile_program(
    program: Program, options: Options, name: str, *, quiet: bool, portable: bool = False
) -> Compiled:
    """Tunes the layers unless the budget is 0, and then builds from the store's best."""
    entries, request = layer_entries(program, name), parse_target(options.target)
    if entries and options.budget != 0:
        with tempfile.TemporaryDirectory(prefix="rlens-") as artifacts:
            tuning = options.model_copy(update={"out": Path(artifacts), "db": options.store})
            with closing(results := tune_each(entries, tuning, quiet=quiet)):
                for result in results:
                    if result.status == "interrupted":
                        raise KeyboardInterrupt
                    if result.error:
                        raise FarmError(result.error)
                    request = parse_target(json.dumps(result.target))
    with closing(Builder(options.timeout)) as builder:
        builder.start()
        target = offline_target(request, builder.llc)
        choices = {e.workload: best_known(builder, e.workload, target, options) for e in entries}
        try:
            library = build_program(program, choices, target, builder, name, portable=portable)
        except WorkerError as error:
            raise FarmError(f"cannot build the model: {error}") from None
    return Compiled(library, library.target, choices)
