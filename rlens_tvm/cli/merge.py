"""python -m rlens_tvm.merge"""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer


def merge(
    sources: Annotated[list[Path], typer.Argument(help="Stores to read; they stay as they are.")],
    db: Annotated[Path, typer.Option(metavar="FILE", help="The store to add to, or to create.")],
) -> int:
    """Add the trials and results of other stores to one. Merging twice adds nothing twice."""
    from rlens_tvm.store.database import Store

    with ExitStack() as stack:
        opened = {p: stack.enter_context(closing(Store(p, read_only=True))) for p in sources}
        into = stack.enter_context(closing(Store(db)))
        added = into.merge([store for path, store in opened.items() if not path.samefile(db)])
    print(f"added {added['trials']} trials and {added['results']} results to {db}")
    return 0
