"""What every CUDA template provides."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from rlens_tvm.backends.blocks import ceil_div
from rlens_tvm.backends.cuda.grid import Grid
from rlens_tvm.backends.template import Packed, Template, W
from rlens_tvm.ir.gpu import Gpu, Launch

ADDRESSING = 24  # about the registers that pointers, indices and predicates take
_MEMORY_LATENCY, _LAUNCH_CYCLES = 500, 3000
L2_BYTES_A_CYCLE = 24  # for each multiprocessor
_SPILL_COST = 0.01  # in log speed, for each register over the limit


@dataclass(frozen=True)
class GpuTemplate(Template[W]):
    """Its kernels take the workload's tensors. `run` gets packed weights in the weights' place."""

    @property
    def gpu(self) -> Gpu:
        assert self.target.gpu is not None
        return self.target.gpu

    @property
    @abstractmethod
    def launch(self) -> Launch: ...

    @property
    @abstractmethod
    def block_work(self) -> tuple[float, float]:
        """One block's cycles on a busy multiprocessor, and how often it waits for global memory."""

    @property
    def register_limit(self) -> int:
        return self.gpu.register_limit(self.launch)

    @property
    def scratch(self) -> Packed:
        """Where `run` leaves the parts of a split sum, for `join` to add up."""
        return Packed()

    @property
    def obstacle(self) -> str | None:
        """Why the target cannot run this schedule, whatever ptxas makes of it."""
        return self.gpu.refusal(self.launch)

    def estimate(self, threads: int) -> float:
        return self.cycles(self.hot_loop.registers)

    def log_speed(self, pressure: float) -> float:
        excess = max(0, pressure - self.register_limit)
        return -math.log(self.cycles(pressure)) - _SPILL_COST * excess

    def cycles(self, registers: float) -> float:
        """Registers decide how many blocks run together, and so hide each other's waits."""
        launch, (busy, waits) = self.launch, self.block_work
        blocks = ceil_div(launch.blocks, self.gpu.multiprocessors)
        resident = self.gpu.resident(launch, min(registers, self.register_limit))
        together = max(1, min(blocks, resident))
        warps = together * launch.warps
        issue = blocks * busy * max(1, 4 / warps) * (1 + 1.5 / warps + 0.15 / together)
        waiting = ceil_div(blocks, together) * waits * _MEMORY_LATENCY
        joining = _LAUNCH_CYCLES + self.scratch.elements / self.gpu.multiprocessors / 2
        return max(issue, waiting) + 0.2 * min(issue, waiting) + joining * bool(self.scratch[0])

    def pack(self, grid: Grid) -> None:
        """From the first of the grid's two tensors into the second."""
        raise NotImplementedError(f"{self.family} packs no weights")

    def join(self, grid: Grid) -> None:
        raise NotImplementedError(f"{self.family} splits no sums")

    @abstractmethod
    def run(self, grid: Grid) -> None: ...

    @classmethod
    def launchable(cls, templates: Iterable[Self]) -> Iterator[Self]:
        over_limit = 24  # ptxas may well make do with fewer than the count
        for template in dict.fromkeys(templates):
            most = template.register_limit + over_limit
            if not template.obstacle and template.hot_loop.registers <= most:
                yield template
