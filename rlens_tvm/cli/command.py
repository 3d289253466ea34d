"""What all commands share: flags, exit statuses and one-line errors."""

import atexit
import gc
import importlib.metadata
import json
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, NamedTuple, NoReturn, Union, cast, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from rlens_tvm.config.options import Options, takes
from rlens_tvm.ir.result import Result
from rlens_tvm.support.errors import FarmError, InputError

BAD_INPUT, FARM_FAILURE, INTERRUPTED = 2, 3, 130
# A command that takes a `context` finds all its words in `context.args`, --help among them.
_AS_TYPED = {"ignore_unknown_options": True, "allow_extra_args": True, "help_option_names": []}


Commands = Mapping[str, "Callable[..., int] | Group"]


class Group(NamedTuple):
    help: str
    commands: Commands


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]


def with_flags(
    model: type[Options], names: str, **defaults: Any
) -> Callable[[Callable[..., int]], Callable[..., int]]:
    """`takes`, for a command."""
    return takes(model, names, _as_flag, **defaults)


def _as_flag(field: FieldInfo) -> Any:
    """typer needs only the plain type. The limits are checked with the other options."""
    kind, extra = field.annotation, cast(dict[str, Any], field.json_schema_extra)
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = get_args(kind)[0]
    flag = typer.Option(*extra["flags"].split(), help=field.description, metavar=extra["metavar"])
    kind = str if extra["metavar"] == "SECONDS" else kind  # it may have a unit
    return Annotated[list[str] if get_origin(kind) is list else kind, flag]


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
        if not as_json and any(result.device["arch"] or result.artifact for result in results):
            print_results(results)
    errors = dict.fromkeys(result.error for result in results if result.error)
    for error in errors:
        print_error(error)
    if any(result.status == "interrupted" for result in results):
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
            settings = _AS_TYPED if "context" in command.__annotations__ else None
            app.command(name, context_settings=settings)(command)
    return app


def run(commands: Commands, program: str, arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs the only command, or the one that the arguments name, and exits with its status."""
    if list(sys.argv[1:] if arguments is None else arguments)[:1] == ["--version"]:
        print("rlens_tvm", importlib.metadata.version("rlens_tvm"))
        sys.exit(0)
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
    except (InputError, FarmError, OSError) as error:  # the last is such as a full disk
        print_error(error)
        sys.exit(FARM_FAILURE if isinstance(error, FarmError) else BAD_INPUT)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(INTERRUPTED)
