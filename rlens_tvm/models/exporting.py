"""`export_cpp`, and the run behind the `export` command."""

import hashlib
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from rlens_tvm.backends.catalog import backend_of
from rlens_tvm.backends.linking import LOADED, archive, link, sections
from rlens_tvm.ir.result import Export
from rlens_tvm.models import header
from rlens_tvm.models.building import build_artifact, renamed
from rlens_tvm.models.compiling import compile_program, read_model
from rlens_tvm.models.driver import Library
from rlens_tvm.models.graph import Graph, evaluate
from rlens_tvm.models.header import ClassName
from rlens_tvm.models.loaded import LoadedModel
from rlens_tvm.models.planning import plan
from rlens_tvm.models.probes import agrees, probes, tells
from rlens_tvm.runtime.artifact import Manifest, open_artifact
from rlens_tvm.runtime.loading import why_not_here
from rlens_tvm.support.errors import FarmError, InputError, quote
from rlens_tvm.support.files import replace_files
from rlens_tvm.support.interrupts import interruptible
from rlens_tvm.tuning.options import (
    EXPORT,
    ExportOptions,
    Options,
    prepare_folder,
    takes,
)
from rlens_tvm.tuning.suite import is_model


@takes(ExportOptions, EXPORT)
def export_cpp(
    model: Any,
    *,
    cpp_class: str,
    out: str | os.PathLike[str],
    example_inputs: Any = (),
    quiet: bool = False,
    options: Options,
) -> Export:
    """The `export` command as a function; its keywords are the command's flags.

    `model` may also be a `torch.export.ExportedProgram`, or a `torch.nn.Module` with its
    `example_inputs`.
    """
    return export_with(options, model, cpp_class, Path(out), example_inputs, quiet)


def export_with(
    options: Options,
    model: Any,
    cpp_class: str,
    folder: Path,
    example_inputs: Any = (),
    quiet: bool = False,
) -> Export:
    name = ClassName.parse(cpp_class)
    if len(options.key) > 1:
        raise InputError("a library is for one kind of device; give one --key")
    if options.tracker and options.budget == 0:
        raise InputError(
            "--budget 0 asks no device; name the CPU with --target instead of --tracker"
        )
    if isinstance(model, str | os.PathLike) and not is_model(model):
        return _export_artifact(Path(model), name, folder)
    examples = [example_inputs] if isinstance(example_inputs, torch.Tensor) else example_inputs
    with interruptible():
        return _export_model(read_model(model, options, examples), options, name, folder, quiet)


def _export_model(
    graph: Graph, options: Options, name: ClassName, folder: Path, quiet: bool
) -> Export:
    program = plan(graph)
    prepare_folder(folder)
    library, target, choices = compile_program(
        program, options, str(name), quiet=quiet, portable=True
    )
    differences = {} if why_not_here(target) else _check(graph, library)
    unchecked = [output for output in graph.outputs if output not in differences]
    counts = Counter(layer.workload for layer in program.layers)
    layers = [
        {
            "workload": str(w),
            "count": counts[w],
            "schedule": str(c.candidate.schedule),
            "tuned": c.tuned,
        }
        for w, c in choices.items()
    ]
    files = _write(folder, name, header.cpu_header(name, library, target), library.objects)
    check: Any = {
        "unchecked": unchecked,
        "difference": None if unchecked else max(differences.values()),
    }
    return Export(**files, target=target.to_json(), **_sizes(library), layers=layers, **check)


def _check(graph: Graph, library: Library) -> dict[str, float]:
    """Each output's largest difference from the model's, on the first probe that can tell."""
    model, differences = LoadedModel(library), dict[str, float]()
    for probe in probes(list(graph.inputs.values())):
        results = model(list(probe.values())), evaluate(list(graph.outputs.values()), probe)
        for name, got, want in zip(graph.outputs, *results, strict=True):
            if name in differences or not tells(want):
                continue
            differences[name] = float((got - want).where(got != want, 0).abs().max())
            if not agrees(got, want):
                raise FarmError(
                    f"the library's {quote(name)} differs from the model's by "
                    f"{differences[name]:.3g}, so it was not written; try --no-winograd"
                )
        if len(differences) == len(graph.outputs):
            break
    return differences


def _export_artifact(path: Path, name: ClassName, folder: Path) -> Export:
    if not path.is_dir():
        raise InputError(f"{quote(path)} is neither an artifact's folder nor a .onnx or .pt2 file")
    with open_artifact(path) as (manifest, shared):
        code, target = _read_object(manifest, shared), manifest.target
    if manifest.roles:
        raise InputError(f"{quote(path)} is a C function; link its own .o file, or use compile")
    if backend_of(target).on_gpu:  # its class only queues work, and needs no driver of ours
        code, layout = renamed(code, manifest.layout, str(name))
        text = header.cuda_header(name, layout, manifest.tensors, target)
        return Export(**_write(folder, name, text, [code]), target=target.to_json())
    library = build_artifact(manifest, code, str(name))
    files = _write(folder, name, header.cpu_header(name, library, target), library.objects)
    return Export(**files, target=target.to_json(), **_sizes(library))


def _read_object(manifest: Manifest, shared: Path) -> bytes:
    try:
        code = (path := shared.with_suffix(".o")).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {quote(error.filename)}: {error.strerror}") from None
    intact = hashlib.sha256(code).hexdigest() == manifest.object_sha256
    if manifest.object_sha256 is None:  # then it must link to the library, which has a hash
        with suppress(FarmError):
            intact = sections(link([code]), LOADED) == sections(shared.read_bytes(), LOADED)
    if not intact:
        raise InputError(f"{quote(path)} is damaged; tune again to rewrite it")
    return code


def _sizes(library: Library) -> dict[str, Any]:
    scratch = library.arena_bytes + library.thread_bytes
    return {"weight_bytes": library.weight_bytes, "scratch_bytes": scratch}


def _write(folder: Path, name: ClassName, text: str, objects: list[bytes]) -> dict[str, Any]:
    prepare_folder(folder)
    files = {
        "library": (f"lib{name.name}.a", archive(objects)),
        "header": (f"{name.name}.h", text.encode()),
        "cmake": (f"{name.name}Config.cmake", header.cmake_package(name).encode()),
    }
    replace_files(folder, dict(files.values()))
    return {role: str(folder.absolute() / file) for role, (file, _) in files.items()}
