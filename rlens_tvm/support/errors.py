"""Errors, and the wording of their messages. A candidate that fails is a value: ir/timing.py."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """The user's input cannot be used. Commands exit with status 2."""


class FarmError(RuntimeError):
    """A tracker, device or helper process failed. Commands exit with status 3."""


class WorkerError(Exception):
    """A helper process refused a request, or died. It starts again for the next one."""


class WorkerTimeout(WorkerError):
    pass


def quote(text: object) -> str:
    """User text for a one-line message: escaped, and cut if it is long."""
    shown = str(text)
    return repr(shown if len(shown) <= 120 else shown[:117] + "...")


def cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


@contextmanager
def as_bad_input(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Raises those errors, or any OSError if none is named, as an InputError with their cause."""
    try:
        yield
    except kinds or OSError as error:  # noqa: B030
        raise InputError(f"{problem}: {cause(error)}") from None


def require_format(path: object, kind: str, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(
            f"{quote(path)} is in {kind} format {found}, and this release reads up to {newest}; "
            "upgrade rlens_tvm"
        )


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: its likely spelling, or the choices."""
    import difflib  # rlens-cc loads this module for every file

    by_lower = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower()[:120], by_lower, n=1):
        return f"; did you mean {by_lower[close[0]]}?"
    return f"; choose from {', '.join(by_lower.values())}" if 0 < len(by_lower) <= 20 else ""
