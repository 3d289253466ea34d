"""`load_trials`, and the run behind the `report` command."""

import os
from contextlib import closing
from pathlib import Path

import pandas as pd

from rlens_tvm.ir.records import StoredRun
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.tuning.store import Store
from rlens_tvm.views.frames import runs_frame


def load_trials(db: str | os.PathLike[str]) -> pd.DataFrame:
    """A row for each trial in a store, with its raw samples; docs/notebooks.md has the columns."""
    return runs_frame(_read(Path(db), samples=True))


def write_report(db: Path, out: Path) -> None:
    """Only a page is ever written over, so a slip in `out` cannot cost a store."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must end in .html, not {quote(out)}")
    runs = _read(db, samples=False)
    if out.exists() and out.samefile(db):
        raise InputError("--out is the store itself")
    from rlens_tvm.views.pages import report_page  # matplotlib is slow to load

    page = report_page(db.name, runs).encode(errors="replace")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(page)
    except OSError as error:
        raise InputError(f"cannot write {quote(out)}: {error.strerror}") from None


def _read(db: Path, *, samples: bool) -> list[StoredRun]:
    if not db.is_file():
        raise InputError(f"there is no store {quote(db)}")
    with closing(Store(db, read_only=True)) as store:
        return store.runs(samples=samples)
