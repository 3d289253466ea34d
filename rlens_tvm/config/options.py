"""Every option, declared and checked once for the commands and the functions alike."""

import inspect
import math
import os
import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError

from rlens_tvm.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8
from rlens_tvm.ir.spec import MAX_NUMBER
from rlens_tvm.ir.target import MAX_THREADS
from rlens_tvm.support.errors import InputError, as_bad_input, quote

T = TypeVar("T")
_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600}


def in_seconds(given: Any) -> Any:
    """A time may have a unit, as in 2m."""
    found = isinstance(given, str) and re.fullmatch(r"(\d+\.?\d*) *([a-z]+)", given.strip().lower())
    return float(found[1]) * _UNITS[found[2]] if found and found[2] in _UNITS else given


_Seconds = Annotated[float, Field(gt=0, le=1e6, allow_inf_nan=False), BeforeValidator(in_seconds)]
_Budget = Annotated[float, Field(ge=0, le=1e6, allow_inf_nan=False), BeforeValidator(in_seconds)]
_Count = Annotated[int, Field(ge=1, le=MAX_NUMBER)]
_OneOrMore = BeforeValidator(
    lambda given: [given] if isinstance(given := _target(given), str | Path) else given or []
)
_Names = Annotated[list[str], _OneOrMore]

# Which options each kind of command or function takes.
DEVICE = "target tracker key secret_file threads seed timeout wait"
SEARCH = f"{DEVICE} budget policy db winograd jobs"
MODEL = "input output shape dim precision state weights"
TUNE = f"{SEARCH} total trials schedule const out arch require_gpu fast_math {MODEL}"
EXPORT = f"{SEARCH} {MODEL}"
TRAIN = f"{DEVICE} n b e rtg dna exp_name epochs imitate one_target out db learn_from start"


def _precision(given: Any) -> str:
    meanings = {name: str(dtype) for dtype in (FLOAT32, BFLOAT16) for name in dtype.spellings}
    if (name := str(given).strip().lower()) not in meanings:
        raise PydanticCustomError("precision", "should be float32 or bfloat16")
    return meanings[name]


def _weights(given: Any) -> str | None:
    meanings = {name: str(dtype) for dtype in (FLOAT16, INT8, INT4) for name in dtype.spellings}
    if given is not None and (given := meanings.get(str(given).strip().lower())) is None:
        raise PydanticCustomError("weights", "should be float16, int8 or int4")
    return given and str(given)


def _target(given: Any) -> Any:
    """A tvm.target.Target prints itself in TVM's JSON form."""
    return str(given) if type(given).__module__.startswith("tvm.target") else given


def option(default: Any, text: str, metavar: str | None = None, flags: str = "") -> Any:
    """`flags` are its spellings on a command line, if not its name after two dashes."""
    extra: Any = {"metavar": metavar, "flags": flags}
    return Field(default, description=text, json_schema_extra=extra)


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, defer_build=True)
    default_budget: ClassVar[float] = 30.0
    needs_key: ClassVar[bool] = True

    budget: _Seconds | None = option(
        None, "Seconds for each workload or model; 30 unless --trials is given.", "SECONDS"
    )
    total: _Seconds | None = option(None, "Seconds for all the workloads together.", "SECONDS")
    trials: _Count | None = option(None, "Trials for each workload.", "N")
    policy: str | Path = option(
        "learned", "Who chooses hints: learned, stock, a baseline or a file.", "NAME"
    )
    schedule: str | None = option(None, "Keep to one schedule, such as gemm:mr=6,nv=4.", "SPEC")
    const: _Names = option(
        None, "An input of a TE operator that is fixed; repeat for more.", "NAME"
    )
    out: Path = option("rlens-out", "The folder for artifacts.", "DIR", "-o --out")
    target: Annotated[str, BeforeValidator(_target)] = option(
        "llvm", "llvm (the device's CPU), cuda, a profile, or a TVM target.", "T"
    )
    tracker: str | None = option(None, "A TVM RPC tracker; one starts here if none.", "HOST:PORT")
    key: Annotated[list[Annotated[str, Field(pattern=r"^\S{1,200}$")]], _OneOrMore] = option(
        None, "The tracker's device key; repeat for more.", "KEY", "--key"
    )
    secret_file: Path | None = option(
        None, "Holds the farm's secret; RLENS_SECRET_FILE, or else your own.", "FILE"
    )
    jobs: Annotated[int, Field(ge=1, le=MAX_THREADS)] | None = option(
        None, "Compiles at once; one for each free core by default, up to 8.", "N"
    )
    db: Path | None = option(None, "The trial store; trials.db in --out by default.", "FILE")
    threads: Annotated[int, Field(ge=1, le=MAX_THREADS)] = option(1, "Threads for the kernel.", "N")
    seed: Annotated[int, Field(ge=0, le=MAX_NUMBER)] = option(
        0, "Seeds the search and the test inputs.", "N"
    )
    timeout: _Seconds = option(60.0, "The limit on one compile or one measurement.", "SECONDS")
    wait: _Seconds = option(60.0, "How long to wait while there is no device.", "SECONDS")
    winograd: bool = option(True, "Allow Winograd's algorithm, which rounds more.")
    arch: str | None = option(None, "The GPU architecture; the GPU's own, or else sm_87.", "SM")
    require_gpu: bool = option(
        False, "With no GPU, exit 3 instead of only compiling.", flags="--require-gpu"
    )
    fast_math: bool = option(False, "Let CUDA trade accuracy for speed.", flags="--fast-math")
    input: _Names = option(None, "Start a model at this tensor.", "NAME")
    output: _Names = option(None, "End a model at this tensor.", "NAME")
    shape: _Names = option(None, "Fix the sizes of a model's input.", "NAME=1x3x8")
    dim: _Names = option(None, "The range of a size that a model names.", "NAME=LO..HI")
    precision: Annotated[str, BeforeValidator(_precision)] = option(
        "float32", "Of a float32 model's products: float32 or bfloat16.", "TYPE"
    )
    state: _Names = option(None, "Outputs that become these inputs of the next run.", "IN*=OUT*")
    weights: Annotated[str | None, BeforeValidator(_weights)] = option(
        None, "Store a float model's weights as float16, int8 or int4.", "TYPE"
    )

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
        if cls.needs_key and bool(options.tracker) != bool(options.key):
            raise InputError("--tracker and --key go together: give both, or neither")
        if options.total and options.budget is not None:
            raise InputError("give --budget for each workload or --total for all, and not both")
        return options

    @property
    def seconds(self) -> float:
        return self.budget or (math.inf if self.trials else self.default_budget)

    @property
    def store(self) -> Path:
        return self.db or self.out / "trials.db"


