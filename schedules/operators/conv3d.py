"""A 3×3×3 convolution of a short clip."""

from typing import Any

from tvm import te, topi

const = ["w"]


def compute() -> list[Any]:
    x = te.placeholder((1, 32, 8, 28, 28), name="x")
    w = te.placeholder((32, 32, 3, 3, 3), name="w")
    return [x, w, topi.nn.conv3d_ncdhw(x, w, 1, 1, 1, 1)]


def in_torch(x: Any, w: Any) -> Any:
    from torch.nn import functional

    return functional.conv3d(x, w, None, 1, 1)
