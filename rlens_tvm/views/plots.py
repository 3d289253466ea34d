"""The figures of notebooks and reports. None touches pyplot or the user's settings."""

import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.figure
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from rlens_tvm.ir.loop_code import LoopCode, is_slot
from rlens_tvm.ir.result import Result, gains
from rlens_tvm.ir.timing import Trial, over_default

BLUE, PALE, RED, PINK = "#2b6cb0", "#9dbfe0", "#c53030", "#f0b4b4"
AMBER, PURPLE, GREY = "#dd8a0b", "#6b46c1", "#66707a"
_STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.parse_math": False,  # a dollar in a name is a dollar
    "svg.fonttype": "none",
    "svg.hashsalt": "rlens",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "legend.frameon": False,
}
_MARKS = {"spill": ("v", RED), "reload": ("^", AMBER), "copy": ("o", PURPLE)}
_GAINS = {
    "schedule": ("schedule, over the default one", BLUE),
    "hints": ("hints, over stock LLVM", AMBER),
    "library": ("over the fastest library", GREY),
}
_WIDTH = 10.5  # inches
_LABELLED_ROWS = 48
_DRAWN_POINTS = 1000  # more become one picture, in place of an element each


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has fonts of its own
        yield


class Figure(matplotlib.figure.Figure):
    """It shows itself in a notebook whether or not pyplot is in use."""

    def _repr_svg_(self) -> str:
        with styled():
            self.savefig(text := io.StringIO(), format="svg", metadata={"Date": None})
        return text.getvalue()


def _figure(height: float) -> Figure:
    """With fixed margins: matplotlib would draw it twice more to find its own."""
    figure = Figure(figsize=(_WIDTH, height))
    sides = {"left": 0.06, "right": 0.99, "bottom": 0.8 / height, "top": 1 - 0.3 / height}
    figure.subplots_adjust(**sides, wspace=0.13, hspace=0.05)
    return figure


def _legend(figure: Figure) -> None:
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    handles = {label: handle for pair in pairs for handle, label in pair}
    figure.legend(
        handles.values(),
        handles,
        loc="outside lower center" if figure.get_layout_engine() else "lower center",
        ncols=len(handles),
    )


@styled()
def live_ranges(loops: Mapping[str, LoopCode]) -> Figure:
    """For each loop: a row for each register and spill slot, and the pressure under them."""
    rows = max(len({r.place for r in loop.ranges()}) for loop in loops.values())
    height = 0.6 + 0.115 * min(rows, _LABELLED_ROWS)
    figure = _figure(height + 2.1)
    grid = figure.subplots(2, len(loops), sharex="col", squeeze=False, height_ratios=[height, 1.2])
    peak = max(max(np.add(*loop.pressure()).max(), loop.limit) for loop in loops.values())
    for (name, loop), above, below in zip(loops.items(), *grid, strict=True):
        counts = (loop.count(kind) for kind in _MARKS)
        above.set_title("{}: {} spills, {} reloads, {} copies".format(name, *counts))
        _draw_ranges(above, loop, rows)
        _draw_pressure(below, loop, peak)
    _legend(figure)
    return figure


def _draw_ranges(axes: Axes, loop: LoopCode, rows: int) -> None:
    def natural(place: str) -> tuple[bool, int, str]:
        return is_slot(place), int(re.sub(r"\D", "", place) or -1), place

    ranges = loop.ranges()
    places = sorted({r.place for r in ranges}, key=natural)
    row = {place: number for number, place in enumerate(places)}
    for colour, on_stack in ((PALE, False), (PINK, True)):
        own = [r for r in ranges if is_slot(r.place) == on_stack]
        heights, starts = [row[r.place] for r in own], [r.start for r in own]
        ends = [max(r.end - 0.15, r.start + 0.3) for r in own]
        axes.hlines(heights, starts, ends, colour, lw=min(5, 5 * _LABELLED_ROWS / max(rows, 1)))
    for kind, (marker, colour) in _MARKS.items():
        points = [
            (number, row[place])
            for number, line in enumerate(loop.lines)
            for place in (line.reads if kind == "reload" else line.writes)
            if kind in line.kinds and is_slot(place) != (kind == "copy")
        ]
        if points:
            axes.plot(*zip(*points, strict=True), marker, color=colour, ms=4, mew=0, label=kind)
    step = 1 + len(places) // (_LABELLED_ROWS + 1)
    names = ["stack" if is_slot(place) else place for place in places[::step]]
    axes.set_yticks(range(0, len(places), step), names, fontsize=7)
    axes.set_ylim(rows, -1)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _draw_pressure(axes: Axes, loop: LoopCode, peak: int) -> None:
    held, spilled = loop.pressure()
    edges = np.arange(len(held) + 1)
    axes.stairs(held, edges, fill=True, color=PALE, label="live in a register")
    if any(spilled):
        stack: dict[str, Any] = {"baseline": held, "color": PINK, "label": "live on the stack"}
        axes.stairs(np.add(held, spilled), edges, fill=True, **stack)
    axes.axhline(loop.limit, color="black", lw=0.8, ls="--", label=f"{loop.limit} registers")
    axes.set(xlim=(-1, len(held)), ylim=(0, 1.1 * peak + 1), ylabel=f"{loop.bank} values")
    axes.set_xlabel("instruction in the hot loop")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


