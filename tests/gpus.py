"""A GPU for machines that have none: a mock driver that runs generated source on CPU threads."""

import ctypes
import hashlib
import os
import platform
import re
import subprocess
from functools import reduce
from pathlib import Path

import numpy as np

from rlens_tvm.backends.builder import Builder
from rlens_tvm.ir.gpu import STATIC_SHARED_BYTES, typical_gpu
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.operators import parse_workload

HERE = Path(__file__).with_name("cuda")
AMPERE, ORIN, TX2 = "Ampere 80 12090 65536", "Orin 87 11040 65536", "TX2 62 10020 32768"
NO_GPU = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
MARGIN = 4096  # bytes around each array, which must be neither read nor written


def gpu_target(arch):
    return Target(platform.machine(), arch, gpu=typical_gpu(arch))


class MockGpu:
    def __init__(self, folder):
        self.folder, self.driver = folder, folder / "libcuda.so.1"
        flags = ["-shared", "-fPIC", f'-DFOLDER="{folder}"', "-Wl,-soname,libcuda.so.1"]
        subprocess.run(["cc", *flags, HERE / "driver.c", "-o", self.driver], check=True)

    def environment(self, chip=AMPERE):
        return {"LD_LIBRARY_PATH": str(self.folder), "MOCK_GPU": chip}

    def plug_in(self, monkeypatch, chip=AMPERE, *, source=lambda built: built.text, times=None):
        """Servers that start from now on have it, and it can run whatever this process builds.

        `source` may plant a fault. `times` gives a launch's milliseconds, and the first one's more.
        """
        emit = Builder.emit

        def emit_and_teach(*given, **options):
            if (built := emit(*given, **options)).lowered.target.gpu:
                self._teach(built, source(built), times(built) if times else (1, 0))
            return built

        monkeypatch.setattr(Builder, "emit", emit_and_teach)
        for name, value in self.environment(chip).items():
            monkeypatch.setenv(name, value)
        for name in ("log", "error"):
            (self.folder / name).unlink(missing_ok=True)

    @property
    def loaded(self):
        """The kinds of code that the driver was given."""
        return set((self.folder / "log").read_text().split())

    def _teach(self, built, source, times):
        library = self.folder / hashlib.sha256(source.encode()).hexdigest()
        if not library.exists():
            build_for_threads(built.lowered, source, library)
        cubin = built.compiled.cubin
        for image in (built.compiled.ptx.encode(), cubin[: int.from_bytes(cubin[40:48], "little")]):
            name = reduce(lambda hash, byte: hash * 257 % 0x7FFFFFFFFFFFE7 + byte, image, 0)
            (path := self.folder / f"{name:x}.so").unlink(missing_ok=True)
            path.symlink_to(library)
            path.with_suffix(".so.times").write_text("{} {}".format(*times))


def build_for_threads(lowered, source, path):
    source, shared = re.subn(r".*__shared__.*shared_ptr\[.*", "", source)
    assert shared == bool(lowered.launches[1].shared_bytes)
    for name, launch in _entries(lowered):
        source += f"EXPORT({name}, {launch.shared_bytes - _dynamic_bytes(launch)})\n"
    flags = [
        "-O1",
        "-shared",
        "-fPIC",
        "-fno-strict-aliasing",
        "-w",
        "-include",
        HERE / "threads.h",
    ]
    flags += ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
    subprocess.run(["c++", *flags, "-xc++", "-", "-o", path], input=source.encode(), check=True)


def _entries(lowered):
    pairs = zip((lowered.layout.pack, lowered.layout.run), lowered.launches, strict=True)
    return [(name, launch) for name, launch in pairs if launch.blocks]


def _dynamic_bytes(launch):
    return launch.shared_bytes * (launch.shared_bytes > STATIC_SHARED_BYTES)


def on_threads(spec, lowered, path, source=None):
    """The kernel as a function of NumPy arrays, with no driver between."""
    build_for_threads(lowered, source or lowered.ir, path)
    library, tensors = ctypes.CDLL(str(path)), parse_workload(spec).tensors

    def launch(name, shape, *arrays):
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        parameters = (ctypes.c_void_p * len(arrays))(*map(ctypes.addressof, pointers))
        library[f"launch_{name}"](*shape[:2], _dynamic_bytes(shape), parameters)

    def kernel(*inputs):
        sizes = [tensor.nbytes for tensor in tensors] + [lowered.layout.packed_bytes]
        memories = [np.full(size + 2 * MARGIN, 0xFF, np.uint8) for size in sizes]
        *arrays, packed = (memory[MARGIN:-MARGIN] for memory in memories)
        arrays = [a.view(t.dtype).reshape(t.shape) for a, t in zip(arrays, tensors, strict=True)]
        for array, given in zip(arrays, inputs, strict=False):
            array[...] = given
        *packing, running = _entries(lowered)
        if packing:
            launch(*packing[0], arrays[1], packed)
            arrays[1] = packed
        launch(*running, *arrays)
        assert all((m[:MARGIN] & m[-MARGIN:] == 0xFF).all() for m in memories)
        return arrays[-1]

    return kernel
