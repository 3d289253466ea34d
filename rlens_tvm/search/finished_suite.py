"""The results of a suite under `--total`, kept whole, so that a rerun needs no farm."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path

from rlens_tvm.backends import catalog
from rlens_tvm.backends.base import TargetRequest
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.backends.llc import Llc
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import Options
from rlens_tvm.ir.records import SUITE
from rlens_tvm.ir.result import Result
from rlens_tvm.ops.workload import Operator
from rlens_tvm.runtime.artifact import open_artifact
from rlens_tvm.store.database import Store
from rlens_tvm.support.errors import InputError

_NO_MATTER = {"jobs", "wait", "timeout", "secret_file", "policy", "out", "db"}


class FinishedSuite:
    """Only specs for CPUs are kept: a file may change, and so may the GPU behind a driver."""

    def __init__(self, entries: Sequence[Entry], options: Options, kind: str, policy: str) -> None:
        self._store, self._key = options.store, None
        if (
            options.total
            and kind == "llvm"
            and all(isinstance(e.workload, Operator) for e in entries)
        ):
            with closing(Llc()) as llc:
                here = None if options.tracker else offline_target(TargetRequest(), llc).to_json()
                code = llc.llvm_version, catalog.revision(kind), policy
            settings = options.model_dump(mode="json", exclude=_NO_MATTER)
            self._key = [list(map(str, entries)), settings, str(options.out.absolute()), here, code]

    def results(self) -> list[Result]:
        """None, unless every artifact is still the one that it made."""
        if not (self._key and self._store.is_file()):
            return []
        with closing(Store(self._store, read_only=True)) as store:
            rows = store.notes(SUITE, self._key)
        results = [Result(**own) for row in rows for own in row["results"]]
        return results if all(map(_has_its_artifact, results)) else []

    def keep(self, results: Sequence[Result]) -> None:
        if self._key and all(result.status == "ok" for result in results):
            rows = [{f.name: getattr(own, f.name) for f in fields(Result)} for own in results]
            with closing(Store(self._store)) as store:
                store.note(SUITE, self._key, {"results": rows})


def _has_its_artifact(result: Result) -> bool:
    try:
        with open_artifact(Path(result.artifact or "")) as (manifest, _):
            return all(manifest.result[k] == getattr(result, k) for k in ("schedule", "hints"))
    except InputError:
        return False
