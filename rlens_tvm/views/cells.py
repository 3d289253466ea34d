"""How figures are written, in a terminal and on a page alike."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rlens_tvm.ir.result import Result, gains, is_tensor_code

HEADINGS = (
    *("time", "GFLOP/s", "cycles", "spills (hot)"),
    *("schedule gain", "hint gain", "vs fastest library"),
)
DECISIONS = "function", "work", "trials", "kept, with its gain in the search"
ESTIMATED = "~ estimated from the clock: this device gives no cycle counter"


def time(seconds: float) -> str:
    unit, size = next((u for u in (("s", 1), ("ms", 1e-3)) if seconds >= u[1]), ("µs", 1e-6))
    return f"{seconds / size:.3g} {unit}"


def ratio(value: float, interval: Sequence[float] | None = None) -> str:
    return f"{value:.2f}×" + (f" [{interval[0]:.2f}, {interval[1]:.2f}]" if interval else "")


def gain(value: float | None, interval: Sequence[float] | None) -> str:
    if value is None:
        return "-"
    return "no gain" if value == 1 else ratio(value, interval)


def table(results: Sequence[Result]) -> list[list[str]]:
    """The headings and each result's figures, less the columns that apply to none of them."""
    rows = [list(HEADINGS), *map(_figures, results)]
    if any(map(is_tensor_code, results)):
        return rows
    kept = [n for n in range(len(HEADINGS)) if not n or any(row[n] != "-" for row in rows[1:])]
    return [[row[n] for n in kept] for row in rows]


def names(results: Sequence[Result]) -> list[str]:
    """Each row's number, its workload, and how often its suite or model has it."""
    return [
        f"{number}  {own.workload.replace(',', ', ')}" + f" ×{own.repeats}" * (own.repeats > 1)
        for number, own in enumerate(results, 1)
    ]


def totals(results: Sequence[Result]) -> Iterator[str]:
    """For each key, the time of all its rows with their repeats."""
    keys = dict.fromkeys(result.device["key"] for result in results)
    for key in keys:
        own = [result for result in results if result.device["key"] == key]
        if len(timed := [result for result in own if result.seconds]) < 2:
            continue
        after = [result.repeats * (result.seconds or 0) for result in timed]
        gained = ((r.speedup["schedule"] or 1) * (r.speedup["hints"] or 1) for r in timed)
        before = sum(each * gain for each, gain in zip(after, gained, strict=True))
        which = f" on {key}" * (len(keys) > 1) + f" of the {len(timed)} timed" * (timed != own)
        figures = time(before), time(sum(after)), ratio(before / sum(after))
        yield "total{}: {} untuned, {} now, {}".format(which, *figures)


def scores(groups: Iterable[dict[str, Any]]) -> list[list[str]]:
    """The headings, and a row for each group of a policy's scores."""
    headings = ["policy", "trials", "kernels", "count", "over stock", "worst", "switches alone"]
    rows = (
        [
            *(str(g[name]) for name in ("policy", "trials", "group")),
            f"{g['kernels']}" + f" ({g['failed']} failed)" * bool(g["failed"]),
            ratio(g["mean"], g["interval"]),
            ratio(g["worst"]),
            ratio(g["without_ranges"]) if g["without_ranges"] else "-",
        ]
        for g in groups
    )
    return [headings, *rows]


def decisions(result: Result) -> list[list[str]]:
    """A row for each of a program's hot functions, under DECISIONS."""
    return [
        [
            row["name"] + f" ({row['file']})" * bool(row["file"]),
            f"{row['share']:.0%}" if row["share"] else "",
            str(row["trials"]),
            ", ".join(f"{d['text']} {d['gain']:.3f}×" for d in row["decisions"]) or "as stock",
        ]
        for row in result.functions or ()
    ]


def _gain_of(result: Result, name: str) -> str:
    value, interval = gains(result)[name]
    return "not tried" if value and name in result.untried else gain(value, interval)


def _figures(result: Result) -> list[str]:
    timing = ["-"] * 3
    if result.seconds is not None:
        estimated = "~" if result.clock == "estimated_cycles" else ""
        gflops = f"{result.gflops:.1f}" if result.gflops else "-"
        cycles = f"{estimated}{result.cycles:,}" if result.cycles else "-"
        timing = [time(result.seconds), gflops, cycles]
    spills, library = result.registers["spills"], result.library
    return [
        *timing,
        "-" if spills is None else f"{spills} ({result.registers['hot_spills']})",
        _gain_of(result, "schedule"),
        _gain_of(result, "hints"),
        f"{ratio(library['ratio'])} {library['name']}" if library else "-",
    ]
