"""What rlens-cc keeps of a build that `tune` runs, so that a trial need not run it again.

Every file is named by the hash of its content, so the build may move, archive or delete its own.
"""

import hashlib
import json
import os
import subprocess
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from rlens_tvm.backends.llc_protocol import Compilation
from rlens_tvm.cc.clang_jobs import Compile, output_of, source_name
from rlens_tvm.support.toolchain import ZIG

ARCHIVE, ELF, BITCODE = b"!<arch>\n", b"\x7fELF", b"BC\xc0\xde"
SETTINGS = "settings"
_SYSTEM = "/usr/lib", "/lib"
_NATIVE = "-march=native", "-mcpu=native", "-mtune=native"


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def for_device(words: list[str], record: str) -> list[str]:
    """The build's flags, with "native" meaning the device that will run it."""
    settings = json.loads(Path(record, SETTINGS).read_bytes())
    native = settings["native"]
    own = [each for word in words for each in (native if word in _NATIVE and native else [word])]
    return [*settings["first"], *own]


def record_compile(record: str, job: Compile, bitcode: bytes, compiled: Compilation) -> None:
    facts: dict[str, Any] = {"file": os.path.basename(job.source), "request": job.request}
    facts["sources"] = [source[:3] for source in compiled.sources]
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
    folders = [word[2:] or after for word, after in pairwise(command) if word[:2] == "-L"]
    at = len(command) - command[::-1].index("-o")
    inputs = {}
    for place, word in enumerate(command[1:], 1):
        paths = [word]
        if word.startswith("-l"):
            kinds = ("a",) if {"-static", "-Bstatic"} & {*command[:place]} else ("so", "a")
            names = [word[3:]] if word[2:3] == ":" else [f"lib{word[2:]}.{kind}" for kind in kinds]
            paths = [os.path.join(folder, name) for folder in folders for name in names]
        path = os.path.realpath(next(filter(os.path.isfile, paths), "/"))
        if place != at and os.path.isfile(path) and not path.startswith(_SYSTEM):
            name = digest(content := _read_input(path, record))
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


def _read_input(path: str, record: str) -> bytes:
    """A thin archive, as meson makes them, only names its members. This takes them in."""
    if not (content := Path(path).read_bytes()).startswith(b"!<thin>"):
        return content
    whole = os.path.join(record, f"{time.time_ns()}-{os.getpid()}.a")
    subprocess.run([ZIG, "ar", "qcL", whole, path], check=False)
    return Path(whole).read_bytes()


def _keep(record: str, name: str, content: bytes) -> None:
    partial = Path(record, f"{name}.{os.getpid()}")  # two jobs may make the same
    partial.write_bytes(content)
    partial.replace(Path(record, name))
