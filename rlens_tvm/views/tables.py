"""The tables that commands print."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from rlens_tvm.ir.result import Export, Result, chip, is_tensor_code
from rlens_tvm.support.errors import quote
from rlens_tvm.views import cells

_PIPED_WIDTH = 220
_CANDIDATE = "schedule", "hint", "registers", "spills", "reloads", "shared", "occupancy", ""


def console_for_results() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def plain_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _gpu_use(registers: dict[str, Any]) -> list[str]:
    counts = (registers[name] for name in ("per_thread", "spills", "reloads", "shared_bytes"))
    return [*map(str, counts), f"{registers['occupancy']:.0%}"]


def _candidate_row(row: dict[str, Any], saved: str | None) -> list[str]:
    advice = row["hints"]["functions"].values()
    hint = " ".join(f"{k}={v}" for each in advice for k, v in each["switches"].items())
    figures = _gpu_use(row["registers"]) if row["registers"] else ["-"] * 5
    remark = row["error"] or ("saved" if row["schedule"] == saved and not hint else "")
    return [row["schedule"], hint or "stock", *figures, remark]


def print_results(results: Sequence[Result]) -> None:
    console = console_for_results()
    if unrun := dict.fromkeys(result.target["arch"] for result in results if result.candidates):
        built_for = ", ".join(unrun)
        console.print(f"Nothing was timed: with no GPU, these were only built for {built_for}.")
    for number, result in enumerate(results, start=1):
        status = "" if result.status == "ok" else f", {result.status.replace('_', ' ')}"
        tried = f"{result.trials} trials on {result.device['key']} ({chip(result)}){status}"
        lines = [None if result.candidates else tried if result.device["key"] else chip(result)]
        lines += [result.schedule if is_tensor_code(result) and result.schedule != "own:" else None]
        lines += [result.artifact or result.hints_file]
        if result.measured and "per_thread" in result.registers:
            registers, _, _, shared, occupancy = _gpu_use(result.registers)
            lines += [f"{registers} registers, {shared} bytes shared, {occupancy} occupancy"]
        console.print(f"{number}  {result.workload}", soft_wrap=True)
        for line in filter(None, (*lines, *result.notes)):
            console.print(f"   {line}", soft_wrap=True)
        if result.functions:
            console.print("", plain_table(cells.DECISIONS, cells.decisions(result)), "")
        if result.candidates:
            rows = (_candidate_row(row, result.schedule) for row in result.candidates)
            console.print("", plain_table(_CANDIDATE, rows), "")
    if unrun:
        return
    headings, *figures = cells.table(results)
    names = cells.names(results) if results[1:] else ["1"]
    rows = ([name, *row] for name, row in zip(names, figures, strict=True))
    console.print()
    console.print(plain_table(["", *headings], rows))
    for line in cells.totals(results):
        console.print(line, soft_wrap=True)
    if any(result.clock == "estimated_cycles" for result in results):
        console.print(cells.ESTIMATED)


def print_export(export: Export) -> None:
    for line in _export_lines(export):
        console_for_results().print(line, soft_wrap=True)


def _export_lines(export: Export) -> Iterator[str]:
    yield from (export.header, export.library, export.cmake)
    if export.target["kind"] == "llvm":
        weights, scratch = export.weight_bytes / 1e6, export.scratch_bytes / 1e6
        cpus = ", ".join(target["mcpu"] for target in export.targets)
        yield f"{weights:.1f} MB of weights and {scratch:.1f} MB of scratch memory, for {cpus}"
    for name, (low, high) in export.dims.items():
        yield f"{quote(name)} may be from {low} to {high}"
    if total := sum(row["seconds"] for row in export.profile):
        yield f"one run here{', at typical sizes,' * bool(export.dims)} takes {cells.time(total)}:"
        for row in export.profile[:8]:
            yield f"  {row['seconds'] / total:4.0%} {row['count']:4} × {row['step']}"
    if export.difference is not None:
        yield f"on random inputs it differs from the model by at most {export.difference:.2g}"
    elif export.unchecked:
        yield "it is unchecked, since this machine cannot run the library"
    if export.untuned:
        yield f"{len(export.untuned)} of {len(export.layers)} distinct layers are untuned:"
        yield from (f"  {workload}" for workload in export.untuned)


def print_model_bench(row: dict[str, Any]) -> None:
    ratios = (
        f"  against {cells.time(peer['seconds'])} for {peer['name']}: "
        f"{cells.ratio(peer['ratio'], peer['interval'])}\n"
        for peer in row["peers"]
    )
    sizes = "".join(f" {name}={size}" for name, size in row["dims"].items())
    console_for_results().print(
        f"{row['workload']}{sizes}: {cells.time(row['seconds'])}\n{''.join(ratios)}"
        f"  threads: {row['threads']}; untuned layers: {row['untuned']}; "
        f"scratch: {row['scratch_bytes'] / 1e6:.1f} MB; "
        f"largest difference: {row['difference']:.2g}",
        soft_wrap=True,
    )


def print_scores(groups: Iterable[dict[str, Any]]) -> None:
    headings, *rows = cells.scores(groups)
    console_for_results().print(plain_table(headings, rows))


def print_bench(rows: Sequence[dict[str, Any]], groups: Sequence[dict[str, Any]]) -> None:
    def rivals(row: dict[str, Any]) -> dict[str, float]:
        return {peer["name"]: peer["ratio"] for peer in row["peers"] + row["others"]}

    names = sorted({name for row in rows for name in rivals(row)}, key=str.lower)
    on_gpu = rows[0]["share_of_peak"] is None

    def line(row: dict[str, Any]) -> list[str]:
        best, ratios = row["peers"][0], rivals(row)
        return [
            row["workload"],
            f"{row['gflops']:.1f}",
            cells.gain(row["speedup"]["hints"], row["speedup"]["hints_interval"])
            if on_gpu
            else f"{row['share_of_peak']:.0%}",
            *(f"{ratios[name]:.2f}" if name in ratios else "-" for name in names),
            cells.ratio(best["ratio"], best["interval"]),
        ]

    console = console_for_results()
    third = "hints alone" if on_gpu else "of FMA peak"
    headings = ["workload", "GFLOP/s", third, *names, "vs best library"]
    console.print(plain_table(headings, map(line, rows)))
    console.print()
    headings = ["against the best library", "rows", "geometric mean", "worst"]
    means = (
        [g["group"], str(g["rows"]), f"{g['mean']:.2f}×", f"{g['worst']:.2f}×"] for g in groups
    )
    console.print(plain_table(headings, means))
    console.print()
    peers = "Every output matched torch's; TF32 was off"
    if not on_gpu:
        peers = f"NumPy's BLAS: {rows[0]['blas']}"
    console.print(f"Ratios are our speed over the other's. {peers}.")
    for row in (row for row in rows if row.get("left_out")):
        forms = ", ".join(row["left_out"])
        console.print(f"Left out of {row['workload']}, as their sums saturate: {forms}.")


def print_program_bench(rows: Sequence[dict[str, Any]]) -> None:
    def figure(build: dict[str, Any]) -> str:
        return f"{build['ratio']:.3f}×" if build["ratio"] else "too noisy"

    console = console_for_results()
    for field, title in (("builds", "`run`"), ("other_builds", "`other_run`")):
        if own := [row for row in rows if field in row]:
            lines = ([row["workload"], *map(figure, row[field].values())] for row in own)
            console.print(f"Speed of {title} over rlens-cc's stock build")
            console.print(plain_table(["program", *own[0][field]], lines), "")
