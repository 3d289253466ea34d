"""`load_trials`, and the run behind the `report` command."""

import os
from contextlib import closing
from pathlib import Path

import pandas as pd

from rlens_tvm.ir.records import ITERATION, SCORE
from rlens_tvm.store.database import Store
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.files import as_path, marked, replace_file, require_ours
from rlens_tvm.views.frames import runs_frame

_IS_REPORT = marked(b"<title>rlens_tvm: ", within=1000)


def load_trials(db: str | os.PathLike[str]) -> pd.DataFrame:
    """A row for each trial in a store, with its raw samples; docs/notebooks.md has the columns."""
    with _opened(as_path(db, "db")) as store:
        return runs_frame(store.runs())


def require_room(out: Path) -> None:
    """Only an earlier report is ever written over."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must end in .html, not {quote(out)}")
    require_ours(out, _IS_REPORT)


def write_report(db: Path, out: Path) -> None:
    require_room(out)
    with _opened(db) as store:
        held = store.runs(samples=False), store.notes(ITERATION), store.notes(SCORE)
    from rlens_tvm.views.pages import report_page  # matplotlib is slow to load

    replace_file(out, report_page(db.name, *held).encode(errors="replace"), _IS_REPORT)


def _opened(db: Path) -> closing[Store]:
    if not db.is_file():
        raise InputError(f"there is no store {quote(db)}")
    return closing(Store(db, read_only=True))
