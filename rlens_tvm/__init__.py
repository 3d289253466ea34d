"""Tunes tensor kernels with TVM, learned register-allocation hints and measured cycles.

The names in `__all__` are the public API. The subpackages are private.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from rlens_tvm.support.registration import register_environment

# After `pip install .`, a Python started in the checkout finds this folder first, which lacks the
# compiled parts. This lets it go on to the installed ones.
if not os.path.exists(os.path.join(os.path.dirname(__file__), "rlens-llc")):
    import pkgutil

    __path__ = pkgutil.extend_path(__path__, __name__)

register_environment()

if TYPE_CHECKING:
    from rlens_tvm.api import autotune
    from rlens_tvm.interop.relax import relax_pipeline
    from rlens_tvm.interop.runner import MetaScheduleRunner
    from rlens_tvm.ir.measurement import Measurement
    from rlens_tvm.ir.result import Export
    from rlens_tvm.learn.experiment import make_env, train_policy
    from rlens_tvm.models.dynamo.torch_ops import TorchOps
    from rlens_tvm.models.export import export_cpp
    from rlens_tvm.runtime.kernel import Kernel
    from rlens_tvm.runtime.loader import load
    from rlens_tvm.search.predictions import predict_pressure
    from rlens_tvm.search.replay import measure
    from rlens_tvm.store.report import load_trials
    from rlens_tvm.support.errors import FarmError, InputError
    from rlens_tvm.views.notebook import Result, Results

__all__ = [
    "Export",
    "FarmError",
    "InputError",
    "Kernel",
    "Measurement",
    "MetaScheduleRunner",
    "Result",
    "Results",
    "TorchOps",
    "autotune",
    "export_cpp",
    "load",
    "load_trials",
    "make_env",
    "measure",
    "predict_pressure",
    "relax_pipeline",
    "train_policy",
]

_HOMES = {
    "Export": "ir.result",
    "FarmError": "support.errors",
    "InputError": "support.errors",
    "Kernel": "runtime.kernel",
    "Measurement": "ir.measurement",
    "MetaScheduleRunner": "interop.runner",
    "Result": "views.notebook",
    "Results": "views.notebook",
    "TorchOps": "models.dynamo.torch_ops",
    "autotune": "api",
    "export_cpp": "models.export",
    "load": "runtime.loader",
    "load_trials": "store.report",
    "make_env": "learn.experiment",
    "measure": "search.replay",
    "predict_pressure": "search.predictions",
    "relax_pipeline": "interop.relax",
    "train_policy": "learn.experiment",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
