"""The policy, its baseline and its reward model ("judge" in files), as functions of weights.

They use only what NumPy arrays and torch tensors have in common. Training passes tensors, and a
compile passes arrays, so that it need not wait for torch to load.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.policy.names import CURRENT, Names, rearranged, shared_choices
from rlens_tvm.policy.observation import CODE_FEATURES

Weights = Mapping[str, Any]

WIDTH = 64
OPTIONS = CURRENT.options
STOCK_BIAS = 2.0  # an untrained policy mostly does what LLVM would
_NO_PRICE = -20  # prices are logarithms


def initial_weights(seed: int, names: Names = CURRENT) -> dict[str, Array]:
    features = {"function": len(names.function), "group": len(names.group)}
    trunk = features | {"mix": WIDTH, "pool": WIDTH}
    shapes = {f"{part}.{k}": (n, WIDTH) for part in ("policy", "value") for k, n in trunk.items()}
    shapes |= dict.fromkeys(("policy.member", "policy.context"), (WIDTH, WIDTH))
    outputs = {
        "policy.switches": (WIDTH, len(names.switches) * names.options),
        "policy.hints": (WIDTH, len(names.hints) * names.options),
        "value.out": (WIDTH, 1),
    }
    random, weights = np.random.default_rng(seed), {}
    for name, shape in (shapes | outputs).items():
        scale = (name in shapes) / shape[0] ** 0.5
        weights[f"{name}.weight"] = random.normal(0, scale, shape).astype(np.float32)
        weights[f"{name}.bias"] = np.zeros(shape[1], np.float32)
    for head in ("switches", "hints"):
        weights[f"policy.{head}.bias"][:: names.options] = STOCK_BIAS
    for name in ("cost", "doubt"):
        weights[f"judge.{name}"] = np.full(len(names.priced), -3, np.float32)
    weights["judge.scales"] = np.array([0, -6], np.float32)
    return weights


def converted(weights: Mapping[str, Array], names: Names) -> dict[str, Array]:
    """From a file's actions and features to ours. It decides as it did among those that it knew.

    A new feature has no weight, and a new action is untrained. A new choice of an old action gets
    the mean of the others' scores, so it is never the likeliest, and never the least likely.
    """
    new = dict(weights)
    for part in ("policy", "value"):
        for name, theirs, ours in (
            (f"{part}.function.weight", names.function, CURRENT.function),
            (f"{part}.group.weight", names.group, CURRENT.group),
        ):
            new[name] = rearranged(weights[name], theirs, ours)
    for name in ("judge.cost", "judge.doubt"):
        new[name] = rearranged(weights[name], names.priced, CURRENT.priced, _NO_PRICE)
    for head, old, now in (
        ("policy.switches", names.switches, CURRENT.switches),
        ("policy.hints", names.hints, CURRENT.hints),
    ):
        layer = np.vstack([weights[f"{head}.weight"], weights[f"{head}.bias"]])
        columns = layer.T.reshape(len(old), names.options, -1)
        means = [own[: len(old[name])].mean(0) for name, own in zip(old, columns, strict=True)]
        table = rearranged(means, [*old], [*now])[:, None].repeat(OPTIONS, 1)
        table[[name not in old for name in now], 0, -1] = STOCK_BIAS
        for source, place in shared_choices(old, now):
            table[place] = columns[source]
        layer = table.reshape(-1, WIDTH + 1).T
        new[f"{head}.weight"], new[f"{head}.bias"] = layer[:-1].copy(), layer[-1].copy()
    return new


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
