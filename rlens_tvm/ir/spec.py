"""The `kind:key=value,...` notation that workloads and schedules share."""

import re
from collections.abc import Callable, Collection, Mapping

from pydantic import BeforeValidator

from rlens_tvm.support.errors import InputError, quote, suggest

Pair = tuple[int, int]
MAX_LENGTH = 1000
MAX_NUMBER = 2**31 - 1
Word = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def split_spec(
    text: str, what: str, keys_by_kind: Mapping[str, Collection[str]]
) -> tuple[str, dict[str, str]]:
    """A spec's kind and its fields, under the spelling of their keys that `keys_by_kind` has."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"a {what} is limited to {MAX_LENGTH} characters: {quote(text)}")
    kind, _, rest = (part.strip() for part in text.lower().partition(":"))
    if kind not in keys_by_kind:
        raise InputError(f"unknown {what} {quote(kind)}{suggest(kind, keys_by_kind)}")
    spellings = {key.lower(): key for key in keys_by_kind[kind]}
    fields: dict[str, str] = {}
    for item in filter(str.strip, rest.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise InputError(f"expected key=value in {kind}, not {quote(key)}")
        if key not in spellings:
            raise InputError(f"{kind} has no key {quote(key)}{suggest(key, spellings.values())}")
        if spellings[key] in fields:
            raise InputError(f"{spellings[key]} is given twice")
        fields[spellings[key]] = value
    return kind, fields


def whole_number(key: str, text: str, low: int = 1, high: int = MAX_NUMBER) -> int:
    if not re.fullmatch(r"[+-]?[0-9]+", text) or not low <= int(text) <= high:
        raise InputError(f"{key} must be a whole number from {low} to {high}, not {quote(text)}")
    return int(text)


def pair(key: str, text: str, low: int = 1) -> Pair:
    parts = text.replace("×", "x").split("x", maxsplit=1)
    return whole_number(key, parts[0].strip(), low), whole_number(key, parts[-1].strip(), low)


def choice(meanings: Mapping[str, object]) -> Callable[[str, str], object]:
    def read(key: str, text: str) -> object:
        if text not in meanings:
            raise InputError(f"{key} cannot be {quote(text)}; choose from {', '.join(meanings)}")
        return meanings[text]

    return read


flag = choice({"0": False, "1": True, "false": False, "true": True})
