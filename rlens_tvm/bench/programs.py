"""`bench` for whole programs: the tuned build beside each of its parts, clang's flags and GCC."""

import shlex
import shutil
import statistics
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlens_tvm.cc.hints_file import read_hints
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import Options, prepare_folder
from rlens_tvm.farm.commands import Files
from rlens_tvm.farm.statistics import is_noisy, sign_interval, steadiest
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.ir.timing import Failure, Timing
from rlens_tvm.policy.policies import Policies
from rlens_tvm.programs.copies import build_folder
from rlens_tvm.programs.counts import take_profile
from rlens_tvm.programs.own_build import build_copy, needed_files, our_compilers, write_compilers
from rlens_tvm.programs.runner import ProgramRunner
from rlens_tvm.search.job import Task, TuningContext
from rlens_tvm.search.program_job import ProgramJob, open_program
from rlens_tvm.search.tasks import open_tasks
from rlens_tvm.store.database import Store
from rlens_tvm.support.errors import FarmError, InputError, quote
from rlens_tvm.support.toolchain import HOST, clang

Row = dict[str, Any]
BUILDS = "tuned", "counts", "allocator", "no_lto", "flags", "clang", "clang_pgo", "gcc"
_FLAGS = ["-O2", "-fno-slp-vectorize", "-fno-vectorize", "-fno-unroll-loops", "-falign-loops=32"]
_FLAGS += ["-mllvm -inline-threshold=1000"]
_X86_FLAGS = ["-mprefer-vector-width=512", "-mbranches-within-32B-boundaries"]
_PROFILING = "clang-22", "clang++-22", "llvm-profdata-22", "ld.lld-22"
_CHOOSING_PAIRS, _PAIRS = 8, 30
_ALLOCATORS_SHARE = 0.25  # of the budget; it has about that share of the changes to try


def bench_programs(entries: Sequence[Entry], options: Options) -> Iterator[Row]:
    with open_tasks(entries, options) as (builder, pool, tasks):
        if not pool.device.is_this_machine or options.target != "llvm":
            raise InputError("bench builds programs for this machine's own CPU")
        prepare_folder(options.out)
        with closing(Store(options.store)) as store:
            policies = Policies(options.policy)
            context = TuningContext(options, store, builder, pool, pool.device, policies, None)
            for task in tasks:
                with open_program(task, options, pool) as runner:
                    yield _race(context, task, runner)


def _race(context: TuningContext, task: Task, runner: ProgramRunner) -> Row:
    def tune(options: Options, *, allocator_only: bool) -> tuple[str, Row]:
        result = ProgramJob(replace(context, options=options), task, runner, allocator_only).run()
        if result.status == "interrupted":
            raise KeyboardInterrupt
        if result.error or not result.hints_file:
            raise FarmError(result.error)
        return result.hints_file, result.to_json()

    program, options = runner.program, context.options
    hints_file, row = tune(options, allocator_only=False)
    budget = options.budget and options.budget * _ALLOCATORS_SHARE
    shorter = options.model_copy(update={"budget": budget})
    parts = {"allocator": read_hints(tune(shorter, allocator_only=True)[0])}
    parts["counts"] = take_profile(runner).hints
    builds = {name: runner.link(runner.compile(runner.requests(h))) for name, h in parts.items()}
    with build_folder() as folder:

        def built(name: str, variables: Mapping[str, str]) -> Files:
            build_copy(program, copy := Path(folder, name), variables)
            return Files(needed_files(program, copy))

        def by_peer(name: str, c: list[str], cxx: list[str], flags: str = "") -> Files:
            return built(name, write_compilers(Path(folder, f"{name}-bin"), c, cxx, flags))

        ours = our_compilers(Path(folder, "bin"))
        builds["tuned"] = built("tuned", ours | {"RLENS_HINTS": hints_file})
        drivers = clang(HOST), [*clang(HOST), "--driver-mode=g++"]  # these cannot link bitcode
        builds["clang"] = by_peer("clang", *drivers, "-fno-lto")
        if runner.project.is_link_time:
            builds["no_lto"] = built("no-lto", our_compilers(Path(folder, "plain-bin"), "-fno-lto"))
        if all(tools := list(map(shutil.which, _PROFILING))):
            builds["clang_pgo"] = _with_own_profile(program.run, Path(folder), by_peer, *tools)
        flagged = {
            flags: by_peer(f"flags{number}", *drivers, f"{flags} -fno-lto -Qunused-arguments")
            for number, flags in enumerate(_FLAGS + _X86_FLAGS * (HOST == "x86_64"))
        }
        best = max(flagged, key=lambda f: _time(runner, flagged[f], _CHOOSING_PAIRS).speedup)
        builds["flags"] = flagged[best]
        if (gcc := shutil.which("gcc")) and (gxx := shutil.which("g++")):
            builds["gcc"] = by_peer("gcc", [gcc], [gxx], "-fno-lto")
        figures: Row = {}
        for field, command in (("builds", program.run), ("other_builds", program.other_run)):
            for name in (name for name in BUILDS if name in builds and command):
                timing = _time(runner, builds[name], _PAIRS, command, is_peer=name in BUILDS[3:])
                figure: Row = {"ratio": timing.speedup, "interval": sign_interval(timing.ratios)}
                figure = dict.fromkeys(figure) if is_noisy(timing.ratios) else figure
                figures.setdefault(field, {})[name] = figure
    return {**row, **figures, "best_flags": best}


def _with_own_profile(run: str, folder: Path, build: Callable[..., Files], *tools: Any) -> Files:
    """clang's best: ThinLTO, with a profile of the same run."""
    c, cxx, merge, _ = tools
    flags, raw = "-flto=thin -fuse-ld=lld -Qunused-arguments -fprofile", folder / "profiles"
    build("counting", [c], [cxx], f"{flags}-generate={shlex.quote(str(raw))}")
    subprocess.run(
        ["/bin/sh", "-c", run], cwd=folder / "counting", capture_output=True, check=False
    )
    subprocess.run([merge, "merge", raw, "-o", profile := folder / "merged.profdata"], check=True)
    return build("profiled", [c], [cxx], f"{flags}-use={shlex.quote(str(profile))}")


def _time(
    runner: ProgramRunner, files: Files, pairs: int, command: str = "", *, is_peer: bool = True
) -> Timing:
    """Against rlens-cc's stock build. Another compiler may round otherwise, and print otherwise."""
    timing = steadiest(lambda: runner.time(files, runner.stock, pairs, command, any_output=is_peer))
    if isinstance(timing, Failure):
        raise FarmError(f"a build of {quote(runner.program.name)} failed: {timing.reason}")
    return timing


def means(rows: Sequence[Row]) -> Row:
    """Geometric, over the programs. There is none where one of them was too noisy."""
    found: Row = {"schema": SCHEMA, "workload": "mean"}
    for field in ("builds", "other_builds"):
        for name in BUILDS:
            if ratios := [row[field][name]["ratio"] for row in rows if name in row.get(field, ())]:
                mean = statistics.geometric_mean(ratios) if all(ratios) else None
                found.setdefault(field, {})[name] = {"ratio": mean}
    return found
