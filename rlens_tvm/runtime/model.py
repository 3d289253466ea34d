"""An exported model, called from Python through the C functions that its C++ class calls."""

import ctypes
import hashlib
import mmap
import platform
import shutil
import sys
import tempfile
import threading
import time
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from rlens_tvm.ir.dtypes import Array, DType
from rlens_tvm.runtime.arrays import is_torch
from rlens_tvm.runtime.artifact import Versioned
from rlens_tvm.support.errors import InputError, quote, suggest
from rlens_tvm.support.files import IsOurs, locked

MANIFEST, CODE, WEIGHTS = "model.json", "model.so", "model.weights"
_ALL_STEPS = 2**31 - 1


class ModelPort(BaseModel):
    name: str
    dtype: DType
    shape: list[int | str | None]  # a dimension's name, or None for a size that follows from some


class ModelManifest(Versioned):
    prefix: Annotated[str, Field(pattern=r"^\w+$")]
    arch: str
    dims: dict[str, tuple[int, int]]
    inputs: list[ModelPort]
    outputs: list[ModelPort]
    code_sha256: str
    weights_crc32: int


class Instance:
    """One of the library's instances, for NumPy arrays. Calls from several threads take turns."""

    def new_output(self, port: ModelPort, shape: tuple[int, ...]) -> Any:
        return np.empty(shape, port.dtype.storage)

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def __init__(self, manifest: ModelManifest, code: Path, weights: Path, threads: int) -> None:
        self._manifest, self._lock = manifest, threading.Lock()
        self._weights = _read_weights(weights, manifest.weights_crc32)
        library, pointer = ctypes.CDLL(str(code)), ctypes.c_void_p

        def function(name: str, result: Any, *parameters: Any) -> Any:
            return ctypes.CFUNCTYPE(result, *parameters)((f"{manifest.prefix}_{name}", library))

        text, number = ctypes.c_char_p, ctypes.c_int
        self._run = function("run", text, pointer, pointer, number, number)
        self._set_dim = function("set_dim", text, pointer, number, ctypes.c_long)
        self._step = function("step", text, pointer, number)
        self._table = pointer * (len(manifest.inputs) + len(manifest.outputs))
        create = function("create", pointer, pointer, pointer)
        self._self = create(self._table(), self._weights.ctypes.data)
        weakref.finalize(self, function("destroy", None, pointer), self._self)
        set_threads = function("set_threads", text, pointer, number, pointer, pointer)
        if complaint := set_threads(self._self, threads, None, None):
            raise MemoryError(complaint.decode())
        self._values = function("values", ctypes.POINTER(ctypes.c_long), pointer)(self._self)
        ranks = (len(port.shape) for port in (*manifest.inputs, *manifest.outputs))
        self._spans = list(pairwise(accumulate(ranks, initial=len(manifest.dims))))
        self._given: object = None  # the last call's sizes
        unread = self._table(*(1 for _ in self._spans))  # as no step runs
        if complaint := self._run(self._self, unread, 0, 0):
            raise InputError(complaint.decode())

    def run(self, inputs: Sequence[Any], dims: Sequence[int] = ()) -> list[Any]:
        """The inputs are dense and of their ports' types. Raises ValueError if they do not fit."""
        with self._lock:
            ports, outputs = self._prepare(inputs, dims)
            _require_no(self._run(self._self, ports, 0, _ALL_STEPS))
        return outputs

    def time_steps(self, inputs: Sequence[Any]) -> list[tuple[str, float]]:
        steps: list[tuple[str, float]] = []
        with self._lock:
            ports, _outputs = self._prepare(inputs, ())
            while name := self._step(self._self, number := len(steps)):
                start = time.perf_counter()
                _require_no(self._run(self._self, ports, number, number + 1))
                steps.append((name.decode(), time.perf_counter() - start))
        return steps

    def _prepare(self, inputs: Sequence[Any], dims: Sequence[int]) -> tuple[Any, list[Any]]:
        if (given := (*[array.shape for array in inputs], *dims)) != self._given:
            self._given = None
            self._shapes, self._given = self._resize(inputs, dims), given
        outputs = list(map(self.new_output, self._manifest.outputs, self._shapes))
        # An empty array has no address of its own, and nothing reads it.
        return self._table(*[self.address(x) or 1 for x in (*inputs, *outputs)]), outputs

    def _resize(self, inputs: Sequence[Any], dims: Sequence[int]) -> list[tuple[int, ...]]:
        """Gives the outputs' shapes."""
        for number, size in enumerate(dims or self._dims(inputs)):
            _require_no(self._set_dim(self._self, number, size))
        shapes = [tuple(self._values[start:end]) for start, end in self._spans]
        for port, array, shape in zip(self._manifest.inputs, inputs, shapes, strict=False):
            if array.shape != shape:
                raise ValueError(
                    f"{quote(port.name)} must have the shape {shape}, not {tuple(array.shape)}"
                )
        return shapes[len(self._manifest.inputs) :]

    def _dims(self, inputs: Sequence[Any]) -> list[int]:
        ranges, found = self._manifest.dims, dict[str, tuple[int, str]]()
        for port, array in zip(self._manifest.inputs, inputs, strict=True):
            name = quote(port.name)
            if array.ndim != len(port.shape):
                raise ValueError(f"{name} must have {len(port.shape)} axes, not {array.ndim}")
            for dim, size in zip(port.shape, array.shape, strict=True):
                if not isinstance(dim, str):
                    continue
                (low, high), (known, source) = ranges[dim], found.setdefault(dim, (size, name))
                if size != known:
                    raise ValueError(f"{quote(dim)} is {known} in {source}, but {size} in {name}")
                if not low <= size <= high:
                    raise ValueError(
                        f"{quote(dim)} is {size} in {name}; it was exported for {low}..{high}"
                    )
        return [found[dim][0] if dim in found else high for dim, (_, high) in ranges.items()]


