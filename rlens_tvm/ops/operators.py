"""The operators that a spec can name."""

from dataclasses import fields

from rlens_tvm.ir.spec import split_spec
from rlens_tvm.ops.attention import Attention
from rlens_tvm.ops.conv2d import Conv2d
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.softmax import Softmax
from rlens_tvm.ops.workload import Operator

OPERATORS: dict[str, type[Operator]] = {op.kind: op for op in (Matmul, Conv2d, Softmax, Attention)}


def parse_workload(text: str) -> Operator:
    keys = {kind: [field.name for field in fields(op)] for kind, op in OPERATORS.items()}
    kind, given = split_spec(text, "workload", keys)
    return OPERATORS[kind].from_keys(given)
