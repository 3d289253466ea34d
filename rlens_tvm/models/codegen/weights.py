"""A library's constants. They go to a file as they are packed, so that none is held twice."""

import hashlib
import shutil
import tempfile
import weakref
import zlib
from pathlib import Path
from typing import NamedTuple

import torch

from rlens_tvm.backends.arena import aligned
from rlens_tvm.support.errors import InputError
from rlens_tvm.support.files import write_file, writing

MAX_WEIGHT_BYTES = 1792 << 20  # a program's code must reach its data with 32-bit offsets


class Stored(NamedTuple):
    start: int


class Weights:
    """Equal contents are stored once, whichever layers or targets they serve."""

    def __init__(self) -> None:
        weakref.finalize(self, shutil.rmtree, folder := tempfile.mkdtemp(prefix="rlens-"))
        self._known: dict[bytes, Stored] = {}
        self.path, self.nbytes, self.crc32 = Path(folder, "weights"), 0, 0
        write_file(self.path, b"")

    def add(self, values: torch.Tensor) -> Stored:
        flat = values.contiguous().as_strided([values.numel()], [1])
        content = flat.view(torch.uint8).numpy().data
        if (digest := hashlib.sha256(content).digest()) not in self._known:
            self._known[digest], size = Stored(self.nbytes), aligned(len(content))
            if (total := self.nbytes + size) > MAX_WEIGHT_BYTES:
                limit = MAX_WEIGHT_BYTES >> 20
                raise InputError(f"the packed weights are over the limit of {limit} MiB")
            with writing(self.path, "ab") as file:
                for part in (content, bytes(size - len(content))):
                    file.write(part)
                    self.crc32 = zlib.crc32(part, self.crc32)
            self.nbytes = total
        return self._known[digest]
