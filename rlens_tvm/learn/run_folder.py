"""The files of one experiment of `train`. No policy in them is lost to another run."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlens_tvm.config.options import prepare_folder
from rlens_tvm.policy.checkpoint import Checkpoint, read_checkpoint
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.files import locked, replace_files, require_ours
from rlens_tvm.support.interrupts import uninterrupted

POLICY, CHECKPOINT, LOG = "policy.safetensors", "checkpoint.safetensors", "log.jsonl"
_warn = logging.getLogger(__name__).warning


def require_room(folder: Path, *, plays: bool) -> None:
    require_ours(folder / POLICY, read_checkpoint)
    if plays:
        if os.path.lexists(folder / CHECKPOINT):
            read_checkpoint(folder / CHECKPOINT)
        require_ours(folder / LOG, _is_log)


def _is_log(path: Path) -> bool:
    with path.open("rb") as file:
        row = json.loads(file.readline(1 << 16))
    return isinstance(row, dict) and row.keys() >= {"schema", "exp_name", "seed", "iteration"}


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """For all that follows. A second run waits, and then goes on from where the first ended."""
    prepare_folder(folder)
    with locked(folder, on_wait=partial(_warn, "waiting for another run in %s", quote(folder))):
        yield


def resume(folder: Path, settings: dict[str, Any]) -> Checkpoint | None:
    if not (folder / CHECKPOINT).exists():
        return None
    checkpoint = read_checkpoint(folder / CHECKPOINT)
    for name, value in settings.items():
        if checkpoint.about.get(name) != value:
            raise InputError(
                f"{quote(folder)} holds a run with other {name.replace('_', ' ')} settings; "
                "repeat them to resume it, or choose a new --exp_name"
            )
    return checkpoint


@uninterrupted()
def save_iteration(folder: Path, checkpoint: Checkpoint, row: dict[str, Any]) -> None:
    """The checkpoint goes last: until it is there, the iteration is done again."""
    require_room(folder, plays=True)
    log = folder / LOG
    earlier = log.read_bytes().splitlines(keepends=True) if log.exists() else []
    lines = b"".join([*earlier[: row["iteration"] - 1], f"{json.dumps(row)}\n".encode()])
    policies = _policy_files(folder, replace(checkpoint, state={}))
    replace_files(folder, {LOG: lines, **policies, CHECKPOINT: checkpoint.to_bytes()})


def save_policy(folder: Path, policy: Checkpoint) -> Path:
    require_room(folder, plays=False)
    replace_files(folder, files := _policy_files(folder, policy))
    return folder / [*files][-1]


def _policy_files(folder: Path, new: Checkpoint) -> dict[str, bytes]:
    """The new policy's comes last. Of two from different runs, one is named by its hash."""
    path = folder / POLICY
    if not (path.exists() and path.stat().st_size) or _goes_on(old := read_checkpoint(path), new):
        return {POLICY: new.to_bytes()}
    if "iteration" in old.about and "iteration" not in new.about:
        # Resuming that run would write its policy there again.
        name = _by_hash(folder, new)
        _warn("%s is a trained policy, so this one is %s beside it", quote(path), name)
        return {name: new.to_bytes()}
    name = _by_hash(folder, old)
    _warn("%s was from another run, and is kept beside it as %s", quote(path), name)
    return {name: path.read_bytes(), POLICY: new.to_bytes()}


def _goes_on(old: Checkpoint, new: Checkpoint) -> bool:
    if "iteration" not in old.about or "iteration" not in new.about:
        return (old.fingerprint, old.about) == (new.fingerprint, new.about)
    is_same_run = {**old.about, "iteration": 0} == {**new.about, "iteration": 0}
    return is_same_run and old.about["iteration"] <= new.about["iteration"]


def _by_hash(folder: Path, policy: Checkpoint) -> str:
    name = f"policy-{policy.fingerprint}.safetensors"
    require_ours(
        folder / name, lambda path: read_checkpoint(path).fingerprint == policy.fingerprint
    )
    return name
