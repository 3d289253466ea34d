"""A decoder's step up: a 4×4 transposed convolution of stride 2."""

from typing import Any

from tvm import te, topi

const = ["w"]


def compute() -> list[Any]:
    x, w = te.placeholder((1, 64, 28, 28), name="x"), te.placeholder((64, 32, 4, 4), name="w")
    return [x, w, topi.nn.conv2d_transpose_nchw(x, w, (2, 2), 1, "float32", (0, 0))]


def in_torch(x: Any, w: Any) -> Any:
    from torch.nn import functional

    return functional.conv_transpose2d(x, w, None, 2, 1)
