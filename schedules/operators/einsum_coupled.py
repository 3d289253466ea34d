"""aebf,dfce->abcd: a contraction whose two summed axes lie apart, as in coupled cluster."""

from typing import Any

from tvm import te


def compute() -> list[Any]:
    a, b = te.placeholder((20, 24, 20, 24), name="a"), te.placeholder((20, 24, 20, 24), name="b")
    e, f = te.reduce_axis((0, 24)), te.reduce_axis((0, 24))
    c = te.compute((20,) * 4, lambda i, j, k, m: te.sum(a[i, e, j, f] * b[m, f, k, e], [e, f]))
    return [a, b, c]


def in_torch(a: Any, b: Any) -> Any:
    import torch

    return torch.einsum("aebf,dfce->abcd", a, b)
