"""Models as users give them, and the way from one to a library."""

import importlib.util
import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import torch

from rlens_tvm.backends.base import UnfitDevice
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.backends.targets import NO_WHOLE_MODELS, parse_cpu_target, parse_target
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import Options
from rlens_tvm.config.suites import models_among
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.target import Target
from rlens_tvm.models.codegen.driver import Library
from rlens_tvm.models.codegen.library import Choices, build_program
from rlens_tvm.models.codegen.program import Program
from rlens_tvm.models.frontend.selection import Selection
from rlens_tvm.models.frontend.torch import files, importer
from rlens_tvm.models.graph.nodes import Graph
from rlens_tvm.models.graph.refusals import UntiedSizes
from rlens_tvm.models.passes.narrow import rounded
from rlens_tvm.models.passes.planner import plan
from rlens_tvm.models.passes.state import with_states
from rlens_tvm.policy.policies import Policies
from rlens_tvm.search.chosen import tune_layers
from rlens_tvm.search.records import best_known
from rlens_tvm.support.errors import FarmError, InputError, WorkerError, quote

_TIES = 8  # that are tried; each is a whole import


def read_model(model: Any, options: Options, example_inputs: Sequence[Any] = ()) -> Graph:
    """`model` is a file, a torch module with its example inputs, or an exported program."""
    parse_cpu_target(options.target, NO_WHOLE_MODELS)
    graph = _read_tied(model, Selection.of(options), example_inputs)
    graph = rounded(graph, DType(options.weights)) if options.weights else graph
    return with_states(graph, options.state) if options.state else graph


def _read_tied(model: Any, selection: Selection, example_inputs: Sequence[Any]) -> Graph:
    try:
        return _read(model, selection, example_inputs)
    except UntiedSizes:
        # A file may name a mask's length, and not say that it is the cache's and the tokens'.
        for name, formula in selection.likely_ties()[:_TIES]:
            with suppress(InputError):
                tied = replace(selection, dims={**selection.dims, name: formula})
                graph = _read(model, tied, example_inputs)
                logging.getLogger(__name__).warning(
                    "the model needs %s to be %s, which now sets its range", quote(name), formula
                )
                return graph
        raise


def _read(model: Any, selection: Selection, example_inputs: Sequence[Any]) -> Graph:
    if isinstance(model, torch.nn.Module):
        if not len(example_inputs):
            raise InputError("a torch module needs example_inputs")
        model = importer.export_module(model, example_inputs)
    if isinstance(model, torch.export.ExportedProgram):
        return importer.read_program(model, selection)
    (path,) = models_among([model])
    if path.suffix.lower() == ".pt2":
        return importer.read_program(files.load(path), selection)
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise InputError("ONNX models need onnx and onnxruntime: pip install 'rlens_tvm[onnx]'")
    from rlens_tvm.models.frontend.onnx.importer import read_onnx

    return read_onnx(path, selection)


def layer_entries(program: Program, model: str) -> list[Entry]:
    counts = Counter(layer.workload for layer in program.layers)
    plain = {layer.workload for layer in program.layers if layer.kind.plain}
    return [Entry(w, model=model, repeats=n, plain=w in plain) for w, n in counts.items()]


def model_entries(path: str | os.PathLike[str], options: Options) -> list[Entry]:
    program = plan(read_model(path, options), options.precision, options.threads)
    if entries := layer_entries(program, os.fspath(path)):
        return entries
    raise InputError(f"{quote(path)} has no matmul, convolution or softmax to tune")


def compile_program(
    program: Program,
    options: Options,
    name: str,
    *,
    quiet: bool,
    portable: bool = False,
    targets: Sequence[str] = (),
) -> tuple[Library, list[Choices]]:
    """Tunes the layers unless the budget is 0, and then builds from the store's best.

    Several `targets` take the place of the options' one, and share the budget. The best one's
    choices come first.
    """
    entries, targets = layer_entries(program, name), targets or [options.target]
    requests = list(map(parse_target, targets))
    with closing(Builder(options.timeout)) as builder:
        if len({offline_target(request, builder.llc).arch for request in requests}) > 1:
            raise InputError("a library is for one architecture; export once for each")
        seconds = options.seconds
        for number, target in enumerate(targets if entries and options.budget != 0 else ()):
            share = seconds / (len(targets) - number)
            own = {"target": target, **({"budget": share} if targets[1:] else {})}
            try:
                requests[number] = tune_layers(entries, options.model_copy(update=own), quiet)
                seconds -= share
            except UnfitDevice:
                if not targets[1:]:
                    raise
        builder.start()
        chosen = dict.fromkeys(offline_target(request, builder.llc) for request in requests)
        best_first = sorted(chosen, key=lambda target: (-target.lanes, -len(target.features)))
        choices = [choose(program, target, builder, options) for target in best_first]
        settings: Any = {"threads": options.threads, "portable": portable}
        settings["policy"] = Policies(options.policy).checkpoint
        try:
            return build_program(program, choices, builder, name, **settings), choices
        except WorkerError as error:
            raise FarmError(f"cannot build the model: {error}") from None


def choose(program: Program, target: Target, builder: Builder, options: Options) -> Choices:
    kinds = dict.fromkeys(layer.kind for layer in program.layers)
    plain = options.model_copy(update={"winograd": False})
    layers = {
        k: best_known(builder, k.workload, target, plain if k.plain else options, k.varying)
        for k in kinds
    }
    return Choices(target, layers)
