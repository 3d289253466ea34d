"""An exported model, called from Python through the C functions that its C++ class calls."""

import ctypes
import hashlib
import mmap
import operator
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

MANIFEST, CODE = "model.json", "model.so"
OLD_WEIGHTS = "model.weights"  # format 1 had them in a file of their own
_ALL_STEPS = 2**31 - 1


class ModelPort(BaseModel):
    name: str
    dtype: DType
    shape: list[int | str | None]  # a dimension's name, or None for a size that follows from some


class ModelManifest(Versioned):
    format: int = 2
    prefix: Annotated[str, Field(pattern=r"^\w+$")]
    arch: str
    dims: dict[str, tuple[int, int]]
    inputs: list[ModelPort]
    outputs: list[ModelPort]
    code_sha256: str
    weights_crc32: int
    weights_file: Annotated[str, Field(pattern=r"^[\w.]+$")] = OLD_WEIGHTS
    weights_bytes: Annotated[int, Field(ge=0)] | None = None  # at its end, if not all of it
    set_by_runs: tuple[str, ...] = ()  # the sizes that follow from values, or from the state
    has_state: bool = False
    has_found_sizes: bool = False


class Instance:
    """One of the library's instances, for NumPy arrays. Calls from several threads take turns."""

    def new_output(self, port: ModelPort, shape: tuple[int, ...]) -> Any:
        return np.empty(shape, port.dtype.storage)

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def __init__(self, manifest: ModelManifest, code: Path, weights: Path, threads: int) -> None:
        self._manifest, self._lock = manifest, threading.Lock()
        self._weights = _read_weights(weights, manifest)
        self._code, pointer = ctypes.CDLL(str(code)), ctypes.c_void_p
        text, number = ctypes.c_char_p, ctypes.c_int
        self._run = self._function("run", text, pointer, number, number)
        self._set_dim = self._function("set_dim", text, number, ctypes.c_long)
        self._step = self._function("step", text, number)
        self._table = pointer * (len(manifest.inputs) + len(manifest.outputs))
        self._own_ports = self._table()
        self._self = self._function("create", pointer, pointer)(
            self._own_ports, self._weights.ctypes.data
        )
        weakref.finalize(self, self._function("destroy", None), self._self)
        set_threads = self._function("set_threads", text, number, pointer, pointer)
        if complaint := set_threads(self._self, threads, None, None):
            raise MemoryError(complaint.decode())
        self._values = self._function("values", ctypes.POINTER(ctypes.c_long))(self._self)
        ranks = (len(port.shape) for port in (*manifest.inputs, *manifest.outputs))
        self._spans = list(pairwise(accumulate(ranks, initial=len(manifest.dims))))
        self._given: object = None  # the last call's sizes
        if complaint := self._run(self._self, self._own_ports, 0, 0):
            raise InputError(complaint.decode())

    def _function(self, name: str, result: Any, *after_first: Any) -> Any:
        kind = ctypes.CFUNCTYPE(result, ctypes.c_void_p, *after_first)
        return kind((f"{self._manifest.prefix}_{name}", self._code))

    def reset(self) -> None:
        if self._manifest.has_state:
            with self._lock:
                self._function("reset", None)(self._self)

    def seed(self, seed: int) -> None:
        if self._manifest.format > 1:  # no earlier model drew any numbers
            with self._lock:
                self._function("set_seed", None, ctypes.c_long)(self._self, seed)

    def run(self, inputs: Sequence[Any], dims: Sequence[int] = ()) -> list[Any]:
        """The inputs are dense and of their ports' types. Raises ValueError if they do not fit."""
        with self._lock:
            ports, outputs = self._prepare(inputs, dims)
            _require_no(self._run(self._self, ports, 0, _ALL_STEPS))
            return self._copied_results() if outputs is None else outputs

    def _copied_results(self) -> list[Any]:
        first, outputs = len(self._manifest.inputs), []
        for n, port in enumerate(self._manifest.outputs, first):
            outputs.append(
                out := self.new_output(port, tuple(self._values[slice(*self._spans[n])]))
            )
            ctypes.memmove(self.address(out), self._own_ports[n] or 0, out.nbytes)
        return outputs

    def time_steps(
        self, inputs: Sequence[Any], dims: Sequence[int] = ()
    ) -> list[tuple[str, float]]:
        steps: list[tuple[str, float]] = []
        with self._lock:
            ports, _outputs = self._prepare(inputs, dims)
            while name := self._step(self._self, number := len(steps)):
                start = time.perf_counter()
                _require_no(self._run(self._self, ports, number, number + 1))
                steps.append((name.decode(), time.perf_counter() - start))
        return steps

    def _prepare(self, inputs: Sequence[Any], dims: Sequence[int]) -> tuple[Any, list[Any] | None]:
        """The buffers of a run, and its outputs if their shapes are known before it."""
        manifest, given = self._manifest, (*[array.shape for array in inputs], *dims)
        if given != self._given or manifest.has_state:
            self._given = None
            self._shapes, self._given = self._resize(inputs, dims), given
        if manifest.has_found_sizes:
            own = self._own_ports[len(inputs) :]
            return self._table(*[self.address(x) or 1 for x in inputs], *own), None
        outputs = list(map(self.new_output, manifest.outputs, self._shapes))
        # An empty array has no address of its own, and nothing reads it.
        return self._table(*[self.address(x) or 1 for x in (*inputs, *outputs)]), outputs

    def _resize(self, inputs: Sequence[Any], dims: Sequence[int]) -> list[tuple[int, ...]]:
        """Gives the outputs' shapes."""
        sizes = zip(self._manifest.dims, dims or self._dims(inputs), strict=True)
        for number, (name, size) in enumerate(sizes):
            if name not in self._manifest.set_by_runs:
                _require_no(self._set_dim(self._self, number, size))
        _require_no(self._run(self._self, self._own_ports, 0, 0))  # a state may have grown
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


def _read_weights(path: Path, manifest: ModelManifest) -> Array:
    """Into large pages where there are any: every run reads all of them."""
    with path.open("rb", buffering=0) as file:
        whole, stated = path.stat().st_size, manifest.weights_bytes
        file.seek(whole - (size := whole if stated is None else min(whole, stated)))
        memory = mmap.mmap(-1, max(1, size), mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        file.readinto(memory)
    weights = np.frombuffer(memory, np.uint8)
    if zlib.crc32(weights[:size].data) != manifest.weights_crc32:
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

    def reset(self) -> None:
        """Empties its state, if it has any."""
        self._instance.reset()

    def seed(self, seed: int) -> None:
        """The calls from here on draw the same random numbers for the same seed."""
        self._instance.seed(operator.index(seed))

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
        return Instance(manifest, code, folder / manifest.weights_file, threads)


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _crc32(path: Path) -> int:
    with path.open("rb") as file:
        crc32 = 0
        while block := file.read(1 << 20):
            crc32 = zlib.crc32(block, crc32)
    return crc32


# The code is an export's only while its manifest has its hash.
OWN_FILES: dict[str, IsOurs] = {
    MANIFEST: lambda path: _read_manifest(path.parent),
    CODE: lambda path: _sha256(path) == _read_manifest(path.parent).code_sha256,
}


def has_old_weights(folder: Path) -> bool:
    """A model's own external data often has that name."""
    with suppress(OSError, InputError):
        manifest = _read_manifest(folder)
        return manifest.format == 1 and manifest.weights_crc32 == _crc32(folder / OLD_WEIGHTS)
    return False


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
