"""Workloads as users give them: specs, and the files that list or define them."""

import os
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rlens_tvm.config.entries import Entry, parse_config
from rlens_tvm.ops.operators import OPERATORS, parse_workload
from rlens_tvm.ops.user_schedule import UserSchedule
from rlens_tvm.ops.work_folder import best_records
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import InputError, as_bad_input, quote
from rlens_tvm.support.files import as_path

MAX_SUITE_BYTES = 1 << 20
MAX_MODEL_BYTES = 2 << 30
Source = str | os.PathLike[str] | Workload  # which is read already from an object of TVM's


def _is_spec(source: Source) -> bool:
    """Whether to read `source` as a spec. A misspelt spec is one too, so that its error helps."""
    if not isinstance(source, str) or os.path.exists(source):
        return False
    return ":" in source or "=" in source or source.strip().lower() in OPERATORS


def _suffix(source: Source) -> str:
    return "" if isinstance(source, Workload) else Path(source).suffix.lower()


def is_model(source: Source) -> bool:
    return _suffix(source) in (".onnx", ".pt2")


def models_among(sources: Iterable[Source]) -> list[Path]:
    """The model files, each once. Asked before torch and TVM load, it refuses a bad one at once."""
    paths = list(
        dict.fromkeys(Path(s) for s in sources if not isinstance(s, Workload) and is_model(s))
    )
    for path in paths:
        if not path.is_file():
            raise InputError(f"there is no model file {quote(path)}")
        if path.stat().st_size > MAX_MODEL_BYTES:
            limit = MAX_MODEL_BYTES >> 30
            raise InputError(f"{quote(path)} is over a model's limit of {limit} GiB")
    return paths


def names_one(source: Source) -> bool:
    return (
        isinstance(source, Workload)
        or _suffix(source) == ".py"
        or (_is_spec(source) and not is_model(source))
    )


def as_sources(given: object) -> list[Source]:
    """A public function's workload or workloads, whatever it was given."""
    if given is None:
        return []
    if own := _from_tvm(given):
        return [own]
    try:
        sources = [given] if isinstance(given, str | bytes) else list(given)  # type: ignore[call-overload]
    except TypeError:
        sources = [given]
    return list(map(as_source, sources))


def _from_tvm(given: object) -> Workload | None:
    if "tvm" not in sys.modules:
        return None
    from rlens_tvm.backends.cpu.compute.prim_func import as_function, is_operator, read_compute
    from rlens_tvm.backends.cpu.user_schedule import read_schedule

    if isinstance(given, sys.modules["tvm"].s_tir.Schedule):
        with as_bad_input("cannot use the schedule", ValueError):
            return read_schedule(given)
    return read_compute(as_function(given)) if is_operator(given) else None


def as_source(given: object) -> Source:
    if own := _from_tvm(given):
        return own
    path = as_path(given, "a workload that is not a spec")
    return given if isinstance(given, str) else path


def read_entries(sources: Iterable[Source]) -> list[Entry]:
    """Every workload that `sources` name, each once and with its repeats, in order."""
    entries: list[Entry] = []
    for source in sources:
        if isinstance(source, Workload):
            entries.append(Entry(source))
        elif _is_spec(source):
            entries.append(Entry(parse_workload(str(source))))
        elif os.path.isdir(source):
            folder = Path(source)
            entries += (Entry(UserSchedule(str(folder), task=n)) for n in best_records(folder))
        elif _suffix(source) != ".py":
            entries += _read_list(Path(source))
        elif os.path.isfile(source):
            entries.append(Entry(UserSchedule(os.fspath(source))))
        else:
            raise InputError(f"there is no schedule file {quote(source)}")
    return [entry._replace(repeats=count) for entry, count in Counter(entries).items()]


def _read_list(path: Path) -> list[Entry]:
    suffix = path.suffix.lower()
    if is_model(path):
        raise InputError(f"{quote(path)} is a whole model, which only tune, bench and export take")
    if suffix in (".c", ".cc", ".cpp", ".ll", ".bc"):
        raise InputError(f"name {quote(path)} in a .toml file that describes its arguments")
    kind = "config file" if suffix == ".toml" else "suite"
    with as_bad_input(f"cannot read the {kind} {quote(path)}"), path.open("rb") as file:
        content = file.read(MAX_SUITE_BYTES + 1)
    if len(content) > MAX_SUITE_BYTES:
        raise InputError(f"{quote(path)} is over a {kind}'s limit of 1 MiB")
    try:
        lines = content.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"the {kind} {quote(path)} is not UTF-8 text; save it as UTF-8") from None
    return parse_config("\n".join(lines), path) if suffix == ".toml" else _parse_suite(lines, path)


def _parse_suite(lines: list[str], path: Path) -> list[Entry]:
    entries = []
    for number, line in enumerate(lines, start=1):
        if spec := line.partition("#")[0].strip():
            try:
                entries.append(Entry(parse_workload(spec)))
            except InputError as error:
                raise InputError(f"{quote(path)}, line {number}: {error}") from None
    if not entries:
        raise InputError(f"the suite {quote(path)} holds no workloads")
    return entries
