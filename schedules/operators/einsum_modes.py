"""bix,iox->box: a matrix for each mode, with the modes innermost, as in a Fourier operator."""

from typing import Any

from tvm import te


def compute() -> list[Any]:
    a, b = te.placeholder((16, 48, 200), name="a"), te.placeholder((48, 48, 200), name="b")
    i = te.reduce_axis((0, 48))
    return [a, b, te.compute((16, 48, 200), lambda n, o, x: te.sum(a[n, i, x] * b[i, o, x], i))]


def in_torch(a: Any, b: Any) -> Any:
    import torch

    return torch.einsum("bix,iox->box", a, b)
