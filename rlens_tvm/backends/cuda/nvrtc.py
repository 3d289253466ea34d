"""Compiles CUDA source with NVRTC, in a helper process, and reads what ptxas says of it."""

import base64
import ctypes
import importlib.metadata
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from rlens_tvm.backends.linker import EXECUTABLE, sections
from rlens_tvm.backends.tools import Tools
from rlens_tvm.ir.gpu import FAST_MATH, generation
from rlens_tvm.ir.target import Target
from rlens_tvm.support.errors import InputError
from rlens_tvm.support.process import Message, serve

_PACKAGE = "nvidia-cuda-nvrtc-cu12"  # CUDA 13 has dropped all Jetsons before Orin
_FIRST_WITH_CACHE, _FIRST_FOR_BLACKWELL = (12, 9), (12, 8)
# A driver refuses PTX of a version newer than itself, whatever is in it. Ours uses nothing newer
# than its architecture, so it declares the oldest version that knows its tensor instructions.
_PTX_VERSIONS = {120: "8.7", 100: "8.6", 89: "7.8", 87: "7.4", 86: "7.1", 80: "7.0", 75: "6.5"}


class Usage(NamedTuple):
    """Of one kernel. Spills are counted in 32-bit registers."""

    registers: int
    spills: int
    reloads: int
    stack_words: int
    shared_bytes: int  # static; a launch may add more


class Cubin(NamedTuple):
    cubin: bytes
    ptx: str
    usage: dict[str, Usage]

    @property
    def machine_code(self) -> bytes:
        """The cubin's instructions, without its record of the hints that led to them."""
        return sections(self.cubin, EXECUTABLE)


def nvrtc_version() -> str:
    try:
        return f"NVRTC {importlib.metadata.version(_PACKAGE)}"
    except importlib.metadata.PackageNotFoundError:
        raise InputError("--target cuda needs NVRTC: pip install 'rlens_tvm[cuda]'") from None


def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", nvrtc_version())[:2]))


def require_support(arch: str) -> None:
    if generation(arch) >= 100 and _release() < _FIRST_FOR_BLACKWELL:
        raise InputError(
            f"{arch} needs NVRTC 12.8 or later, not {nvrtc_version()}; upgrade it, or give "
            "--arch sm_90, which the GPU's driver then compiles"
        )


# NVRTC may make different code of one source, so a run keeps to what it made first.
@lru_cache(maxsize=128)
def compile_cuda(tools: Tools, source: str, target: Target) -> Cubin:
    """Raises WorkerError for source that does not compile, or not in time."""
    options = [f"--gpu-architecture={target.mcpu}", "--ptxas-options=-v"]
    options += ["--use_fast_math"] * (FAST_MATH in target.mattr)
    # A compile that NVRTC answers from its cache has no report from ptxas.
    options += ["--no-cache"] * (_release() >= _FIRST_WITH_CACHE)
    reply = tools.ask({"source": source, "options": options}, ("NVRTC", __name__))
    versions = (v for arch, v in _PTX_VERSIONS.items() if arch <= generation(target.mcpu))
    oldest = next(versions, "6.3")
    ptx = re.sub(r"(?m)^\.version \S+", f".version {oldest}", reply["ptx"], count=1)
    return Cubin(base64.b64decode(reply["cubin"]), ptx, _read_usage(reply["log"]))


def _read_usage(log: str) -> dict[str, Usage]:
    usage = {}
    for part in log.split("Compiling entry function '")[1:]:
        figures = {name: int(n) for n, name in re.findall(r"(\d+) (registers|bytes [a-z ]+)", part)}
        words = (figures[f"bytes {n}"] // 4 for n in ("spill stores", "spill loads", "stack frame"))
        spills, reloads, stack = words
        shared = figures.get("bytes smem", 0)
        usage[part.partition("'")[0]] = Usage(figures["registers"], spills, reloads, stack, shared)
    return usage


def _set_up() -> Callable[[Message], Message]:
    path = importlib.metadata.distribution(_PACKAGE).locate_file("nvidia/cuda_nvrtc/lib")
    library = ctypes.CDLL(f"{path}/libnvrtc.so.12")

    def fetch(program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        library[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        library[f"nvrtcGet{what}"](program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    def handle(request: Message) -> Message:
        program, words = ctypes.c_void_p(), [option.encode() for option in request["options"]]
        source, options = request["source"].encode(), (ctypes.c_char_p * len(words))(*words)
        library.nvrtcCreateProgram(ctypes.byref(program), source, b"kernel.cu", 0, None, None)
        try:
            status = library.nvrtcCompileProgram(program, len(words), options)
            log = fetch(program, "ProgramLog").decode().rstrip("\0")
            if status:
                errors = [line for line in log.splitlines() if re.search("error|fatal", line)]
                return {"error": f"NVRTC: {errors[0] if errors else status}"}
            cubin = base64.b64encode(fetch(program, "CUBIN")).decode()
            return {"log": log, "cubin": cubin, "ptx": fetch(program, "PTX").decode().rstrip("\0")}
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))

    return handle


if __name__ == "__main__":
    serve(_set_up)