class TuneOptions(Options):
    budget: _Budget | None = option(
        None, "Seconds for each workload or model; 30. With 0, nothing is tuned.", "SECONDS"
    )


class ExportOptions(Options):
    default_budget = 120.0

    budget: _Budget | None = option(
        None, "For the whole model; 120. With 0, only the store is used.", "SECONDS"
    )
    db: Path | None = option(None, "The trial store; rlens-out/trials.db by default.", "FILE")
    target: _Names = option(  # type: ignore[assignment]
        "llvm", "The CPU, as for tune; repeat it for a library that picks the best.", "T"
    )

    def split(self) -> tuple[Self, list[str]]:
        """These options with one target, as everything else takes them, and all the targets."""
        targets = list(dict.fromkeys(self.target or ["llvm"]))
        return self.model_copy(update={"target": targets[0]}), targets


class DoctorOptions(Options):
    needs_key = False  # it examines every key of a tracker


class TrainingOptions(Options):
    n: Annotated[int, Field(ge=0, le=MAX_NUMBER)] = option(
        100, "Iterations in all; 0 with --from plays no episode.", flags="-n --n_iter"
    )
    b: Annotated[int, Field(ge=1, le=100_000)] = option(
        256, "Steps in a batch; two a kernel.", flags="-b --batch_size"
    )
    e: Annotated[int, Field(ge=1, le=1000)] = option(
        1, "Runs, each with the next seed.", flags="-e --n_experiments"
    )
    rtg: bool = option(False, "Credit a step only with later rewards.", flags="-rtg --reward_to_go")
    dna: bool = option(
        False, "Leave advantages unscaled.", flags="-dna --dont_normalize_advantages"
    )
    exp_name: Annotated[str, Field(pattern=r"^\w[\w .+=-]{0,99}$")] = option(
        "policy", "The run's folder in --out.", flags="--exp_name"
    )
    epochs: Annotated[int, Field(ge=1, le=1000)] = option(8, "PPO's passes over a batch.")
    imitate: bool = option(True, "Also imitate each kernel's best steps so far.")
    one_target: bool = option(
        False, "Keep the policy to the CPU that it is trained for.", flags="--one-target"
    )
    learn_from: Annotated[list[Path], _OneOrMore] = option(
        None, "Also learn from this store or measurement file.", "FILE", "--from"
    )
    start: str | Path | None = option(None, "Begin with this policy's weights.", "POLICY")

    @property
    def folders(self) -> dict[int, Path]:
        """Each experiment's, by its seed."""
        seeds = range(self.seed, self.seed + self.e)
        return {seed: self.out / self.exp_name / f"seed-{seed}" for seed in seeds}


def takes(
    model: type[Options],
    names: str,
    annotate: Callable[[FieldInfo], Any] = lambda field: field.annotation,
    **defaults: Any,
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Gives a function those options as keywords. It receives them checked, in its `options`."""
    fields = {name: field for name, field in model.model_fields.items() if name in names.split()}
    defaults = {name: field.default for name, field in fields.items()} | defaults

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> T:
            given = {name: keywords.pop(name, default) for name, default in defaults.items()}
            return function(*arguments, options=model.checked(**given), **keywords)

        signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        own = [each for name, each in signature.parameters.items() if name != "options"]
        added = [
            inspect.Parameter(name, keyword, default=defaults[name], annotation=annotate(field))
            for name, field in fields.items()
        ]
        call.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        return call

    return decorate


def prepare_folder(out: Path) -> None:
    with as_bad_input(f"cannot create --out {quote(out)}"):
        out.mkdir(parents=True, exist_ok=True)
    if not os.access(out, os.W_OK):
        raise InputError(f"cannot write to --out {quote(out)}")
