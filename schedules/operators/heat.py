"""One step of the heat equation in a volume: a stencil of seven points."""

from typing import Any

from tvm import te


def compute() -> list[Any]:
    u = te.placeholder((66, 66, 130), name="u")

    def step(z: Any, y: Any, x: Any) -> Any:
        z, y, x = z + 1, y + 1, x + 1
        near = u[z - 1, y, x] + u[z + 1, y, x] + u[z, y - 1, x] + u[z, y + 1, x]
        return 0.4 * u[z, y, x] + 0.1 * (near + u[z, y, x - 1] + u[z, y, x + 1])

    return [u, te.compute((64, 64, 128), step)]


def in_torch(u: Any) -> Any:
    near = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1]
    for other in (u[1:-1, :-2, 1:-1], u[1:-1, 2:, 1:-1], u[1:-1, 1:-1, :-2], u[1:-1, 1:-1, 2:]):
        near += other
    return near.mul_(0.1).add_(u[1:-1, 1:-1, 1:-1], alpha=0.4)
