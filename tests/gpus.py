"""A GPU for machines that have none: a mock driver for the source, and an interpreter for PTX."""

import hashlib
import itertools
import os
import platform
import re
import subprocess
from functools import reduce
from pathlib import Path

from interpreter.memory import Memory
from interpreter.ptx import Run

from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cuda.launcher import entries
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
    def __init__(self, folder, version=12090):
        self.folder, self.driver = folder, folder / "libcuda.so.1"
        flags = ["-shared", "-fPIC", f'-DFOLDER="{folder}"', "-Wl,-soname,libcuda.so.1"]
        flags.append(f"-DNEWEST_CALLS={version}")
        subprocess.run(["cc", *flags, HERE / "driver.c", "-o", self.driver], check=True)
        (folder / "libnvidia-ml.so.1").symlink_to(self.driver)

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
        return set(self.log) & {"cubin", "ptx"}

    @property
    def log(self):
        return (self.folder / "log").read_text().split()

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
    return [(name, launch) for name, launch in entries(lowered).items() if launch.blocks]


def _dynamic_bytes(launch):
    return launch.shared_bytes * (launch.shared_bytes > STATIC_SHARED_BYTES)


class Interpreted:
    """A kernel's PTX as a function of NumPy arrays. `run` is the last call's main launch."""

    def __init__(self, spec, lowered, ptx):
        self._tensors, self._lowered, self._ptx = parse_workload(spec).tensors, lowered, ptx

    def __call__(self, *inputs):
        layout, tensors = self._lowered.layout, self._tensors
        sizes = [tensor.nbytes for tensor in tensors] + [layout.packed_bytes, layout.scratch_bytes]
        *starts, end = itertools.accumulate((n + MARGIN & -256 for n in sizes), initial=MARGIN)
        memory = Memory(end)
        memory.mapped[:] = False
        for start, size in zip(starts, sizes, strict=True):
            memory.mapped[start : start + size] = True
        *arrays, packed, scratch = starts
        views = [
            memory.bytes[start : start + t.nbytes].view(t.dtype.storage).reshape(t.shape)
            for start, t in zip(arrays, tensors, strict=True)
        ]
        for view, given in zip(views, inputs, strict=False):
            view[...] = given.view(view.dtype)
        for name, launch in _entries(self._lowered):
            if name == layout.pack:
                Run(self._ptx, name, launch, memory, [arrays[1], packed])
                arrays[1] = packed
                continue
            done = Run(self._ptx, name, launch, memory, [*arrays, scratch])
            self.run = done if name == layout.run else self.run
        return views[-1]
