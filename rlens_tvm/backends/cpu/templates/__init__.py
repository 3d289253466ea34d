"""Schedule templates for CPUs."""

from typing import Any

from rlens_tvm.backends.cpu.templates.blocks import Blocks
from rlens_tvm.backends.cpu.templates.decode import Decode
from rlens_tvm.backends.cpu.templates.depthwise import Depthwise
from rlens_tvm.backends.cpu.templates.direct import Direct
from rlens_tvm.backends.cpu.templates.dot import Dot
from rlens_tvm.backends.cpu.templates.flash import Flash
from rlens_tvm.backends.cpu.templates.gemm import Gemm
from rlens_tvm.backends.cpu.templates.loops import Loops
from rlens_tvm.backends.cpu.templates.own import Own
from rlens_tvm.backends.cpu.templates.planar import Planar
from rlens_tvm.backends.cpu.templates.sampled import Sampled
from rlens_tvm.backends.cpu.templates.softmax import Rows
from rlens_tvm.backends.cpu.templates.winograd import Winograd
from rlens_tvm.backends.template import Template

FAMILIES: tuple[type[Template[Any]], ...] = (
    Gemm,
    Direct,
    Depthwise,
    Dot,
    Planar,
    Winograd,
    Own,
    Rows,
    Sampled,
    Flash,
    Decode,
    Loops,
    Blocks,
)
