"""`load`: from an artifact to something to call."""

import numbers
import os
import platform
from dataclasses import replace
from typing import Any

from rlens_tvm import _native
from rlens_tvm.ir import cpu
from rlens_tvm.ir.target import MAX_THREADS, Target
from rlens_tvm.runtime import model
from rlens_tvm.runtime.artifact import holds_one, open_artifact
from rlens_tvm.runtime.cuda import CudaKernel
from rlens_tvm.runtime.function import LoadedFunction
from rlens_tvm.runtime.kernel import Kernel, KernelForElsewhere
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.files import as_path


def load(artifact: str | os.PathLike[str], *, threads: int | None = None, here: bool = True) -> Any:
    """Loads a tuned `Kernel`. It runs on as many threads as it was tuned for, or on `threads`.

    A tuned C function loads as a callable that takes its arrays and updates them in place.
    The folder that `export` wrote loads as a model, on one thread or on `threads`.
    With `here=False` a kernel may be for any CPU, such as a board's, and has only `tvm_module()`.
    An artifact holds machine code: load only those that you trust.
    """
    is_count = isinstance(threads, numbers.Integral) and 0 < threads <= MAX_THREADS
    if threads is not None and not is_count:
        raise InputError(f"threads must be from 1 to {MAX_THREADS}, not {threads!r}")
    if (path := as_path(artifact, "artifact")).name == model.MANIFEST:
        return model.Model(path.parent, threads or 1)
    if (path / model.MANIFEST).is_file() and not holds_one(path):
        return model.Model(path, threads or 1)
    with open_artifact(path) as (manifest, library):
        is_on_cpu = not (manifest.roles or manifest.target.gpu)
        if not here and not is_on_cpu:
            raise InputError("here=False is for a CPU's tensor kernels")
        if here and (reason := why_not_here(replace(manifest.target, features=manifest.features))):
            remedy = "; for its tvm_module(), load it with here=False" * is_on_cpu
            raise InputError(f"{quote(artifact)} {reason}{remedy}")
        if manifest.roles:
            return LoadedFunction(manifest, library)
        threads = threads or manifest.threads
        kind = CudaKernel if manifest.target.gpu else Kernel if here else KernelForElsewhere
        return kind(
            manifest.workload,
            manifest.tensors,
            library,
            manifest.layout,
            threads,
            manifest.outputs,
            manifest.fixed,
        )


def why_not_here(target: Target) -> str | None:
    if target.arch != platform.machine():
        return f"is for {target.arch}, not {platform.machine()}"
    here = cpu.features(target.arch, memoryview(_native.cpu_words()).cast("I"))
    lacking = sorted(set(target.features) - here)
    return f"needs {', '.join(lacking)}, which this CPU lacks" if lacking else None
