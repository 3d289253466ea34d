"""Measurement files: features and times, from which a policy learns. See docs/formats.md.

They hold no code, so those of many runs and CPUs can be shared, and add up.
"""

import hashlib
import lzma
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import from_json, to_json

from rlens_tvm.ir.report import Core, Counts
from rlens_tvm.policy.actions import GROUP_CHOICES, SWITCH_CHOICES
from rlens_tvm.policy.names import (
    CURRENT,
    UNNAMED,
    Actions,
    Names,
    Place,
    rearranged,
    shared_choices,
)
from rlens_tvm.policy.observation import FUNCTION_FEATURES, GROUP_FEATURES, MAX_GROUPS
from rlens_tvm.support.errors import InputError, quote, require_format
from rlens_tvm.support.files import locked, replace_files, require_ours

FORMAT = 2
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
            count = min(len(sight.legal), MAX_GROUPS)
            np.reshape(sight.function, len(FUNCTION_FEATURES))
            np.reshape(sight.groups, (count, len(GROUP_FEATURES)))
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


class Measurements(_Record):
    """In this release's actions and features."""

    kernels: list[KernelRecord] = []
    programs: list[Any] = []  # surveys in format 1, which are kept and teach nothing

    @property
    def fingerprint(self) -> str:
        """That of format 1, by which a stopped run knows its earlier measurements."""
        return hashlib.sha256(self._to_json(format=1)).hexdigest()[:12]

    def add_to(self, path: Path) -> None:
        """The file keeps every record of its own that these do not go on from."""
        gains = defaultdict[tuple[str, str], set[float]](set)
        for kernel in self.kernels:
            gains[kernel.name, kernel.cpu] |= {trial.gain for trial in kernel.trials}
        with locked(path.parent):
            require_ours(path, read_own)
            old = read_own(path)
            kept = [k for k in old.kernels if {t.gain for t in k.trials} - gains[k.name, k.cpu]]
            whole = joined([Measurements(kernels=kept, programs=old.programs), self])
            content = whole._to_json(format=FORMAT, names=CURRENT._asdict())
            replace_files(path.parent, {path.name: lzma.compress(content)})

    def _to_json(self, **header: Any) -> bytes:
        return to_json(header | dict(self))


def joined(parts: Iterable[Measurements]) -> Measurements:
    """A record that is in two of them counts once."""
    kernels, programs = dict[str, KernelRecord](), dict[str, Any]()
    for part in parts:
        kernels |= {record.model_dump_json(): record for record in part.kernels}
        programs |= {str(record): record for record in part.programs}
    return Measurements(kernels=[*kernels.values()], programs=[*programs.values()])


def read_own(path: Path) -> Measurements:
    """A run's own file, which may have nothing yet, and must lose nothing when written again."""
    is_there = path.exists() and path.stat().st_size
    return read_measurements(path, whole=True) if is_there else Measurements()


def read_measurements(path: Path, *, whole: bool = False) -> Measurements:
    try:
        with lzma.open(path) as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{quote(path)} unpacks to over the limit of 1 GiB")
        data = from_json(content)
        require_format(path, "measurement", data["format"], FORMAT)
        names = Names.from_json(data["names"]) if data["format"] > 1 else UNNAMED
        if whole and not names.spelled <= CURRENT.spelled:
            raise InputError(f"{quote(path)} has actions or features that this release lacks")
        if not names.is_same(CURRENT):
            records = (_converted(record, names) for record in data.get("kernels", []))
            data["kernels"] = [record for record in records if record["trials"]]
        return Measurements.model_validate(data)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {quote(path)}: {error.strerror}") from None
    except (lzma.LZMAError, EOFError, LookupError, TypeError, ValueError):
        raise InputError(f"{quote(path)} is damaged, or is not from `train`") from None


def _converted(record: Any, names: Names) -> Any:
    """From a file's names to ours. A new feature was 0, and a new choice was not legal.

    A feature that we lack is left out, and so is a trial that made a choice that we lack.
    """
    switches = _Renumbering(names.switches, CURRENT.switches)
    hints = _Renumbering(names.hints, CURRENT.hints)
    sights = dict(enumerate(record["sights"]))
    record["trials"] = [
        trial
        for trial in record["trials"]
        if switches.has(sights[trial["sight"]]["switches"]) and all(map(hints.has, trial["hints"]))
    ]
    record["stock"] = rearranged(record["stock"], names.counts, CURRENT.counts).tolist()
    record["legal_switches"] = switches.legal(record["legal_switches"])
    for trial in record["trials"]:
        trial["counts"] = rearranged(trial["counts"], names.counts, CURRENT.counts).tolist()
        trial["hints"] = [hints.chosen(row) for row in trial["hints"]]
    for sight in sights.values():
        sight["switches"] = switches.chosen(sight["switches"])
        sight["legal"] = [hints.legal(row) for row in sight["legal"]]
        sight["function"] = rearranged(sight["function"], names.function, CURRENT.function).tolist()
        groups = (rearranged(row, names.group, CURRENT.group) for row in sight["groups"])
        sight["groups"] = [row.tolist() for row in groups]
    return record


class _Renumbering:
    """Of a file's rows, which have a number for each of its actions."""

    def __init__(self, theirs: Actions, ours: Actions) -> None:
        self._places, self._actions = dict(shared_choices(theirs, ours)), len(ours)

    def has(self, row: list[int]) -> bool:
        return all(place in self._places for place in enumerate(row) if place[1])

    def chosen(self, row: list[int]) -> list[int]:
        return self._highest(enumerate(row))

    def legal(self, row: list[int]) -> list[int]:
        places = (place for place in self._places if place[1] < row[place[0]])
        return [choice + 1 for choice in self._highest(places)]

    def _highest(self, places: Iterable[Place]) -> list[int]:
        ours = dict(sorted(self._places[place] for place in places if place in self._places))
        return [ours.get(action, 0) for action in range(self._actions)]
