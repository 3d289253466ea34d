"""Measurement files: features and times, from which a policy learns. See docs/formats.md.

They hold no code, so those of many runs and CPUs can be shared, and add up.
"""

import hashlib
import lzma
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from rlens_tvm.ir.report import Core, Counts
from rlens_tvm.policy.actions import GROUP_CHOICES, SWITCH_CHOICES
from rlens_tvm.policy.observation import FUNCTION_FEATURES, GROUP_FEATURES, MAX_GROUPS
from rlens_tvm.support.errors import InputError, quote, require_format
from rlens_tvm.support.files import locked, replace_files, require_ours

FORMAT = 1
SUFFIX = ".json.xz"
MAX_BYTES = 1 << 30  # unpacked
_Gain = Annotated[float, Field(ge=-20, le=20)]  # the log of a speed-up


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Sight(_Record):
    """What the policy saw of a function under some switches. Each list has a row for each group."""

    switches: list[int]
    function: list[float]
    groups: list[list[float]]
    legal: list[list[int]]


class HintTrial(_Record):
    sight: int
    hints: list[list[int]]  # by group; none if it had only switches
    counts: Counts
    gain: _Gain


class KernelRecord(_Record):
    name: str
    family: str
    cpu: str
    core: Core
    stock: Counts
    hot_spills: int
    legal_switches: list[int]
    sights: list[Sight]  # the first has no switches
    trials: list[HintTrial] = Field(min_length=1)

    @model_validator(mode="after")
    def _fits_the_policy(self) -> Self:
        """Raises ValueError, as NumPy's reshape does."""
        for sight in self.sights:
            np.reshape(sight.function, FUNCTION_FEATURES)
            np.reshape(sight.groups, (count := min(len(sight.legal), MAX_GROUPS), GROUP_FEATURES))
            _require_below(sight.switches, SWITCH_CHOICES)
            _require_below(np.reshape(sight.legal, (count, len(GROUP_CHOICES))) - 1, GROUP_CHOICES)
        _require_below(np.subtract(self.legal_switches, 1), SWITCH_CHOICES)
        _require_below([trial.sight for trial in self.trials], len(self.sights))
        for trial in (trial for trial in self.trials if trial.hints):
            _require_below(trial.hints, self.sights[trial.sight].legal)
        return self


def _require_below(numbers: ArrayLike, limits: ArrayLike) -> None:
    if not (np.greater_equal(numbers, 0) & np.less(numbers, limits)).all():
        raise ValueError("a choice is out of range")


class MoveTrial(_Record):
    """One change to a program, timed against the build without it."""

    kind: str = Field(pattern=r"^\S")
    counted: bool
    functions: int  # that it changed; 0 for whole files
    share: float = Field(ge=0, le=2)
    size: int = Field(default=0, ge=0)
    trips: float = Field(default=0.0, ge=0)
    function: Counts | None = None  # of one call, if it changed one function that is not inlined
    before: Counts | None = None  # of the whole run; with no counts, of that one call
    after: Counts | None = None
    tie: bool = False
    gain: _Gain = 0.0
    error: float = 0.0


class ProgramRecord(_Record):
    name: str
    cpu: str
    core: Core
    trials: list[MoveTrial]


class Measurements(_Record):
    format: int = FORMAT
    kernels: list[KernelRecord] = []
    programs: list[ProgramRecord] = []

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:12]

    def add_to(self, path: Path) -> None:
        """The file keeps every record of its own that these do not go on from."""
        gains = defaultdict[tuple[str, str], set[float]](set)
        for kernel in self.kernels:
            gains[kernel.name, kernel.cpu] |= {trial.gain for trial in kernel.trials}
        with locked(path.parent):
            require_ours(path, read_measurements)
            old = read_own(path)
            kept = [k for k in old.kernels if {t.gain for t in k.trials} - gains[k.name, k.cpu]]
            whole = joined([Measurements(kernels=kept, programs=old.programs), self])
            replace_files(path.parent, {path.name: lzma.compress(whole.model_dump_json().encode())})


def joined(parts: Iterable[Measurements]) -> Measurements:
    """A record that is in two of them counts once."""
    kernels, programs = dict[str, KernelRecord](), dict[str, ProgramRecord]()
    for part in parts:
        kernels |= {record.model_dump_json(): record for record in part.kernels}
        programs |= {record.model_dump_json(): record for record in part.programs}
    return Measurements(kernels=[*kernels.values()], programs=[*programs.values()])


def rounded(counts: Counts) -> Counts:
    return Counts(*(float(f"{count:.5g}") for count in counts))


def read_own(path: Path) -> Measurements:
    """A run's own file, which may have nothing yet."""
    return read_measurements(path) if path.exists() and path.stat().st_size else Measurements()


def read_measurements(path: Path) -> Measurements:
    try:
        with lzma.open(path) as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{quote(path)} unpacks to over the limit of 1 GiB")
        require_format(path, "measurement", _Header.model_validate_json(content).format, FORMAT)
        return Measurements.model_validate_json(content)
    except OSError as error:
        raise InputError(f"cannot read {quote(path)}: {error.strerror}") from None
    except (lzma.LZMAError, EOFError, ValidationError):
        raise InputError(f"{quote(path)} is damaged, or is not from `train`") from None


class _Header(_Record):
    format: int
