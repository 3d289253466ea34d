"""What all commands share: flags, exit statuses and one-line errors."""

import atexit
import gc
import json
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NoReturn

import typer

from rlens_tvm.ir.result import Result
from rlens_tvm.support.errors import FarmError, InputError

BAD_INPUT, FARM_FAILURE, INTERRUPTED = 2, 3, 130
_RAW: set[Callable[..., int]] = set()
_AS_TYPED = {"ignore_unknown_options": True, "allow_extra_args": True, "help_option_names": []}


Commands = Mapping[str, "Callable[..., int] | Group"]


class Group(NamedTuple):
    help: str
    commands: Commands


def _flag(text: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar)


Budget = Annotated[
    float | None,
    _flag("Seconds for each workload or model; 30 unless --trials is given.", "SECONDS"),
]
Trials = Annotated[int | None, _flag("Stop each workload after this many trials.", "N")]
Policy = Annotated[str, _flag("Who chooses hints: learned, stock, a baseline or a file.", "NAME")]
Schedule = Annotated[str | None, _flag("Keep to one schedule, such as gemm:mr=6,nv=4.", "SPEC")]
Out = Annotated[Path, _flag("The folder for artifacts.", "DIR")]
Target = Annotated[str, _flag("llvm (the device's CPU), cuda, a profile, or a TVM target.", "T")]
Tracker = Annotated[str | None, _flag("A TVM RPC tracker; one starts here if none.", "HOST:PORT")]
Keys = Annotated[
    list[str] | None, _flag("The tracker's device key; repeat for more.", "KEY", "--key")
]
Db = Annotated[Path | None, _flag("The trial store; trials.db in --out by default.", "FILE")]
Threads = Annotated[int, _flag("Threads for the kernel.", "N")]
Seed = Annotated[int, _flag("Seeds the search and the test inputs.", "N")]
Timeout = Annotated[float, _flag("The limit on one compile or one measurement.", "SECONDS")]
Wait = Annotated[float, _flag("How long to wait while there is no device.", "SECONDS")]
Winograd = Annotated[bool, typer.Option(help="Let 3x3 convolutions use Winograd's algorithm.")]
Arch = Annotated[str | None, _flag("The GPU architecture; the GPU's own, or else sm_87.", "SM")]
FastMath = Annotated[bool, typer.Option("--fast-math", help="Let CUDA trade accuracy for speed.")]
Inputs = Annotated[list[str] | None, _flag("Start a model at this tensor.", "NAME", "--input")]
Outputs = Annotated[list[str] | None, _flag("End a model at this tensor.", "NAME", "--output")]
Shapes = Annotated[
    list[str] | None, _flag("Fix the sizes of a model's input.", "NAME=1x3x8", "--shape")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]


def reads_its_own_flags(command: Callable[..., int]) -> Callable[..., int]:
    """Gives the command all its words in `context.args`, --help among them."""
    _RAW.add(command)
    return command


def print_json(row: Mapping[str, Any]) -> None:
    print(json.dumps(row), flush=True)


def print_error(message: object) -> None:
    print("error:", *str(message).split(), file=sys.stderr)


def show_results(coming: Iterable[Result], as_json: bool) -> int:
    """Prints results, those before an error or Ctrl-C too, and gives the exit status."""
    from rlens_tvm.views.tables import print_results

    results = []
    try:
        for result in coming:
            results.append(result)
            if as_json:
                print_json(result.to_json())
    finally:
        if not as_json and any(result.device["arch"] for result in results):
            print_results(results)
    errors = dict.fromkeys(result.error for result in results if result.error)
    for error in errors:
        print_error(error)
    if results[-1].status == "interrupted":
        return INTERRUPTED
    return FARM_FAILURE if errors else 0


def _group(commands: Commands) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, command in commands.items():
        if isinstance(command, Group):
            app.add_typer(_group(command.commands), name=name, help=command.help)
        else:
            app.command(name, context_settings=_AS_TYPED if command in _RAW else None)(command)
    return app


def run(commands: Commands, program: str, arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs the only command, or the one that the arguments name, and exits with its status."""
    app = _group(commands)
    atexit.register(gc.freeze)  # collecting torch's modules would add a second
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A job scheduler's SIGTERM deserves the same orderly stop as Ctrl-C.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        sys.exit(typer.main.get_command(app).main(arguments, program, standalone_mode=False))
    except typer.TyperException as error:
        print_error(error.format_message())
        sys.exit(BAD_INPUT)
    except (InputError, FarmError) as error:
        print_error(error)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FARM_FAILURE)
    except OSError as error:  # such as a full disk, wherever it is met
        print_error(error)
        sys.exit(BAD_INPUT)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(INTERRUPTED)
