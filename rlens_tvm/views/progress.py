"""The progress bar, on stderr."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn, track
from rich.table import Column

T = TypeVar("T")


def counted(items: Sequence[T], title: str, *, quiet: bool = False) -> Iterable[T]:
    if quiet:
        return items
    return track(items, title, auto_refresh=False, console=Console(stderr=True))


def print_iteration(figures: Mapping[str, Any]) -> None:
    line = "seed {seed}, iteration {iteration}: mean return {mean_return:+.3f}"
    print(line.format_map(figures), f"({figures['seconds']:.0f} s)", file=sys.stderr)


class ProgressBar:
    """Redrawn only between trials: a thread that animated it would disturb the timing."""

    def __init__(self, *, quiet: bool = False) -> None:
        name = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False, table_column=name),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[status]}"),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=False,
            expand=True,
            disable=quiet,
        )
        self._task: TaskID | None = None
        self._cell: Any = None
        if self._progress.console.is_jupyter and not quiet:
            from IPython.display import display

            # rich's own way needs a widget extension, and leaves nothing in a saved notebook.
            self._progress.disable, self._cell = True, display(self._progress, display_id=True)

    def begin(self, title: str) -> None:
        self._progress.start()
        self._task = self._progress.add_task(title, total=1, status="")

    def update(self, trials: int, progress: float) -> None:
        assert self._task is not None
        status = f"{trials} trials"  # and no gain, since none is confirmed yet
        self._progress.update(self._task, completed=progress, status=status, refresh=True)
        if self._cell:
            self._cell.update(self._progress)

    def end(self) -> None:
        if self._task is not None:
            self._progress.stop()
            self._progress.remove_task(self._task)
            self._task = None
