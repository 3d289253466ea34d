"""The size of an image's gradient, by Sobel's two stencils over a border of zeros."""

from typing import Any

from tvm import te, topi


def compute() -> list[Any]:
    image = te.placeholder((480, 640), name="image")
    p = topi.nn.pad(image, [1, 1])
    down = te.compute((480, 642), lambda y, x: p[y, x] + 2 * p[y + 1, x] + p[y + 2, x])
    across = te.compute((482, 640), lambda y, x: p[y, x] + 2 * p[y, x + 1] + p[y, x + 2])

    def size(y: Any, x: Any) -> Any:
        dx, dy = down[y, x + 2] - down[y, x], across[y + 2, x] - across[y, x]
        return te.sqrt(dx * dx + dy * dy)

    return [image, te.compute((480, 640), size)]


def in_torch(image: Any) -> Any:
    from torch.nn import functional

    p = functional.pad(image, (1, 1, 1, 1))
    down = (p[:-2] + p[2:]).add_(p[1:-1], alpha=2)
    across = (p[:, :-2] + p[:, 2:]).add_(p[:, 1:-1], alpha=2)
    dx, dy = down[:, 2:] - down[:, :-2], across[2:] - across[:-2]
    return dx.square_().addcmul_(dy, dy).sqrt_()
