"""bthd,bshd->bhts: the scores of attention, with the heads inside the tokens."""

from typing import Any

from tvm import te


def compute() -> list[Any]:
    a, b = te.placeholder((2, 100, 8, 48), name="a"), te.placeholder((2, 100, 8, 48), name="b")
    d = te.reduce_axis((0, 48))
    c = te.compute((2, 8, 100, 100), lambda n, h, t, s: te.sum(a[n, t, h, d] * b[n, s, h, d], d))
    return [a, b, c]


def in_torch(a: Any, b: Any) -> Any:
    import torch

    return torch.einsum("bthd,bshd->bhts", a, b)
