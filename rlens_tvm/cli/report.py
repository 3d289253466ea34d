"""python -m rlens_tvm.report"""

from pathlib import Path
from typing import Annotated

from typer import Option


def report(
    db: Annotated[Path, Option(metavar="FILE", help="The store to read.")],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")],
) -> int:
    """Draw a store's study, results, searches and hot loops as one self-contained HTML page."""
    from rlens_tvm.store.report import write_report

    write_report(db, out)
    print(f"wrote {out}")
    return 0
