"""How figures are written, in a terminal and on a page alike."""

from collections.abc import Sequence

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
