"""Policy files: safetensors with the weights, and whatever else training needs to go on."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.ir.target import Target
from rlens_tvm.policy.names import CURRENT, UNNAMED, Names
from rlens_tvm.policy.network import converted, initial_weights
from rlens_tvm.support.errors import InputError, quote, require_format, suggest

FORMAT = 3  # covers the networks' layers, but not the actions or the features
SHIPPED = Path(__file__).with_name("model") / "policy.safetensors"
KEY = "rlens_tvm"  # in safetensors' metadata
_STATE = "state."


@dataclass(frozen=True)
class Checkpoint:
    weights: Mapping[str, Array]
    about: Mapping[str, Any] = field(default_factory=dict)  # how it was trained
    state: Mapping[str, Array] = field(default_factory=dict)  # what training resumes from
    models: Mapping[str, Any] = field(default_factory=dict)  # as JSON; only that of `time` is used
    names: Names = CURRENT  # those that it was trained with; `weights` are laid out for ours

    @property
    def fingerprint(self) -> str:
        return _digest(self.weights, self.models)[:12]

    def require_fit(self, target: Target) -> None:
        if (cpu := self.about.get("mcpu")) not in (None, target.mcpu):
            raise InputError(f"the policy was trained for {quote(cpu)} only, not {target.mcpu}")

    def to_bytes(self) -> bytes:
        tensors = {**self.weights, **{_STATE + name: v for name, v in self.state.items()}}
        header = {"format": FORMAT, "about": self.about, "models": self.models}
        header["names"] = CURRENT._asdict()
        header["digest"] = _digest(tensors, [self.models, header["names"]])
        return save(tensors, {KEY: json.dumps(header)})


def find_checkpoint(
    given: str | Path, others: Sequence[str], flag: str = "--policy"
) -> Checkpoint | None:
    """The policy that `flag` names, or None for one of `others`, which have no weights."""
    name = given.strip().lower() if isinstance(given, str) else ""
    if name in others:
        return None
    if name != "learned" and not os.path.isfile(given):
        hint = suggest(str(given), ["learned", *others])
        raise InputError(f"{flag} {quote(given)} is neither a policy's name nor a file{hint}")
    return read_checkpoint(SHIPPED if name == "learned" else Path(given))


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {})[KEY])
            require_format(path, "policy", header["format"], FORMAT)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        about, models = dict(header["about"]), dict(header.get("models", {}))
        is_named = header["format"] > 2
        names = Names.from_json(header["names"]) if is_named else UNNAMED
        digest = _digest(tensors, [models, header["names"]] if is_named else models)
        state = {k[len(_STATE) :]: tensors.pop(k) for k in [*tensors] if k.startswith(_STATE)}
        if header["digest"] != digest or _shapes(tensors) != _shapes(initial_weights(0, names)):
            raise InputError(f"{quote(path)} is damaged: its weights are not those that were saved")
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read the policy {quote(path)}: {error}") from None
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(f"{quote(path)} is damaged, or is not a policy from `train`") from None
    if names.is_same(CURRENT):
        return Checkpoint(tensors, about, state, models)
    # It can choose among fewer actions, but all that it has learned rests on its features.
    for theirs, ours in ((names.function, CURRENT.function), (names.group, CURRENT.group)):
        for name in (name for name in theirs if name not in ours):
            raise InputError(
                f"{quote(path)} needs the feature {quote(name)}, which this release lacks; "
                "upgrade rlens_tvm, or train the policy again"
            )
    # Training goes on from the weights alone, since its state has the file's columns.
    return Checkpoint(converted(tensors, names), about, {}, models, names)


def _shapes(tensors: Mapping[str, Array]) -> object:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _digest(tensors: Mapping[str, Array], described: object) -> str:
    digest = hashlib.sha256(json.dumps(described).encode() if described else b"")
    for name in sorted(tensors):
        digest.update(name.encode() + np.ascontiguousarray(tensors[name]).tobytes())
    return digest.hexdigest()
