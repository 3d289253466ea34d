"""The hints file that `tune` writes and rlens-cc reads. docs/programs.md describes it."""

import tomllib
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple, Self

from rlens_tvm.support.errors import InputError, quote, require_format, suggest

FORMAT = 1
MAX_BYTES = 16 << 20
Table = Mapping[str, Any]
_OWN_BACK_END: Table = {"switches": {}, "regalloc": [], "optimized": "", "align_loops": 0}


class FunctionHints(NamedTuple):
    """But for the spelling of `counts`, these are rlens-llc's `sources`."""

    file: str  # the source's name, without its folder
    name: str
    hash: str
    skip: Sequence[str] = []
    calls: Sequence[Table] = []
    targets: Sequence[Table] = []
    loops: Sequence[Table] = []
    vector_bits: int = 0
    align_loops: int = 0
    switches: Table = {}  # noqa: RUF012
    optimized: str = ""
    regalloc: Sequence[Table] = []
    counts: str = ""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.file, self.name, self.hash

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}


class ProgramHints(NamedTuple):
    """The empty value is stock LLVM."""

    hot_count: int = 0
    align_branches: bool = False
    function: Sequence[FunctionHints] = []
    options: Table = {}  # noqa: RUF012

    def request_for(self, file: str, held: Container[tuple[str, str]] = ()) -> dict[str, Any]:
        """What to tell rlens-llc when it compiles a source of that name.

        A link-time build also has those functions of other sources in it, to inline.
        """
        sources = [
            (each if each.file == file else each._replace(**_OWN_BACK_END)).to_json()
            for each in self.function
            if each.file == file or (each.file, each.name) in held
        ]
        for source in sources:
            source["counts"] = [int(count) for count in source.get("counts", "").split()]
        whole = {"hot_count": self.hot_count, "align_branches": self.align_branches}
        return {"sources": sources, "options": self.options, **whole} if sources else {}

    def replacing(self, changed: FunctionHints) -> Self:
        return self._replace(
            function=[changed if f.key == changed.key else f for f in self.function]
        )

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "function": [each.to_json() for each in self.function]}

    @classmethod
    def from_json(cls, data: Table) -> Self:
        whole = _checked(data, cls._field_defaults)
        examples = dict.fromkeys(FunctionHints._fields, "") | FunctionHints._field_defaults
        functions = [_checked(each, examples) for each in whole.pop("function", ())]
        for number, each in enumerate(functions, 1):
            if missing := [name for name in ("file", "name", "hash") if not each.get(name)]:
                raise ValueError(f"function {number} has no {missing[0]}")
            if not all(count.isdecimal() for count in each.get("counts", "").split()):
                raise ValueError(f"the counts of {quote(each['name'])} are not all numbers")
        return cls(**whole, function=[FunctionHints(**each) for each in functions])


def _checked(table: Any, examples: Table) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError(f"{quote(table)} is not a table")
    for key, value in table.items():
        if key not in examples:
            raise ValueError(f"unknown key {quote(key)}{suggest(key, examples)}")
        if type(value) is not type(examples[key]):
            raise ValueError(f"{key} cannot be {quote(value)}")
    return dict(table)


def _lower_keys(value: Any) -> Any:
    if isinstance(value, dict):  # LLVM's own names for its switches have capitals
        return {
            k.lower(): v if k.lower() == "switches" else _lower_keys(v) for k, v in value.items()
        }
    return list(map(_lower_keys, value)) if isinstance(value, list) else value


def read_hints(path: str) -> ProgramHints:
    name = f"the hints file {quote(path)}"
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        remedy = "" if path.startswith("/") else "; builds change folder, so give its full path"
        raise InputError(f"cannot read {name}: {error.strerror}{remedy}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        data = _lower_keys(tomllib.loads(content.decode("utf-8-sig")))
        if not isinstance(version := data.pop("format", None), int):
            raise ValueError("it has no line `format = 1`")
        require_format(path, "hints", version, FORMAT)
        return ProgramHints.from_json(data)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is damaged: {error}") from None


def format_hints(hints: ProgramHints, heading: Sequence[str]) -> str:
    import tomli_w  # rlens-cc only reads

    # A comment may hold no line break, nor any other control character.
    comments = "".join(f"# {x if x.isprintable() else repr(x)[1:-1]}\n" for x in heading)
    whole = {key: value for key, value in hints.to_json().items() if value}
    return f"{comments}\n{tomli_w.dumps({'format': FORMAT, **whole})}"
