"""Config files: TOML that lists programs, functions in C, C++ or LLVM IR, and specs."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from rlens_tvm.ir.dtypes import SPELLINGS, DType
from rlens_tvm.ir.spec import MAX_NUMBER, Word
from rlens_tvm.ir.tensor import MAX_RANK, MAX_TENSORS, Role
from rlens_tvm.ops.function import Argument, Function
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.program import Program
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import InputError, quote, suggest

MAX_ARGUMENTS = 32
MAX_KERNELS = 10_000


class Entry(NamedTuple):
    """A workload, and what its config file fixes for it."""

    workload: Workload
    schedule: str | None = None
    target: str | None = None
    family: str = ""
    tile: bool = False
    model: str = ""  # that it is a layer of; a model's layers share one budget
    repeats: int = 1  # in that model, or in its suite
    plain: bool = False  # as with --no-winograd


def split_programs(entries: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """The whole programs, and the rest, for a command that reports on them in another way."""
    programs = [entry for entry in entries if isinstance(entry.workload, Program)]
    return programs, [entry for entry in entries if entry not in programs]


def evenly_spaced(entries: Sequence[Entry], most: int) -> list[Entry]:
    count = min(most, len(entries))
    return [entries[number * len(entries) // count] for number in range(count)]


def _lower_keys(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    lowered = {key.strip().lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise ValueError("a key is given twice, in different letter case")
    return lowered


class _Table(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        table = _lower_keys(table)
        for key in table.keys() - cls.model_fields.keys() if isinstance(table, dict) else ():
            raise ValueError(f"unknown key {quote(key)}{suggest(key, cls.model_fields)}")
        return table


_Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


def _dtype(name: Any) -> DType:
    if str(name) not in SPELLINGS:
        raise ValueError(f"unknown dtype {quote(name)}{suggest(str(name), DType)}")
    return SPELLINGS[name]


class _Argument(_Table):
    dtype: Annotated[DType, BeforeValidator(_dtype), Word]
    shape: Annotated[
        tuple[Annotated[int, Field(ge=1, le=MAX_NUMBER)], ...],
        BeforeValidator(lambda value: [value] if isinstance(value, int) else value),
    ] = Field((), max_length=MAX_RANK)
    role: Annotated[Role, Word] | None = None
    value: int | float | None = None
    below: int = Field(0, ge=1, le=MAX_NUMBER)

    @model_validator(mode="after")
    def _is_array_or_number(self) -> Self:
        is_array = self.shape and self.role and self.value is None
        if not is_array and (self.value is None or self.shape or self.role):
            raise ValueError("give an array a shape and a role, and a number only a value")
        if self.dtype.is_float:
            if self.below:
                raise ValueError("below is for arrays of integers")
            return self
        limits = np.iinfo(self.dtype.storage)
        for number in (self.value or 0, max(0, self.below - 1)):
            if not isinstance(number, int) or not limits.min <= number <= limits.max:
                raise ValueError(f"{number} is not a value of {self.dtype}")
        return self


class _Kernel(_Table):
    src: _Text | None = None
    function: _Text | None = None
    cflags: tuple[_Text, ...] = ()
    args: list[_Argument] = Field([], max_length=MAX_ARGUMENTS)
    workload: str | None = None
    schedule: str | None = None
    target: str | None = None
    family: Annotated[str, Word] = ""
    tile: bool = False
    variants: list[dict[str, Any]] = []


class _Program(_Table):
    name: _Text
    dir: _Text
    build: _Text
    run: _Text
    files: tuple[_Text, ...] = ()
    other_run: _Text | None = None
    debian: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.+-]+$"), Word] | None = None
    target: str | None = None


class _Config(_Table):
    kernel: list[dict[str, Any]] = []
    program: list[dict[str, Any]] = Field([], max_length=MAX_KERNELS)


def parse_config(text: str, path: Path) -> list[Entry]:
    entries: list[Entry] = []
    where = quote(path)
    try:
        config = _Config.model_validate(tomllib.loads(text))
        for number, table in enumerate(config.program, 1):
            where = f"{quote(path)}, program {number}"
            entries.append(_program(_Program.model_validate(table), path.parent))
        for number, table in enumerate(config.kernel, 1):
            where = f"{quote(path)}, kernel {number}"
            for variant in _Kernel.model_validate(table).variants or [{}]:
                fields = _lower_keys(table) | {"variants": []} | _lower_keys(variant)
                entries.append(_entry(_Kernel.model_validate(fields), path.parent))
                if len(entries) > MAX_KERNELS:
                    raise InputError(f"a config file is limited to {MAX_KERNELS:,} kernels")
    except ValidationError as error:
        first = error.errors()[0]
        place = " ".join(str(p + 1 if isinstance(p, int) else p) for p in first["loc"])
        cause = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{where}{place and ', '}{place}: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: {error}") from None
    if not entries:
        raise InputError(f"{where} holds no [[kernel]] or [[program]]")
    return entries


def _program(given: _Program, folder: Path) -> Entry:
    if not os.path.isdir(own := (folder / given.dir).absolute()):
        raise InputError(f"there is no folder {quote(folder / given.dir)}")
    commands = given.build, given.run, given.files, given.other_run or ""
    return Entry(Program(given.name, str(own), *commands, given.debian or ""), target=given.target)


def _entry(kernel: _Kernel, folder: Path) -> Entry:
    workload: Workload
    if kernel.workload and not (kernel.src or kernel.function or kernel.args or kernel.cflags):
        workload = parse_workload(kernel.workload)
    elif kernel.src and kernel.function and not (kernel.workload or kernel.schedule):
        if not os.path.isfile(source := folder / kernel.src):
            raise InputError(f"there is no source file {quote(source)}")
        if sum(bool(given.shape) for given in kernel.args) >= MAX_TENSORS:
            raise InputError(f"a function is limited to {MAX_TENSORS - 1} arrays")
        arguments = tuple(
            Argument(a.dtype, a.shape, a.role or "in", a.value or 0, a.below) for a in kernel.args
        )
        workload = Function(str(source), kernel.function, kernel.cflags, arguments)
    else:
        raise InputError("give src, function and args, or else workload and perhaps schedule")
    return Entry(workload, kernel.schedule, kernel.target, kernel.family, kernel.tile)
