"""Progress, on stderr."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from rich.console import Console, Group
from rich.live import Live
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, track
from rich.table import Column

from rlens_tvm.farm.pool import Pool
from rlens_tvm.views.devices import activity_table

_REDRAW_SECONDS = 0.2
T = TypeVar("T")


def counted(items: Sequence[T], title: str, *, quiet: bool = False) -> Iterable[T]:
    if quiet:
        return items
    return track(items, title, auto_refresh=False, console=Console(stderr=True))


def print_iteration(figures: Mapping[str, Any]) -> None:
    line = "seed {seed}, iteration {iteration}: mean return {mean_return:+.3f}"
    print(line.format_map(figures), f"({figures['seconds']:.0f} s)", file=sys.stderr)


class RunView:
    """A bar for each key's workload, above a row for each device of those pools.

    Unless it is `animated`, it is redrawn only between trials, so as not to disturb their timing.
    """

    def __init__(self, pools: Sequence[Pool], *, quiet: bool, animated: bool) -> None:
        name, console = Column(no_wrap=True, overflow="ellipsis", ratio=1), Console(stderr=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=name),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[status]}"),
            TimeElapsedColumn(),
            console=console,
            expand=True,
        )
        self._pools, self._console, self._lock, self._drawn = pools, console, threading.Lock(), 0.0
        self._prints = not (quiet or console.is_jupyter)
        self._cell: Any = None
        self._live = Live(
            console=console,
            get_renderable=self._picture,
            auto_refresh=animated,
            redirect_stdout=False,
            transient=True,
        )
        if console.is_jupyter and not quiet:
            from IPython.display import display

            # rich's own way needs a widget extension, and leaves nothing in a saved notebook.
            self._cell = display(self._bars, display_id=True)

    @contextmanager
    def bar(self, title: str) -> Iterator[Callable[[int, float], None]]:
        """What it gives takes the trials so far, and the progress from 0 to 1."""
        with self._lock:
            number = self._bars.add_task(title, total=1, status="")
            if self._prints:
                self._live.start(refresh=True)

        def update(trials: int, progress: float) -> None:
            status = f"{trials} trials"  # and no gain, since none is confirmed yet
            self._bars.update(number, completed=progress, status=status)
            if time.monotonic() - self._drawn > _REDRAW_SECONDS or progress >= 1:
                self._drawn = time.monotonic()
                self._redraw()

        try:
            yield update
        finally:
            with self._lock:
                finished = [task for task in self._bars.tasks if task.id == number]
                self._bars.remove_task(number)
                if not self._bars.tasks:
                    self._live.stop()
                if self._prints:
                    self._console.print(self._bars.make_tasks_table(finished))

    def close(self) -> None:
        self._live.stop()
        if self._prints and self._pools:
            self._console.print(activity_table(self._pools))

    def _picture(self) -> Group:
        devices = [activity_table(self._pools)] if self._pools else []
        return Group(self._bars.get_renderable(), *devices)

    def _redraw(self) -> None:
        if self._cell:
            self._cell.update(Padding(self._picture(), 0))
        elif self._prints and self._console.is_terminal:
            self._live.refresh()
