"""The policy, its baseline and its reward model ("judge" in files), as functions of weights.

They use only what NumPy arrays and torch tensors have in common. Training passes tensors, and a
compile passes arrays, so that it need not wait for torch to load.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.policy.actions import GROUP_CHOICES, SWITCH_CHOICES
from rlens_tvm.policy.observation import CODE_FEATURES, FUNCTION_FEATURES, GROUP_FEATURES

Weights = Mapping[str, Any]

WIDTH = 64
OPTIONS = int(SWITCH_CHOICES.max())  # no choice has more
STOCK_BIAS = 2.0  # an untrained policy mostly does what LLVM would

_TRUNK = {
    "function": (FUNCTION_FEATURES, WIDTH),
    "group": (GROUP_FEATURES, WIDTH),
    "mix": (WIDTH, WIDTH),
    "pool": (WIDTH, WIDTH),
}
_HIDDEN = {
    **{f"{part}.{name}": shape for part in ("policy", "value") for name, shape in _TRUNK.items()},
    "policy.member": (WIDTH, WIDTH),
    "policy.context": (WIDTH, WIDTH),
}
_OUTPUT = {
    "policy.switches": (WIDTH, len(SWITCH_CHOICES) * OPTIONS),
    "policy.hints": (WIDTH, len(GROUP_CHOICES) * OPTIONS),
    "value.out": (WIDTH, 1),
}


def initial_weights(seed: int) -> dict[str, Array]:
    random, weights = np.random.default_rng(seed), {}
    for name, (inputs, outputs) in (_HIDDEN | _OUTPUT).items():
        scale = (name in _HIDDEN) / inputs**0.5
        weights[f"{name}.weight"] = random.normal(0, scale, (inputs, outputs)).astype(np.float32)
        weights[f"{name}.bias"] = np.zeros(outputs, np.float32)
    for head in ("switches", "hints"):
        weights[f"policy.{head}.bias"][::OPTIONS] = STOCK_BIAS
    for name in ("cost", "doubt"):
        weights[f"judge.{name}"] = np.full(CODE_FEATURES, -3, np.float32)
    weights["judge.scales"] = np.array([0, -6], np.float32)
    return weights


def logits(w: Weights, function: Any, groups: Any) -> tuple[Any, Any]:
    """By switch and choice; and by group, kind of hint and choice. Both may lead with a batch."""
    context, members = _trunk(w, "policy", function, groups)
    shared = _layer(w, "policy.context", context)[..., None, :]
    hints = _layer(w, "policy.hints", _relu(_layer(w, "policy.member", members) + shared))
    switches = _layer(w, "policy.switches", context)
    return (
        switches.reshape(*switches.shape[:-1], -1, OPTIONS),
        hints.reshape(*hints.shape[:-1], -1, OPTIONS),
    )


def value(w: Weights, function: Any, groups: Any) -> Any:
    """The learned baseline: the return that the policy expects from here."""
    return _layer(w, "value.out", _trunk(w, "value", function, groups)[0])[..., 0]


def predict_reward(w: Weights, code: Any) -> tuple[Any, Any]:
    """From the counts of stock and finished code, the reward to expect and that guess's error.

    It prices each count, and no price is negative. A network fitted the training families better,
    but on others it took code with twice the reloads for a gain.
    """
    stock, now = code[..., :CODE_FEATURES], code[..., CODE_FEATURES:]
    before, after = (each @ 2 ** w["judge.cost"] for each in (stock, now))
    scale, noise = 2 ** w["judge.scales"]
    gain = scale * 2 * (before - after) / (before + after + 1e-9)  # close to the ratio's log
    return gain, noise + abs(now - stock) @ 2 ** w["judge.doubt"]


def _trunk(w: Weights, part: str, function: Any, groups: Any) -> tuple[Any, Any]:
    """A summary of the whole function, and one of each group."""
    whole = _layer(w, f"{part}.function", function)
    members = _relu(_layer(w, f"{part}.group", groups) + whole[..., None, :])
    members = _relu(_layer(w, f"{part}.mix", members))
    pooled = (members * groups[..., -1:]).sum(-2) / 4  # the last feature grows with a group's size
    return _relu(whole + _layer(w, f"{part}.pool", pooled)), members


def _layer(w: Weights, name: str, x: Any) -> Any:
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def _relu(x: Any) -> Any:
    return x * (x > 0)
