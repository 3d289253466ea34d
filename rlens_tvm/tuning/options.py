"""The settings of a tuning run, checked once for the command and the function alike."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rlens_tvm.ir.spec import MAX_NUMBER
from rlens_tvm.ir.target import MAX_THREADS
from rlens_tvm.support.errors import InputError, quote

DEFAULT_BUDGET = 30.0
_Seconds = Annotated[float, Field(gt=0, le=1e6, allow_inf_nan=False)]
_Count = Annotated[int, Field(ge=1, le=MAX_NUMBER)]
_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])
_Names = Annotated[list[str], _OneOrMore]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    budget: _Seconds | None = None
    trials: _Count | None = None
    policy: str | Path = "learned"
    schedule: str | None = None
    out: Path = Path("rlens-out")
    target: str = "llvm"
    tracker: str | None = None
    key: Annotated[list[Annotated[str, Field(pattern=r"^\S{1,200}$")]], _OneOrMore] = []
    db: Path | None = None
    threads: Annotated[int, Field(ge=1, le=MAX_THREADS)] = 1
    seed: Annotated[int, Field(ge=0, le=MAX_NUMBER)] = 0
    timeout: _Seconds = 60.0
    wait: _Seconds = 60.0
    winograd: bool = True
    arch: str | None = None
    require_gpu: bool = False
    fast_math: bool = False
    input: _Names = []
    output: _Names = []
    shape: _Names = []

    @classmethod
    def checked(cls, **given: Any) -> Self:
        try:
            options = cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].removeprefix("Input ").removeprefix("String ")
            name = str(first["loc"][0])
            flag = f"-{name}" if len(name) == 1 else f"--{name}"
            raise InputError(f"{flag} {problem}, not {quote(first['input'])}") from None
        if bool(options.tracker) != bool(options.key):
            raise InputError("--tracker and --key go together: give both, or neither")
        return options

    @property
    def seconds(self) -> float:
        return self.budget or (math.inf if self.trials else DEFAULT_BUDGET)

    @property
    def store(self) -> Path:
        return self.db or self.out / "trials.db"


class ModelOptions(Options):
    budget: Annotated[float, Field(ge=0, le=1e6, allow_inf_nan=False)] | None = None


class TrainingOptions(Options):
    n: _Count
    b: Annotated[int, Field(ge=1, le=100_000)]
    e: Annotated[int, Field(ge=1, le=1000)]
    rtg: bool
    dna: bool
    exp_name: Annotated[str, Field(pattern=r"^\w[\w .+=-]{0,99}$")]
    epochs: Annotated[int, Field(ge=1, le=1000)]
    imitate: bool
    one_target: bool

    @property
    def folders(self) -> dict[int, Path]:
        """Each experiment's, by its seed."""
        seeds = range(self.seed, self.seed + self.e)
        return {seed: self.out / self.exp_name / f"seed-{seed}" for seed in seeds}


def prepare_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create --out {quote(out)}: {error.strerror}") from None
    if not os.access(out, os.W_OK):
        raise InputError(f"cannot write to --out {quote(out)}")
