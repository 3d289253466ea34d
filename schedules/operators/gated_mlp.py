"""A gated MLP, as in Llama: three products and a SiLU."""

from typing import Any

from tvm import te, topi

const = ["gate", "up", "down"]


def compute() -> list[Any]:
    x, down = te.placeholder((64, 384), name="x"), te.placeholder((1024, 384), name="down")
    gate, up = (te.placeholder((384, 1024), name=name) for name in ("gate", "up"))
    g, u = topi.matmul(x, gate), topi.matmul(x, up)
    hidden = te.compute(g.shape, lambda i, j: g[i, j] * te.sigmoid(g[i, j]) * u[i, j])
    return [x, gate, up, down, topi.matmul(hidden, down)]


def in_torch(x: Any, gate: Any, up: Any, down: Any) -> Any:
    from torch.nn import functional

    return (functional.silu(x @ gate) * (x @ up)) @ down
