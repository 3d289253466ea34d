"""Machine code under the kernel contracts of native/runtime.h and native/cuda/driver.h."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

WITH_SCRATCH = "_in"  # after a CUDA kernel's `run`, for the entry that is given its scratch memory


@dataclass(frozen=True)
class Layout:
    """A kernel's entry points and the memory that its caller supplies."""

    pack: str
    run: str
    packed_bytes: int  # 0: `run` reads the weights as they are, and `pack` does nothing
    scratch_bytes: int  # for each thread; on a GPU, for each call
    phases: int = 1  # threads wait for each other between two

    @property
    def stem(self) -> str:
        """What its symbols start with."""
        return self.run.removesuffix("_run")


@dataclass(frozen=True)
class Binary:
    library: bytes
    layout: Layout
    sources: tuple[tuple[str, bytes], ...] = ()  # files for people to read, by suffix

    @cached_property
    def name(self) -> str:
        """By content, because a loader that has seen a file's name never reads it again."""
        return f"kernel-{hashlib.sha256(self.library).hexdigest()[:24]}"
