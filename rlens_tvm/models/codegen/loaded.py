"""Runs a library that has just been built, on torch's tensors."""

import ctypes
import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from rlens_tvm.backends.linker import link
from rlens_tvm.models.codegen.driver import Library, Port
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.graph.sizes import Binding, at
from rlens_tvm.models.graph.torch_types import TORCH_TYPES
from rlens_tvm.runtime.model import Instance, ModelManifest, ModelPort
from rlens_tvm.support.files import write_file


def manifest_of(library: Library, shared: bytes, weights_file: str) -> ModelManifest:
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
        set_by_runs=tuple(d.name for d in library.dims if d.is_found or d in library.advances),
        has_found_sizes=any(dim.is_found for dim in library.dims),
        has_state=bool(library.states),
        weights_file=weights_file,
        weights_bytes=library.weights.nbytes,
        code_sha256=hashlib.sha256(shared).hexdigest(),
        weights_crc32=library.weights.crc32,
    )


class LoadedModel(Instance):
    """The arguments must have the library's types, and shapes that it takes."""

    def __init__(self, library: Library, threads: int = 1) -> None:
        self._library, shared = library, link(library.objects)
        manifest = manifest_of(library, shared, library.weights.path.name)
        with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
            write_file(path := Path(folder, "model.so"), shared)
            super().__init__(manifest, path, library.weights.path, threads)

    def __call__(self, arguments: Sequence[Tensor], dims: Sequence[int] = ()) -> list[Tensor]:
        """`dims` are needed only if the arguments' shapes do not give them all."""
        return self.run([argument.resolve_neg().contiguous() for argument in arguments], dims)

    def prepare(
        self, inputs: Mapping[str, Tensor], sizes: Binding
    ) -> tuple[list[Tensor], list[int]]:
        """Sets the seed to 0 and each state to its input. Gives what a call then takes."""
        library = self._library
        self.reset()
        self.seed(0)
        for dim in library.advances:
            self._values[dim.number] = at(dim.size, sizes)
        for number, state in enumerate(library.states):
            self._state(number, state.old, sizes).copy_(inputs[state.input])
        given = [inputs[p.name].to(TORCH_TYPES[p.dtype]).contiguous() for p in library.arguments]
        return given, [at(dim.size, sizes) for dim in library.dims]

    def as_graph(self, inputs: Mapping[str, Tensor], sizes: Binding) -> dict[str, Tensor]:
        """A run with its states among its inputs and outputs, and no float16."""
        library, results = self._library, self(*self.prepare(inputs, sizes))
        made = {port.name: x for port, x in zip(library.results, results, strict=True)}
        for number, state in enumerate(library.states):
            made[state.output] = self._state(number, state.new, sizes).clone()
        return {name: x.float() if x.dtype == torch.half else x for name, x in made.items()}

    def _state(self, number: int, view: View, sizes: Binding) -> Tensor:
        start = self._function("state", ctypes.c_void_p, ctypes.c_int)(self._self, number)
        memory = (ctypes.c_char * view.buffer.nbytes).from_address(start)
        flat = torch.frombuffer(memory, dtype=TORCH_TYPES[view.dtype])
        return flat.as_strided(at(view.shape, sizes), at(view.strides, sizes))

    def new_output(self, port: ModelPort, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=TORCH_TYPES[port.dtype], device="cpu")

    def address(self, array: Tensor) -> int:
        return array.data_ptr()