def _require_no(complaint: bytes | None) -> None:
    if complaint:
        raise ValueError(complaint.decode())


def _read_weights(path: Path, crc32: int) -> Array:
    """Into large pages where there are any: every run reads all of them."""
    with path.open("rb", buffering=0) as file:
        size = path.stat().st_size
        memory = mmap.mmap(-1, max(1, size), mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        file.readinto(memory)
    weights = np.frombuffer(memory, np.uint8)
    if zlib.crc32(weights[:size].data) != crc32:
        raise InputError(f"{quote(path)} is damaged; remove it, and export again")
    return weights


class Model:
    """Call it with its inputs, in order or by name. It gives a dict of its outputs, in order.

    `inputs` and `outputs` are their names, and `dims` has the range of each size that varies.
    """

    def __init__(self, folder: Path, threads: int) -> None:
        try:
            with locked(folder, shared=True):
                self._manifest = manifest = _read_manifest(folder)
                self._instance = _instance(folder, manifest, threads)
        except OSError as error:
            raise InputError(f"cannot load {quote(folder)}: {error}") from None
        self.inputs = [port.name for port in manifest.inputs]
        self.outputs = [port.name for port in manifest.outputs]
        self.dims = dict(manifest.dims)

    def __call__(self, /, *positional: Any, **named: Any) -> dict[str, Any]:
        if len(positional) > len(self.inputs):
            raise ValueError(f"the model has {len(self.inputs)} inputs, not {len(positional)}")
        given = dict(zip(self.inputs, positional, strict=False))
        for name in named:
            if name in given:
                raise ValueError(f"{quote(name)} is given twice")
            if name not in self.inputs:
                raise ValueError(
                    f"the model has no input {quote(name)}{suggest(name, self.inputs)}"
                )
        if missing := [name for name in self.inputs if name not in given and name not in named]:
            raise ValueError(f"the model needs {', '.join(map(quote, missing))}")
        given |= named
        outputs: Any = self._instance.run([_array(given[p.name], p) for p in self._manifest.inputs])
        if any(map(is_torch, given.values())):
            torch, ports = sys.modules["torch"], self._manifest.outputs
            pairs = zip(outputs, ports, strict=True)
            outputs = [torch.from_numpy(x).view(getattr(torch, port.dtype)) for x, port in pairs]
        return dict(zip(self.outputs, outputs, strict=True))


def _instance(folder: Path, manifest: ModelManifest, threads: int) -> Instance:
    if manifest.arch != platform.machine():
        raise InputError(f"{quote(folder)} is for {manifest.arch}, not {platform.machine()}")
    # The system would take a new export for one that it has loaded from the same path.
    with tempfile.TemporaryDirectory(prefix="rlens-") as private:
        code = Path(shutil.copyfile(folder / CODE, Path(private, CODE)))
        if _sha256(code) != manifest.code_sha256:
            raise InputError(f"{quote(folder / CODE)} is damaged; remove it, and export again")
        return Instance(manifest, code, folder / WEIGHTS, threads)


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _crc32(path: Path) -> int:
    with path.open("rb") as file:
        crc32 = 0
        while block := file.read(1 << 20):
            crc32 = zlib.crc32(block, crc32)
    return crc32


# The code and the weights are an export's only while its manifest has their hashes. A model's own
# external data often has the name of the weights.
OWN_FILES: dict[str, IsOurs] = {
    MANIFEST: lambda path: _read_manifest(path.parent),
    CODE: lambda path: _sha256(path) == _read_manifest(path.parent).code_sha256,
    WEIGHTS: lambda path: _read_manifest(path.parent).weights_crc32 == _crc32(path),
}


def _read_manifest(folder: Path) -> ModelManifest:
    return ModelManifest.read(folder / MANIFEST, "model")


def _array(value: Any, port: ModelPort) -> Array:
    """Integers and truths may come in any such type that holds their values."""
    name, want = quote(port.name), np.dtype(port.dtype.storage)
    if is_torch(value):
        if value.device.type != "cpu":
            raise ValueError(f"{name} must be on the CPU, not on {value.device}")
        if str(value.dtype) == "torch.bfloat16":
            if port.dtype != DType.BFLOAT16:
                raise ValueError(f"{name} must be {port.dtype}, not bfloat16")
            value = value.view(sys.modules["torch"].uint16)
        value = value.detach().resolve_neg().numpy()
    array = np.asarray(value)
    is_whole = array.dtype.kind in "biu" and want.kind in "biu" and port.dtype != DType.BFLOAT16
    if array.dtype != want and not (is_whole and (array.astype(want) == array).all()):
        raise ValueError(f"{name} must be {port.dtype}, not {array.dtype}")
    return np.require(array, want, ("C", "A"))
