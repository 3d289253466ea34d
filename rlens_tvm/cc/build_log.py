"""What rlens-cc keeps of a build that `tune` runs, so that a trial need not run it again.

Every file is named by the hash of its content, so the build may move, archive or delete its own.
"""

import hashlib
import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

from rlens_tvm.backends.llc_protocol import Compilation
from rlens_tvm.cc.clang_jobs import Compile, output_of, source_name
from rlens_tvm.cc.link_inputs import ARCHIVE, ELF, SYSTEM, inputs_of, output_place, read_input

SETTINGS = "settings"
_NATIVE = "-march=native", "-mcpu=native", "-mtune=native"


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def for_device(words: list[str], record: str) -> list[str]:
    """The build's flags, with "native" meaning the device that will run it."""
    settings = json.loads(Path(record, SETTINGS).read_bytes())
    native = settings["native"]
    own = [each for word in words for each in (native if word in _NATIVE and native else [word])]
    return [*settings["first"], *own]


def record_compile(
    record: str, file: str, request: dict[str, Any], bitcode: bytes, compiled: Compilation
) -> None:
    facts: dict[str, Any] = {"file": file, "request": request}
    facts["sources"] = [[*source[:4], source.file or file] for source in compiled.sources]
    name = digest(compiled.code)
    _keep(record, f"{name}.bc", bitcode)
    _keep(record, f"{name}.unit", json.dumps(facts).encode())


def record_unadvised(record: str, job: list[str], counted: Compile | None) -> None:
    """An object that takes no advice. With its IR, its share of the work can still be counted."""
    if not os.path.isfile(output := output_of(job)):
        return
    facts: dict[str, Any] = {"file": source_name(job), "request": None}
    _keep(record, name := digest(content := Path(output).read_bytes()), content)
    if counted:
        front = subprocess.run(counted.front_end, capture_output=True, check=False)
        facts["request"] = None if front.returncode else counted.request
        _keep(record, f"{name}.bc", front.stdout)
    _keep(record, f"{name}.unadvised", json.dumps(facts).encode())


def record_link(record: str, command: list[str]) -> None:
    at, inputs = output_place(command), {}
    for place, path in inputs_of(command).items():
        if not path.startswith(SYSTEM):
            name = digest(content := read_input(path))
            is_object = content.startswith(ELF) and content[16:18] == b"\1\0"
            is_ours = os.path.exists(os.path.join(record, name))  # such as a shared library
            if is_object or is_ours or content.startswith(ARCHIVE):
                _keep(record, name, content)
                inputs[place] = name
    if os.path.isfile(command[at]):
        _keep(record, made := digest(content := Path(command[at]).read_bytes()), content)
        facts: dict[str, Any] = {"command": command, "folder": os.getcwd(), "inputs": inputs}
        facts |= {"output": at, "made": made}
        _keep(record, f"{time.time_ns()}-{made}.link", json.dumps(facts).encode())


def _keep(record: str, name: str, content: bytes) -> None:
    partial = Path(record, f"{name}.{os.getpid()}")  # two jobs may make the same
    partial.write_bytes(content)
    partial.replace(Path(record, name))
