"""Other names for what is in backends/llc_protocol.py."""

from rlens_tvm.backends.llc_protocol import Compilation as UnitCode
from rlens_tvm.backends.llc_protocol import Loop, Source, encode
from rlens_tvm.backends.llc_protocol import compile_once as compile_unit
from rlens_tvm.support.errors import WorkerError as Refused

__all__ = ["Loop", "Refused", "Source", "UnitCode", "compile_unit", "encode"]
