"""A policy file's JSON, read with nothing that is slow to load."""

import json
import os
from typing import Any

SHIPPED = os.path.join(os.path.dirname(__file__), "model", "policy.safetensors")
KEY = "rlens_tvm"  # in safetensors' metadata


def read_header(path: str) -> Any:
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return json.loads(json.loads(file.read(size))["__metadata__"][KEY])
