"""The run behind the `bench` command."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from rlens_tvm.backends.cpu.templates.sampled import is_plain
from rlens_tvm.backends.targets import parse_cpu_target
from rlens_tvm.bench.summary import group_of
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import Options
from rlens_tvm.ir.noise import TOO_NOISY
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.ops.workload import Operator, Workload
from rlens_tvm.search.comparison import LibraryComparison
from rlens_tvm.search.tuner import tune_each
from rlens_tvm.support.errors import FarmError, InputError, WorkerError, quote

RACE_SECONDS = 2.0


def bench_each(
    entries: Sequence[Entry], options: Options, *, metaschedule: bool = False
) -> Iterator[dict[str, Any]]:
    """Tunes each workload, or takes the store's answer, and then races the libraries afresh."""
    for entry in entries:
        _require_peers(entry.workload, metaschedule)
    if metaschedule:
        parse_cpu_target(options.target, "--metaschedule is for CPUs")
    specs = {str(e.workload): e.workload for e in entries if isinstance(e.workload, Operator)}
    tuning, noisy = tune_each(entries, options, for_bench=True), []
    with closing(LibraryComparison()) as comparison, closing(tuning):
        for result in tuning:
            if result.status == "interrupted":
                raise KeyboardInterrupt
            if result.error:
                raise FarmError(result.error)
            try:
                race = comparison.race(result, RACE_SECONDS, metaschedule=metaschedule)
            except WorkerError as error:
                raise FarmError(f"cannot compare {result.workload}: {error}") from None
            if not race:
                noisy.append(result.workload)
                continue
            spec = specs.get(result.workload)
            flops = spec.flops if spec else (result.gflops or 0) * (result.seconds or 0) * 1e9
            gflops = flops / race["seconds"] / 1e9
            yield {
                "schema": SCHEMA,
                "workload": result.workload,
                "group": group_of(spec) if spec else "operators in TE",
                "threads": result.threads,
                "schedule": result.schedule,
                "speedup": result.speedup,
                "gflops": gflops,
                "share_of_peak": race["peak_gflops"] and gflops / race["peak_gflops"],
                **race,
            }
    if noisy:
        raise FarmError(f"no figures for {' '.join(noisy)}: {TOO_NOISY}")


def _require_peers(w: Workload, metaschedule: bool) -> None:
    if (
        w.language == "schedule"
        and Path(str(w)).is_file()
        and b"in_torch" in Path(str(w)).read_bytes()
    ):
        return
    if w.language != "template":
        raise InputError(
            f"no library computes {quote(w)}; use tune, or give an operator's file an in_torch"
        )
    if w.is_quantized and not w.is_standard:
        raise InputError(
            f"bench compares int8's plain sums, with no epilogue, trail or cold: not {w}"
        )
    if not w.is_standard:
        raise InputError(
            f"no library offers {w} in one call (none has residual, trail, cold or relu6)"
        )
    # MetaSchedule's kernel packs its weights in each call, which would be unfair to it with const.
    if metaschedule and not is_plain(w):
        taken = "float32 matmul and conv2d with no batch, groups, const, bias or act"
        raise InputError(f"--metaschedule takes {taken}, not {w}")
