"""What the public functions return: values that show themselves in Jupyter.

pandas and matplotlib are slow to load, so each method imports what it needs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from rlens_tvm.ir import result as plain
from rlens_tvm.ir.measurement import Measurement
from rlens_tvm.ir.timing import Trial
from rlens_tvm.support.errors import InputError
from rlens_tvm.views import cells

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


def _plot_registers(loops: Mapping[str, Any]) -> "Figure":
    from rlens_tvm.views import pages, plots

    if not loops:
        raise InputError("there is no hot loop to draw: it is a GPU's, too long, or was not built")
    return plots.live_ranges(pages.read_loops(loops))


def _html(template: str, **values: Any) -> str:
    from rlens_tvm.views import pages

    return pages.render(template, **values)


class Results(list[plain.Result]):
    def to_frame(self) -> "DataFrame":
        """A row for each result."""
        from rlens_tvm.views import frames

        return frames.results_frame(self)

    def plot_gains(self) -> "Figure":
        """The speed-ups with their intervals."""
        from rlens_tvm.views import plots

        return plots.speedups(self)

    def _repr_html_(self) -> str:
        return _html("results.html", results=self)


@dataclass(frozen=True, kw_only=True)
class Result(plain.Result):
    """What tuning one workload on one kind of device gave; docs/tuning.md has the fields."""

    _history: Sequence[Trial] = field(default=(), repr=False, compare=False)

    @classmethod
    def _of(cls, result: plain.Result, trials: Sequence[Trial] = ()) -> Self:
        return cls(**vars(result), _history=tuple(trials))

    def to_frame(self) -> "DataFrame":
        """One row."""
        return Results([self]).to_frame()

    def trials_frame(self) -> "DataFrame":
        """A row for each trial of the search."""
        from rlens_tvm.views import frames

        return frames.trials_frame(self._history)

    def plot_gains(self) -> "Figure":
        """The speed-ups with their intervals."""
        return Results([self]).plot_gains()

    def plot_search(self) -> "Figure":
        """The best speed so far, and each trial's speed against its register pressure."""
        from rlens_tvm.views import pages

        if (figure := pages.search_figure(self._history, self.loops)) is None:
            raise InputError("there is no search to draw: no trial was timed")
        return figure

    def plot_registers(self) -> "Figure":
        """Live ranges and pressure along the hot loop, with stock allocation and with the hints."""
        return _plot_registers(self.loops)

    def _repr_html_(self) -> str:
        return _html("result.html", results=[self], trials=self._history)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """For IPython in a terminal."""
        pairs = zip(*cells.table([self]), strict=True)
        printer.text("\n  ".join([f"{self.workload}: {self.status}", *map(": ".join, pairs)]))


@dataclass(frozen=True, kw_only=True)
class Replay(Measurement):
    """The `Measurement` that `measure` returns."""

    loops: dict[str, Any] = field(default_factory=dict, repr=False)

    def plot_registers(self) -> "Figure":
        """Live ranges and pressure along the hot loop, with stock allocation and with the hints."""
        return _plot_registers(self.loops)

    def _repr_html_(self) -> str:
        return _html("measurement.html", measurement=self, loops=self.loops)
