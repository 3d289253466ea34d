"""Runs a library that has just been built, on torch's tensors."""

import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from rlens_tvm.backends.linker import link
from rlens_tvm.models.codegen.driver import Library, Port
from rlens_tvm.models.graph.torch_types import TORCH_TYPES
from rlens_tvm.runtime.model import Instance, ModelManifest, ModelPort
from rlens_tvm.support.files import write_file


def manifest_of(library: Library, shared: bytes) -> ModelManifest:
    names = {dim.size: dim.name for dim in library.dims}

    def described(port: Port) -> ModelPort:
        shape = [size if isinstance(size, int) else names.get(size) for size in port.shape]
        return ModelPort.model_validate({"name": port.name, "dtype": port.dtype, "shape": shape})

    return ModelManifest(
        prefix=library.prefix,
        arch=library.targets[0].arch,
        dims={dim.name: (dim.low, dim.high) for dim in library.dims},
        inputs=list(map(described, library.arguments)),
        outputs=list(map(described, library.results)),
        code_sha256=hashlib.sha256(shared).hexdigest(),
        weights_crc32=library.weights.crc32,
    )


class LoadedModel(Instance):
    """The arguments must have the library's types, and shapes that it takes."""

    def __init__(self, library: Library, threads: int = 1) -> None:
        shared = link(library.objects)
        with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
            write_file(path := Path(folder, "model.so"), shared)
            super().__init__(manifest_of(library, shared), path, library.weights.path, threads)

    def __call__(self, arguments: Sequence[Tensor], dims: Sequence[int] = ()) -> list[Tensor]:
        """`dims` are needed only if the arguments' shapes do not give them all."""
        return self.run([argument.resolve_neg().contiguous() for argument in arguments], dims)

    def new_output(self, port: ModelPort, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=TORCH_TYPES[port.dtype], device="cpu")

    def address(self, array: Tensor) -> int:
        return array.data_ptr()
