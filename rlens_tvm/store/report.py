"""`load_trials`, and the run behind the `report` command."""

import os
from contextlib import closing
from pathlib import Path

import pandas as pd

from rlens_tvm.ir.records import StoredRun
from rlens_tvm.store.database import Store
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.files import as_path, marked, replace_file, require_ours
from rlens_tvm.views.frames import runs_frame

_IS_REPORT = marked(b"<title>rlens_tvm: ", within=1000)


def load_trials(db: str | os.PathLike[str]) -> pd.DataFrame:
    """A row for each trial in a store, with its raw samples; docs/notebooks.md has the columns."""
    return runs_frame(_read(as_path(db, "db"), samples=True))


def write_report(db: Path, out: Path) -> None:
    """Only an earlier report is ever written over."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must end in .html, not {quote(out)}")
    require_ours(out, _IS_REPORT)
    runs = _read(db, samples=False)
    from rlens_tvm.views.pages import report_page  # matplotlib is slow to load

    replace_file(out, report_page(db.name, runs).encode(errors="replace"), _IS_REPORT)


def _read(db: Path, *, samples: bool) -> list[StoredRun]:
    if not db.is_file():
        raise InputError(f"there is no store {quote(db)}")
    with closing(Store(db, read_only=True)) as store:
        return store.runs(samples=samples)
