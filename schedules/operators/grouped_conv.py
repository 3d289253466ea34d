"""A 3×3 convolution in eight groups."""

from typing import Any

from tvm import te, topi

const = ["w"]


def compute() -> list[Any]:
    x, w = te.placeholder((1, 256, 28, 28), name="x"), te.placeholder((256, 32, 3, 3), name="w")
    return [x, w, topi.nn.group_conv2d_nchw(x, w, 1, 1, 1, 8)]


def in_torch(x: Any, w: Any) -> Any:
    from torch.nn import functional

    return functional.conv2d(x, w, None, 1, 1, 1, 8)