@styled()
def search(trials: Sequence[Trial], limit: int | None) -> Figure:
    """The best so far, and speed against pressure. `limit` is the number of registers."""
    figure, speeds = _figure(3.1), np.array(over_default(trials), float)
    course, cliff = figure.subplots(1, 2, sharey=True)
    numbers, hinted = np.arange(1, len(trials) + 1), np.array([bool(t.hints) for t in trials])
    pressure = np.array([(t.registers and t.registers.hot_pressure) or None for t in trials], float)
    spilling = np.array([bool(t.registers and t.registers.hot_spills) for t in trials])
    for label, marker, colour, own in (
        ("schedule that fits", "o", BLUE, ~hinted & ~spilling),
        ("schedule that spills", "o", RED, ~hinted & spilling),
        ("with hints", "D", AMBER, hinted),
    ):
        for axes, across in ((course, numbers), (cliff, pressure)) if own.any() else ():
            look: dict[str, Any] = {"ms": 4, "mew": 0, "alpha": 0.7, "zorder": 2 + (marker == "o")}
            look["rasterized"] = len(trials) > _DRAWN_POINTS
            axes.plot(across[own], speeds[own], marker, color=colour, label=label, **look)
    best = np.fmax.accumulate(speeds)
    course.step(numbers, best, where="post", color="black", lw=1, label="best so far")
    course.set(title="Best so far", xlabel="trial", ylabel="speed over the default schedule")
    cliff.set(title="Speed against pressure", xlabel="peak demand for registers in the hot loop")
    if limit:
        cliff.axvline(limit, color="black", lw=0.8, ls="--", label=f"{limit} registers")
    for axes in (course, cliff):
        axes.axhline(1, color=GREY, lw=0.5)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(figure)
    return figure


@styled()
def speedups(results: Sequence[Result]) -> Figure:
    """Each result's speed-ups with their 95% intervals. Untimed results keep an empty row."""
    figure = Figure(figsize=(_WIDTH, 1.1 + 0.42 * len(results)), layout="constrained")
    axes = figure.subplots()
    for offset, (name, (label, colour)) in zip((-0.24, 0, 0.24), _GAINS.items(), strict=True):
        for number, result in enumerate(results):
            ratio, interval = gains(result)[name]
            if ratio:
                axes.plot(interval or (ratio, ratio), [number + offset] * 2, color=colour, lw=2)
                axes.plot(ratio, number + offset, "o", color=colour, ms=4, label=label)
    names = [f"{shortened(r.workload)} ({number})" for number, r in enumerate(results, start=1)]
    axes.set_yticks(range(len(results)), names, fontsize=8)
    axes.set(ylim=(len(results) - 0.5, -0.5), xlabel="speed-up, with its 95% interval")
    axes.axvline(1, color="black", lw=0.8, zorder=0)
    axes.grid(axis="x", color="#e5e8eb")
    axes.set_axisbelow(True)
    if any(ratio for result in results for ratio, _ in gains(result).values()):
        _legend(figure)
    return figure


def shortened(name: str, most: int = 56) -> str:
    name = name if name.isprintable() else repr(name)  # XML has no way to write most controls
    return name if len(name) <= most else f"{name[: most - 16]}…{name[-15:]}"
