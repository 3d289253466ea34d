"""The measurements that `train` learns from: earlier ones, and those of its own run."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from rlens_tvm.backends.builder import Builder
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import TrainingOptions, prepare_folder
from rlens_tvm.learn.stored_trials import recall
from rlens_tvm.ops.program import Program
from rlens_tvm.policy.measurements import SUFFIX, Measurements, joined, read_measurements, read_own
from rlens_tvm.programs.survey import Survey
from rlens_tvm.search.tasks import for_each_key, open_program, open_tasks, require_real
from rlens_tvm.store.database import Store
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.views.progress import counted


def gather(
    paths: Sequence[Path], entries: Sequence[Entry], options: TrainingOptions, quiet: bool
) -> Measurements:
    """Each path is a measurement file, a folder of them, or a store."""
    parts = []
    for path in paths:
        if os.path.isdir(path):
            part = joined(map(read_measurements, sorted(path.glob(f"*{SUFFIX}"))))
        elif path.suffix.lower() == ".xz":
            part = read_measurements(path)
        else:
            part = _from_store(path, entries, options, quiet)
        if not (part.kernels or part.programs):
            raise InputError(
                f"--from {quote(path)} holds no timed hints that this release can build again; "
                "for C functions and schedule files, also give the files that define them"
            )
        parts.append(part)
    return joined(parts)


def survey_programs(
    entries: Sequence[Entry], options: TrainingOptions, quiet: bool
) -> Measurements:
    """What the run has surveyed so far, and with --survey the programs that are still to do."""
    path, programs = own_file(options), [e for e in entries if isinstance(e.workload, Program)]
    if options.survey and not programs:
        raise InputError("--survey is for programs, and none is given")
    own = Measurements(programs=read_own(path).programs)
    for on_key in for_each_key(options) if options.survey else ():
        prepare_folder(path.parent)
        with open_tasks(programs, on_key) as (_, pool, tasks):
            require_real(pool.device, "measurements")
            for task in counted(tasks, "programs", quiet=quiet):
                if (str(task.workload), pool.device.cpu) in {(p.name, p.cpu) for p in own.programs}:
                    continue
                with open_program(task, on_key, pool) as runner:
                    record = Survey(runner).record(options.survey or 0, options.seed)
                (own := Measurements(programs=[*own.programs, record])).add_to(path)
    return own


def with_own_trials(
    own: Measurements, entries: Sequence[Entry], options: TrainingOptions, quiet: bool
) -> Measurements:
    """Adds the trials in the run's store, and adds all to the run's measurement file."""
    whole = joined([own, _from_store(options.store, entries, options, quiet)])
    whole.add_to(own_file(options))
    return whole


def _from_store(
    path: Path, entries: Sequence[Entry], options: TrainingOptions, quiet: bool
) -> Measurements:
    with (
        closing(Store(path, read_only=True)) as store,
        closing(Builder(options.timeout)) as builder,
    ):
        return Measurements(kernels=list(recall(store, entries, builder, quiet)))


def own_file(options: TrainingOptions) -> Path:
    return options.out / options.exp_name / f"measurements{SUFFIX}"
