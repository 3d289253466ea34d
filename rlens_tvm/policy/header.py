"""Where the shipped policy is, and what rlens-cc changes in whole files."""

import os
from typing import Any

from rlens_tvm.policy.whole_files import BY_CPU

SHIPPED = os.path.join(os.path.dirname(__file__), "model", "policy.safetensors")


def read_header(path: str) -> Any:
    return {"models": {"moves": {"whole_files": BY_CPU}}}
