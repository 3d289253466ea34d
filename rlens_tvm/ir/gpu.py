"""NVIDIA GPUs: their limits, and what a launch makes of them."""

from dataclasses import dataclass
from typing import NamedTuple

WARP = 32
VECTOR_BYTES = 16  # the widest load
MAX_REGISTERS = 255  # of one thread
STATIC_SHARED_BYTES = 48 << 10
JETSONS = ("sm_53", "sm_62", "sm_72", "sm_87")
# The switches that are hints for ptxas. It takes one or the other, never both.
REGISTER_CAP, MIN_BLOCKS = "maxnreg", "min_blocks"
FAST_MATH = "+fast-math"  # in a target's mattr

COMPUTE_MODES = {0: "default", 2: "prohibited", 3: "exclusive process"}

_REGISTER_UNIT = 8  # a thread's registers are allotted in these
_SCHEDULERS = 4  # each has its own quarter of a multiprocessor's registers


class Launch(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0

    @property
    def warps(self) -> int:
        return -(-self.threads // WARP)


@dataclass(frozen=True)
class Gpu:
    name: str  # empty for one that is only built for
    arch: str  # such as sm_87
    cuda: str  # the newest version that its driver runs
    memory_bytes: int
    multiprocessors: int
    threads_per_sm: int
    blocks_per_sm: int
    shared_per_sm: int
    shared_per_block: int
    registers_per_block: int
    registers_per_sm: int = 1 << 16
    threads_per_block: int = 1024

    def register_limit(self, launch: Launch, blocks: int = 1) -> int:
        """The most that a thread may have, if a multiprocessor is to hold that many blocks."""
        in_sm = self.registers_per_sm // _padded(launch.warps * blocks)
        most = min(in_sm, self.registers_per_block // _padded(launch.warps))
        return min(MAX_REGISTERS, most // _REGISTER_UNIT * _REGISTER_UNIT)

    def resident(self, launch: Launch, registers: float = 0) -> int:
        """How many blocks a multiprocessor runs at once."""
        reserved = 1024 * (generation(self.arch) >= 80)  # by the driver, in each block
        blocks = min(
            self.blocks_per_sm,
            self.threads_per_sm // (launch.warps * WARP),
            self.shared_per_sm // max(1, launch.shared_bytes + reserved),
        )
        while blocks and self.register_limit(launch, blocks) < registers:
            blocks -= 1
        return blocks

    def occupancy(self, launch: Launch, registers: float) -> float:
        return self.resident(launch, registers) * launch.warps * WARP / self.threads_per_sm

    def refusal(self, launch: Launch, registers: int = 0) -> str | None:
        """Why the launch would fail."""
        threads, chip = launch.threads, self.name or self.arch
        if threads > self.threads_per_block:
            return f"{threads} threads a block are over {chip}'s {self.threads_per_block}"
        if launch.shared_bytes > self.shared_per_block:
            return (
                f"{launch.shared_bytes} bytes of shared memory are over {chip}'s "
                f"{self.shared_per_block} a block"
            )
        if registers > self.register_limit(launch):
            return (
                f"{threads} threads of {registers} registers are over {chip}'s "
                f"{self.registers_per_block >> 10}K registers a block"
            )
        return f"{launch.blocks} blocks are too many for one grid" if launch.blocks >> 31 else None


@dataclass(frozen=True)
class GpuState:
    """What may change from day to day. None is what its driver does not tell."""

    driver: str | None = None
    compute_mode: int = 0  # as in COMPUTE_MODES
    has_watchdog: bool = False
    max_mhz: int | None = None
    mhz: int | None = None
    memory_mhz: int | None = None
    throttle_reasons: int | None = None  # NVML's bits
    other_users: int | None = None


def _padded(warps: int) -> int:
    return -(-warps // _SCHEDULERS) * _SCHEDULERS * WARP


def generation(arch: str) -> int:
    return int(arch.removeprefix("sm_"))


# From the CUDA programming guide: threads and blocks on a multiprocessor, KiB of shared memory
# there and in a block, K registers in a block. The first is one well-known chip's multiprocessors.
_LIMITS = {
    "sm_50": (5, 2048, 32, 64, 48, 64),
    "sm_52": (16, 2048, 32, 96, 48, 64),
    "sm_53": (1, 2048, 32, 64, 48, 32),
    "sm_60": (56, 2048, 32, 64, 48, 64),
    "sm_61": (20, 2048, 32, 96, 48, 64),
    "sm_62": (2, 2048, 32, 64, 48, 32),
    "sm_70": (80, 2048, 32, 96, 96, 64),
    "sm_72": (8, 2048, 32, 96, 96, 64),
    "sm_75": (40, 1024, 16, 64, 64, 64),
    "sm_80": (108, 2048, 32, 164, 163, 64),
    "sm_86": (82, 1536, 16, 100, 99, 64),
    "sm_87": (16, 1536, 16, 164, 163, 64),
    "sm_89": (128, 1536, 24, 100, 99, 64),
    "sm_90": (132, 2048, 32, 228, 227, 64),
    "sm_100": (148, 2048, 32, 228, 227, 64),
    "sm_120": (170, 1536, 24, 100, 99, 64),
}
GPU_ARCHITECTURES = tuple(_LIMITS)


def typical_gpu(arch: str) -> Gpu:
    """What to build for when no GPU can be asked."""
    count, threads, blocks, *in_units_of_1024 = _LIMITS[arch]
    return Gpu("", arch, "", 0, count, threads, blocks, *(n << 10 for n in in_units_of_1024))


def takes_cubin(arch: str, built_for: str) -> bool:
    """Machine code carries to a later chip of its generation, but never to or from a Jetson."""
    is_portable = arch[:-1] == built_for[:-1] and not {arch, built_for} & set(JETSONS)
    return arch == built_for or is_portable
