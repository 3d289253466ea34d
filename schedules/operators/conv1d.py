"""A dilated convolution along time, with a bias and a ReLU, as in speech models."""

from typing import Any

from tvm import te, topi

const = ["w", "bias"]


def compute() -> list[Any]:
    x, w = te.placeholder((1, 128, 500), name="x"), te.placeholder((128, 128, 5), name="w")
    bias = te.placeholder((128,), name="bias")
    y = topi.nn.conv1d_ncw(x, w, 1, 4, 2)
    return [x, w, bias, te.compute(y.shape, lambda n, c, t: te.max(y[n, c, t] + bias[c], 0))]


def in_torch(x: Any, w: Any, bias: Any) -> Any:
    from torch.nn import functional

    return functional.conv1d(x, w, bias, 1, 4, 2).relu_()
