"""The errors that end a run. A candidate that fails is a value instead: see ir/timing.py."""

from collections.abc import Iterable


class InputError(ValueError):
    """The user's input cannot be used. Commands exit with status 2."""


class FarmError(RuntimeError):
    """A tracker, device or helper process failed. Commands exit with status 3."""


def quote(text: object) -> str:
    """User text for a one-line message: escaped, and cut if it is long."""
    shown = str(text)
    return repr(shown if len(shown) <= 120 else shown[:117] + "...")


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
