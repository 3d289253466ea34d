"""An artifact: a folder with a manifest, a kernel's object and its shared library."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from rlens_tvm.ir.binary import Binary, Layout
from rlens_tvm.ir.target import MAX_THREADS, Target
from rlens_tvm.ir.tensor import MAX_RANK, MAX_TENSORS, Role, Tensor
from rlens_tvm.support.errors import InputError, as_bad_input, quote, require_format
from rlens_tvm.support.files import locked, may_replace, replace_files, require_ours

MANIFEST = "manifest.json"
_NAME = "kernel-[0-9a-f]{24}"


class Versioned(BaseModel):
    """A manifest, an artifact's or an exported model's. Its default format is its newest."""

    format: int = 1

    @classmethod
    def read(cls, path: Path, kind: str) -> Self:
        text, newest = path.read_bytes(), cls.model_fields["format"].default
        try:
            require_format(path.parent, kind, Versioned.model_validate_json(text).format, newest)
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
            raise InputError(f"the manifest {quote(path)} is damaged: {cause}") from None


class _Named(BaseModel):
    """What tells a manifest of ours from another program's."""

    format: int
    name: str = Field(pattern=f"^{_NAME}$")


def _usable(tensor: Tensor) -> Tensor:
    if len(tensor.shape) > MAX_RANK or min(tensor.shape, default=1) < 1:
        raise ValueError(f"no kernel takes {tensor.dtype} of shape {tensor.shape}")
    return tensor


class Manifest(Versioned):
    format: Literal[1, 2] = 2  # only a user's operator needs 2
    workload: str
    tensors: tuple[Annotated[Tensor, AfterValidator(_usable)], ...] = Field(
        min_length=1, max_length=MAX_TENSORS
    )
    roles: tuple[Role, ...] | None = None  # of a C function's arrays
    outputs: int = Field(1, ge=1, le=MAX_TENSORS)
    fixed: tuple[int, ...] | None = None  # the inputs that a user's operator packs
    target: Target
    threads: int = Field(ge=1, le=MAX_THREADS)
    name: str = Field(pattern=f"^{_NAME}$")  # of the .o and the .so
    layout: Layout
    # The first artifacts have neither of these.
    object_sha256: str | None = None
    needs: tuple[str, ...] | None = None  # those of the target's features that the code uses
    result: dict[str, Any]  # for people: how the kernel was found and what it measured

    @property
    def features(self) -> tuple[str, ...]:
        """What a CPU must have to run it."""
        return self.target.features if self.needs is None else self.needs


def _is_manifest(path: Path) -> _Named:
    return _Named.model_validate_json(path.read_bytes())


def require_room(folder: Path) -> None:
    """The other files are named by a hash of their code, so none of those is a user's."""
    if os.path.lexists(folder) and not folder.is_dir():
        require_ours(folder, lambda _: False)
    require_ours(folder / MANIFEST, _is_manifest)


def write_artifact(folder: Path, manifest: Manifest, binary: Binary, code: bytes) -> None:
    """Replaces the folder's kernel. The manifest goes last, so a crash leaves the old one whole."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        f"{binary.name}.o": code,
        f"{binary.name}.so": binary.library,
        **{binary.name + suffix: content for suffix, content in binary.sources},
        MANIFEST: manifest.model_dump_json(indent=1).encode(),
    }
    with locked(folder):
        require_room(folder)
        replace_files(folder, files)
        for old in folder.glob("kernel-*"):
            if re.fullmatch(rf"{_NAME}\.(o|so|cu|cubin)", old.name) and old.name not in files:
                old.unlink()


@contextmanager
def open_artifact(path: Path) -> Iterator[tuple[Manifest, Path]]:
    """Yields the manifest and the library, which no tuner replaces meanwhile."""
    folder = _find(path)
    with locked(folder, shared=True):
        with as_bad_input(f"cannot read {quote(folder / MANIFEST)}"):
            manifest = Manifest.read(folder / MANIFEST, "artifact")
        library = folder.resolve() / f"{manifest.name}.so"
        with as_bad_input(f"cannot read {quote(library)}"):
            content = library.read_bytes()
        if Binary(content, manifest.layout).name != manifest.name:
            raise InputError(f"{quote(library)} is damaged; tune again to rewrite it")
        yield manifest, library


def holds_one(path: Path) -> bool:
    try:
        return may_replace((_find(path) / MANIFEST).resolve(), _is_manifest)
    except InputError:
        return False


def _find(path: Path) -> Path:
    """The artifact at `path`, or that of the only workload in an output folder: the newest."""
    if (path / MANIFEST).is_file():
        return path
    inside = sorted(manifest.parent for manifest in path.glob(f"*/{MANIFEST}"))
    if len({re.sub(r"(-[0-9a-f]{6})\.[0-9a-f]{6}$", r"\1", folder.name) for folder in inside}) == 1:
        return max(inside, key=lambda folder: (folder / MANIFEST).stat().st_mtime_ns)
    if inside:
        names = ", ".join(folder.name for folder in inside)
        raise InputError(f"{quote(path)} holds several artifacts; load one of {names}")
    raise InputError(f"{quote(path)} is not an artifact: it has no {MANIFEST}")
