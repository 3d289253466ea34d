"""How figures are written, in a terminal and on a page alike."""

from collections.abc import Sequence

from rlens_tvm.ir.result import Result, gains

HEADINGS = (
    *("time", "GFLOP/s", "cycles", "spills (hot)"),
    *("schedule gain", "hint gain", "vs fastest library"),
)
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


def figures(result: Result) -> list[str]:
    """One for each of HEADINGS."""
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
        gain(*gains(result)["schedule"]),
        gain(*gains(result)["hints"]),
        f"{ratio(library['ratio'])} {library['name']}" if library else "-",
    ]
