"""Layer norm over rows of 768."""

from typing import Any

from tvm import te, topi


def compute() -> list[Any]:
    x = te.placeholder((512, 768), name="x")
    scale, shift = (te.placeholder((768,), name=name) for name in ("scale", "shift"))
    return [x, scale, shift, topi.nn.layer_norm(x, scale, shift, [1])]


def in_torch(x: Any, scale: Any, shift: Any) -> Any:
    from torch.nn import functional

    return functional.layer_norm(x, (768,), scale, shift)
