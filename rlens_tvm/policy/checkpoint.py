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
from rlens_tvm.policy.header import KEY
from rlens_tvm.policy.header import SHIPPED as _SHIPPED
from rlens_tvm.policy.network import initial_weights
from rlens_tvm.support.errors import InputError, quote, require_format, suggest
from rlens_tvm.support.files import replace_file

FORMAT = 2  # covers the features, the actions and the networks' shapes
SHIPPED = Path(_SHIPPED)


@dataclass(frozen=True)
class Checkpoint:
    weights: Mapping[str, Array]
    about: Mapping[str, Any] = field(default_factory=dict)  # how it was trained
    state: Mapping[str, Array] = field(default_factory=dict)  # what training resumes from
    models: Mapping[str, Any] = field(default_factory=dict)  # as JSON: of `time`, and of `moves`

    @property
    def fingerprint(self) -> str:
        return _digest(self.weights, self.models)[:12]

    def require_fit(self, target: Target) -> None:
        if (cpu := self.about.get("mcpu")) not in (None, target.mcpu):
            raise InputError(f"the policy was trained for {quote(cpu)} only, not {target.mcpu}")

    def save(self, path: Path) -> None:
        replace_file(path, self.to_bytes(), read_checkpoint)

    def to_bytes(self) -> bytes:
        tensors = {**self.weights, **{f"state.{name}": v for name, v in self.state.items()}}
        header = {"format": FORMAT, "about": self.about, "models": self.models}
        header["digest"] = _digest(tensors, self.models)
        return save(tensors, {KEY: json.dumps(header)})


def find_checkpoint(given: str | Path, others: Sequence[str]) -> Checkpoint | None:
    """The policy that --policy names, or None for one of `others`, which have no weights."""
    name = given.strip().lower() if isinstance(given, str) else ""
    if name in others:
        return None
    if name != "learned" and not os.path.isfile(given):
        hint = suggest(str(given), ["learned", *others])
        raise InputError(f"--policy {quote(given)} is neither a policy's name nor a file{hint}")
    return read_checkpoint(SHIPPED if name == "learned" else Path(given))


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {})[KEY])
            require_format(path, "policy", header["format"], FORMAT)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        about, models = dict(header["about"]), dict(header.get("models", {}))
        intact = header["digest"] == _digest(tensors, models)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read the policy {quote(path)}: {error}") from None
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(f"{quote(path)} is damaged, or is not a policy from `train`") from None
    state = {k.removeprefix("state."): tensors.pop(k) for k in list(tensors) if k[:6] == "state."}
    shapes = [{k: v.shape for k, v in each.items()} for each in (tensors, initial_weights(0))]
    if not intact or shapes[0] != shapes[1]:
        raise InputError(f"{quote(path)} is damaged: its weights are not those that were saved")
    return Checkpoint(tensors, about, state, models)


def _digest(tensors: Mapping[str, Array], models: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(models).encode() if models else b"")
    for name in sorted(tensors):
        digest.update(name.encode() + np.ascontiguousarray(tensors[name]).tobytes())
    return digest.hexdigest()
