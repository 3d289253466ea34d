"""A study's figures. Each is narrow enough for a phone, and two sit side by side on a laptop."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from rlens_tvm.views.plots import AMBER, BLUE, GREY, PURPLE, RED, Figure, shortened, styled
from rlens_tvm.views.study import Row, grouped

_COLOURS = BLUE, AMBER, PURPLE, RED, "#2f855a", "#97266d"


def _axes(title: str, height: float = 3.3) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.4, height), layout="constrained")
    figure.suptitle(shortened(title), x=0.02, ha="left", size=10)
    return figure, figure.subplots()


def _colours(groups: Sequence[Row]) -> dict[str, str]:
    names = [name for name in grouped(groups, "policy") if name != "stock"]
    return {"stock": GREY} | {name: _COLOURS[n % len(_COLOURS)] for n, name in enumerate(names)}


@styled()
def learning(name: str, iterations: Sequence[Row]) -> Figure:
    """The mean over seeds, in a band from the lowest to the highest."""
    figure, axes = _axes(name)
    steps = dict(sorted(grouped(iterations, "iteration").items()))
    for field, label, colour in (
        ("mean_kept", "the episode's best code", AMBER),
        ("mean_return", "its last code", BLUE),
    ):
        values = [[row[field] for row in rows] for rows in steps.values()]
        low, mean, high = ([f(own) for own in values] for f in (np.min, np.mean, np.max))
        axes.fill_between(list(steps), low, high, color=colour, alpha=0.2, lw=0)
        axes.plot(
            list(steps), mean, color=colour, marker="o" * (len(steps) < 30), ms=3, label=label
        )
    axes.axhline(0, color=GREY, lw=0.8)
    axes.set(xlabel="iteration", ylabel=shortened(f"reward: {iterations[0]['reward']}"))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside lower center", ncols=2)
    return figure


@styled()
def standings(groups: Sequence[Row]) -> Figure:
    """Each policy's first try, and its best after the most trials that it had."""
    policies, colours = grouped(groups, "policy"), _colours(groups)
    figure, axes = _axes("Each policy, with its 95% interval", max(3.3, 1.3 + 0.4 * len(policies)))
    for number, (name, rows) in enumerate(policies.items()):
        ends = {row["trials"]: row for row in rows}
        for offset, trials, fill in ((-0.15, 1, "white"), (0.15, max(max(ends), 2), None)):
            if row := ends.get(trials):
                place, colour = number + offset * (len(ends) > 1), colours[name]
                axes.plot(row["interval"] or [row["mean"]] * 2, [place] * 2, color=colour, lw=2)
                axes.plot(row["mean"], place, "o", ms=5, mfc=fill, color=colour)
    for label, fill in (("one compile", "white"), ("best of its trials", "black")):
        axes.plot([], "o", color="black", ms=5, mfc=fill, label=label)
    axes.set_yticks(range(len(policies)), [shortened(name, 24) for name in policies])
    axes.set(ylim=(len(policies) - 0.5, -0.5), xlabel="speed over stock LLVM")
    axes.axvline(1, color=GREY, lw=0.8, zorder=0)
    figure.legend(loc="outside lower center", ncols=2)
    return figure


@styled()
def gain_by_trials(groups: Sequence[Row]) -> Figure:
    (figure, axes), colours = _axes("Gain against trials"), _colours(groups)
    for name, rows in grouped(groups, "policy").items():
        points = sorted((row["trials"], row["mean"]) for row in rows)
        label = f" {shortened(name, 22)}"  # one that starts with _ is hidden
        axes.plot(*zip(*points, strict=True), "o-", ms=4, color=colours[name], label=label)
    counts = sorted(grouped(groups, "trials"))
    axes.set(xscale="log", xlabel="trials for each kernel", ylabel="speed over stock LLVM")
    axes.set_xticks(counts, list(map(str, counts)))
    axes.xaxis.set_minor_locator(NullLocator())
    figure.legend(loc="outside lower center", ncols=3, fontsize=8, columnspacing=0.8)
    return figure
