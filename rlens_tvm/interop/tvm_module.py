"""Kernels as a TVM module, which needs nothing of ours to load or to run."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import tvm

from rlens_tvm.backends import linker
from rlens_tvm.backends.linker import compile_c, literal, requirements
from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.dtypes import UINT8, DType
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import MAX_TENSORS, Tensor
from rlens_tvm.runtime.artifact import open_artifact
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.files import write_file


class Entry(NamedTuple):
    """One function of a module. `target` lists the features that its code demands."""

    code: bytes
    layout: Layout
    target: Target
    threads: int
    tensors: Sequence[Tensor]
    outputs: int
    # With any, it takes their packed form as bytes, after its other inputs and in place of them.
    packed: Sequence[int] = ()


class Module(tvm.runtime.Executable):  # type: ignore[misc]
    """What `tvm.compile` gives, but it links with lld: no compiler is needed, for any CPU."""

    def export_library(self, file_name: Any, *, fcompile: Any = None, **options: Any) -> Any:
        is_shared = not fcompile and not str(file_name).endswith(".tar")
        return super().export_library(
            file_name, fcompile=_link if is_shared else fcompile, **options
        )


def of_artifact(folder: Path, name: str, threads: int) -> Module:
    """`name` is that of the kernel that was loaded from the folder."""
    with open_artifact(folder) as (manifest, library):
        if manifest.name != name:
            raise InputError(f"{quote(folder)} now holds another kernel; load it again")
        code = linker.read_object(manifest, library)
    target = replace(manifest.target, features=manifest.features)
    entry = Entry(code, manifest.layout, target, threads, manifest.tensors, manifest.outputs)
    return Module(static_library({"main": entry}))


def _link(path: str, objects: Sequence[str]) -> None:
    write_file(Path(path), linker.link([Path(name).read_bytes() for name in objects]))


def type_fields(dtype: DType) -> str:
    """DLPack's code and bits, in C."""
    kind = tvm.DataType(str(dtype))
    return f"{int(kind.type_code)}, {kind.bits}"


def static_library(entries: Mapping[str, Entry]) -> Any:
    """A module that TVM links into whatever it is exported with. The names are C's."""
    (arch,) = {entry.target.arch for entry in entries.values()}
    source = '#include "tvm_entry.h"\n' + "".join(_table(*pair) for pair in entries.items())
    objects = [compile_c(source, arch), *dict.fromkeys(entry.code for entry in entries.values())]
    with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
        write_file(path := Path(folder, "kernels.o"), linker.merge(objects))
        return tvm.runtime.load_static_library(str(path), list(entries))


def _table(name: str, entry: Entry) -> str:
    layout, inputs = entry.layout, len(entry.tensors) - entry.outputs
    given = [(n, tensor) for n, tensor in enumerate(entry.tensors) if n not in entry.packed]
    if entry.packed:
        weights = Tensor("the packed weights", (layout.packed_bytes,), UINT8)
        given.insert(-entry.outputs, (MAX_TENSORS, weights))
    rows = (
        f"{{{n}, {int(inputs <= n < MAX_TENSORS)}, {type_fields(t.dtype)}, {len(t.shape)}, "
        f"{{{', '.join(map(str, t.shape or [0]))}}}, "
        f"{literal(f'{t.name} must be contiguous {t.dtype} of shape {t.shape}, on the CPU')}}}"
        for n, t in given
    )
    packs = bool(layout.packed_bytes) and not entry.packed
    sizes = layout.packed_bytes * packs, layout.scratch_bytes, entry.threads, layout.phases
    complaint = f"expected {len(given)} tensors ({', '.join(t.name for _, t in given)})"
    return f"""KERNEL {layout.pack}, {layout.run};
static const requirement needs_{name}[] = {requirements(entry.target)};
static const function table_{name} = {{
  {layout.pack if packs else 0}, {layout.run}, {", ".join(map(str, sizes))}, needs_{name},
  {len(given)}, {literal(complaint)}, {{{", ".join(rows)}}}}};
ENTRY({name}, table_{name})
"""
