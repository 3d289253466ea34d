"""Schedule templates for GPUs."""

from typing import Any

from rlens_tvm.backends.cuda.template import GpuTemplate
from rlens_tvm.backends.cuda.templates.skinny import Skinny
from rlens_tvm.backends.cuda.templates.softmax import Lanes
from rlens_tvm.backends.cuda.templates.strips import Strips
from rlens_tvm.backends.cuda.templates.tensor import TensorCores
from rlens_tvm.backends.cuda.templates.tiled import Tiled

FAMILIES: tuple[type[GpuTemplate[Any]], ...] = (Tiled, TensorCores, Lanes, Skinny, Strips)
