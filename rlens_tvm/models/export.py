"""`export_cpp`, and the run behind the `export` command."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from rlens_tvm.backends.catalog import backend_of
from rlens_tvm.backends.linker import hidden, link, read_object, write_data_object
from rlens_tvm.backends.targets import NO_WHOLE_MODELS, parse_cpu_target
from rlens_tvm.config.options import EXPORT, ExportOptions, Options, prepare_folder, takes
from rlens_tvm.config.suites import is_model
from rlens_tvm.ir.result import Export
from rlens_tvm.models import checks
from rlens_tvm.models.codegen import header
from rlens_tvm.models.codegen.class_name import ClassName
from rlens_tvm.models.codegen.driver import Library
from rlens_tvm.models.codegen.library import build_artifact
from rlens_tvm.models.codegen.loaded import LoadedModel, manifest_of
from rlens_tvm.models.compiler import compile_program, read_model
from rlens_tvm.models.export_folder import cpp_files, require_room, write_export
from rlens_tvm.models.graph.nodes import Graph
from rlens_tvm.models.passes.planner import plan
from rlens_tvm.runtime import model as runtime
from rlens_tvm.runtime.artifact import open_artifact
from rlens_tvm.runtime.loader import why_not_here
from rlens_tvm.search.chosen import renamed
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.files import Content, as_path
from rlens_tvm.support.interrupts import interruptible


@takes(ExportOptions, EXPORT)
def export_cpp(
    model: Any,
    *,
    cpp_class: str | None = None,
    out: str | os.PathLike[str],
    example_inputs: Any = (),
    quiet: bool = False,
    options: ExportOptions,
) -> Export:
    """The `export` command as a function; its keywords are the command's flags.

    `model` may also be a `torch.export.ExportedProgram`, or a `torch.nn.Module` with its
    `example_inputs`.
    """
    if isinstance(model, str | os.PathLike):
        as_path(model, "model")
    elif not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise InputError(
            "model must be a path, a torch.nn.Module or a torch.export.ExportedProgram, "
            f"not the {type(model).__name__} {quote(model)}"
        )
    if not isinstance(example_inputs, torch.Tensor | tuple | list):
        kind = type(example_inputs).__name__
        raise InputError(f"example_inputs must be a tensor, a tuple or a list, not {kind}")
    return export_with(options, model, cpp_class, as_path(out, "out"), example_inputs, quiet)


def export_with(
    given: ExportOptions,
    model: Any,
    cpp_class: str | None,
    folder: Path,
    example_inputs: Any = (),
    quiet: bool = False,
) -> Export:
    (options, targets), is_path = given.split(), isinstance(model, str | os.PathLike)
    stem = Path(model).stem if is_path else ""
    name = ClassName.after(stem) if cpp_class is None else ClassName.parse(cpp_class)
    if len(options.key) > 1:
        raise InputError("a library is for one kind of device; give one --key")
    if options.tracker and options.budget == 0:
        raise InputError(
            "--budget 0 asks no device; name the CPU with --target instead of --tracker"
        )
    if is_path and not is_model(model):
        if (
            options.dim
            or options.precision != "float32"
            or options.state
            or options.weights
            or targets[1:]
        ):
            raise InputError(
                "--dim, --precision, --state, --weights and several targets are for a whole model"
            )
        return _export_artifact(Path(model), name, folder)
    for target in targets:
        parse_cpu_target(target, NO_WHOLE_MODELS)
    require_room(folder, name)
    examples = [example_inputs] if isinstance(example_inputs, torch.Tensor) else example_inputs
    with interruptible():
        graph = read_model(model, options, examples)
        return _export_model(graph, options, targets, name, folder, quiet)


def _export_model(
    graph: Graph, options: Options, targets: list[str], name: ClassName, folder: Path, quiet: bool
) -> Export:
    program = plan(graph, options.precision, options.threads)
    prepare_folder(folder)
    library, choices = compile_program(
        program, options, str(name), quiet=quiet, portable=True, targets=targets
    )
    counts = Counter(layer.kind for layer in program.layers)
    del program  # with its scaled copies of the weights
    here = [n for n, target in enumerate(library.targets) if not why_not_here(target)]
    differences, profile = dict[str, float](), []
    if here:
        model = LoadedModel(library, options.threads)
        differences = checks.compare(graph, model, options.precision)
        profile = checks.profile(graph, model)
        del model
    unchecked = [output for output in graph.outputs if output not in differences]
    layers = [
        {
            "workload": str(kind.workload),
            "count": counts[kind],
            "schedule": str(choice.candidate.schedule),
            "tuned": choice.tuned,
        }
        for kind, choice in choices[(*here, 0)[0]].layers.items()
    ]
    return Export(
        **_write_library(folder, name, library),
        layers=layers,
        unchecked=unchecked,
        difference=None if unchecked else max(differences.values()),
        dims={dim.name: [dim.low, dim.high] for dim in graph.dims},
        profile=profile,
    )


def _export_artifact(path: Path, name: ClassName, folder: Path) -> Export:
    if not path.is_dir():
        raise InputError(f"{quote(path)} is neither an artifact's folder nor a .onnx or .pt2 file")
    with open_artifact(path) as (manifest, shared):
        code, target = read_object(manifest, shared), manifest.target
    if manifest.roles:
        raise InputError(f"{quote(path)} is a C function; link its own .o file, or use compile")
    require_room(folder, name, for_python=not backend_of(target).on_gpu)
    if backend_of(target).on_gpu:  # its class only queues work, and needs no driver of ours
        code, layout = renamed(code, manifest.layout, str(name))
        text = header.cuda_header(name, layout, manifest.tensors, target)
        files = write_export(folder, name, [text], [code], {})
        return Export(**files, target=target.to_json(), targets=[target.to_json()])
    return Export(**_write_library(folder, name, build_artifact(manifest, code, str(name))))


def _write_library(folder: Path, name: ClassName, library: Library) -> dict[str, Any]:
    """For C++, and for `load`. Gives the fields of an Export that describe it."""
    weights, targets = library.weights.path, [target.to_json() for target in library.targets]
    data = weights.with_suffix(".o")
    write_data_object(data, library.targets[0].arch, f"{library.prefix}_weights", weights)
    shared = link(library.objects)
    manifest = manifest_of(library, shared, cpp_files(name)["library"])
    for_python: dict[str, Content] = {
        runtime.CODE: shared,
        runtime.MANIFEST: manifest.model_dump_json(indent=1).encode(),
    }
    objects = [*map(hidden, library.objects), data]  # `load` finds the weights at the end
    return write_export(folder, name, header.cpu_headers(name, library), objects, for_python) | {
        "target": targets[0],
        "targets": targets,
        "weight_bytes": library.weights.nbytes,
        "scratch_bytes": library.arena_bytes + library.thread_bytes,
    }
