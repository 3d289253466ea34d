"""The operators that a spec can name."""

import re
from dataclasses import fields

from rlens_tvm.ir.spec import split_spec
from rlens_tvm.ops.attention import Attention
from rlens_tvm.ops.blocked import Blocked
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.softmax import Softmax
from rlens_tvm.ops.workload import Operator

_ALL: tuple[type[Operator], ...] = Matmul, Conv2d, Softmax, Attention, Blocked
OPERATORS = {op.kind: op for op in _ALL}
_SHORT = re.compile(r"^\s*matmul\s*:" + "[x×]".join([r"\s*([0-9]+)\s*"] * 3) + "(?=,|$)", re.I)


def parse_workload(text: str) -> Operator:
    keys = {kind: [field.name for field in fields(op)] for kind, op in OPERATORS.items()}
    kind, given = split_spec(_SHORT.sub(r"matmul:M=\1,N=\2,K=\3", text), "workload", keys)
    return OPERATORS[kind].from_keys(given)
