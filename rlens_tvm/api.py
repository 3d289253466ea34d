"""`autotune`. It takes specs, files and models alike, and so stands above them all."""

import os
from collections.abc import Sequence
from importlib import resources
from typing import Any

from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import MODEL, TUNE, Options, TuneOptions, takes
from rlens_tvm.config.suites import (
    Source,
    as_sources,
    is_model,
    models_among,
    names_one,
    read_entries,
)
from rlens_tvm.ops.workload import Workload
from rlens_tvm.search.tuner import tune_each
from rlens_tvm.support.errors import FarmError, InputError
from rlens_tvm.support.interrupts import interruptible
from rlens_tvm.views.notebook import Results


@takes(TuneOptions, TUNE)
def autotune(workload: Any = None, *, quiet: bool = False, options: Options) -> Any:
    """The `tune` command as a function; its keywords are the command's flags.

    It also takes TE tensors, a PrimFunc, an IRModule of one, or a TVM schedule. One of those, a
    spec or a Python file on one key gives a `Result`. A suite, a model, a list, no workload
    or several keys give `Results`, a list of them.
    After Ctrl-C it returns the best so far, with status "interrupted".

    Raises `InputError` for bad input, and `FarmError` when a key is left with no device.
    """
    sources, results = as_sources(workload), Results()
    single = isinstance(workload, str | os.PathLike) or [
        isinstance(s, Workload) for s in sources
    ] == [True]
    try:
        with interruptible():
            entries = read_workloads(sources, options)
            results.extend(tune_each(entries, options, quiet=quiet, keep_trials=True))
    except KeyboardInterrupt:  # between workloads, or before the first
        if not results:
            raise
    for result in results:
        if result.status == "device_lost":
            raise FarmError(result.error)
    return results[0] if single and names_one(sources[0]) and len(options.key) < 2 else results


def read_workloads(
    sources: Sequence[Source], options: Options, shipped: Sequence[str] = ("default.txt",)
) -> list[Entry]:
    """A model stands for its layers. With no sources, the `shipped` suites are read."""
    folder = resources.files("rlens_tvm.schedules")
    sources = sources or [str(folder / name) for name in shipped]
    entries = read_entries(source for source in sources if not is_model(source))
    if not (models := models_among(sources)):
        for flag in (k for k in MODEL.split() if getattr(options, k) not in (None, [], "float32")):
            raise InputError(f"--{flag} is for models")
        return entries
    from rlens_tvm.models.compiler import model_entries

    return entries + [entry for model in models for entry in model_entries(model, options)]
