"""TVM's modules, imported on first use. So a search can rank templates without loading TVM."""

import importlib
from typing import Any


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := getattr(importlib.import_module(self._name), name))
        return value


tvm, ir, tirx, ffi = map(_Module, ("tvm", "tvm.ir", "tvm.tirx", "tvm_ffi"))
