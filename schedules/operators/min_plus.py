"""The min-plus product, which is one step of finding all shortest paths."""

from typing import Any

from tvm import te


def compute() -> list[Any]:
    a, b = te.placeholder((256, 256), name="a"), te.placeholder((256, 256), name="b")
    k = te.reduce_axis((0, 256))
    return [a, b, te.compute((256, 256), lambda i, j: te.min(a[i, k] + b[k, j], k))]


def in_torch(a: Any, b: Any) -> Any:
    import torch

    # A few rows at a time keep the sums in cache, which is several times as quick.
    return torch.cat([(rows[:, :, None] + b).amin(1) for rows in a.split(2)])
