"""The operators, by family. Each is defined once, with its meaning, shape, lowering and rounding.

A definition's name is in capitals. The functions beside it write, in those few, what torch and ONNX
both have. The plainest families are gathered here, and the other three are built on them.
"""

# ruff: noqa: F403
from rlens_tvm.models.operators.elementwise import *
from rlens_tvm.models.operators.moves import *
from rlens_tvm.models.operators.products import *
from rlens_tvm.models.operators.reductions import *
