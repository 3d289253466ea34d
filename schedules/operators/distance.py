"""The Manhattan distance from each of some queries to each of some points."""

from typing import Any

from tvm import te


def compute() -> list[Any]:
    x, y = te.placeholder((200, 96), name="x"), te.placeholder((1000, 96), name="y")
    k = te.reduce_axis((0, 96))
    return [x, y, te.compute((200, 1000), lambda i, j: te.sum(te.abs(x[i, k] - y[j, k]), k))]


def in_torch(x: Any, y: Any) -> Any:
    import torch

    return torch.cdist(x, y, 1)
