"""C and C++ to LLVM IR, with the clang in Zig's package."""

import re
import subprocess
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from rlens_tvm.ir.target import Target
from rlens_tvm.ops.function import IR_SUFFIXES
from rlens_tvm.support.errors import InputError, WorkerTimeout, as_bad_input, quote
from rlens_tvm.support.toolchain import HOST, clang, foreign_headers
from rlens_tvm.support.zig import OUT, ToolFailed, made_by

MAX_IR_BYTES = 40 << 20  # in base64 it has to fit one request to rlens-llc
# These would act on clang's own back end, which a function to tune never meets.
_FOR_THE_BACK_END = re.compile(
    r"-m(tls-dialect=(?!gnu$)|cmodel=(?!small)|branches-within|align-branch|pad-max|outline$).*"
    r"|-f(emulated-tls|no-(pic|PIC)|align-loops|split-machine|basic-block-|enable-ipra).*|-Wa,.*"
)


def cpu_flags(target: Target) -> list[str]:
    features = (("-Xclang", "-target-feature", "-Xclang", feature) for feature in target.mattr)
    name = f"-m{'arch' if target.arch == 'x86_64' else 'cpu'}={target.mcpu}"
    return [name, *(word for words in features for word in words)]


def clang_command(target: Target) -> list[str]:
    """clang, set for the target. Flags that are added later override these."""
    headers = foreign_headers(target.arch) if target.arch != HOST else []
    return [*clang(target.arch), "-O3", *cpu_flags(target), *headers]


def read_source(path: Path, cflags: Sequence[str], target: Target, timeout: float) -> bytes:
    """LLVM IR as text or bitcode. Paths in `cflags` start from the source's folder."""
    for flag in filter(_FOR_THE_BACK_END.fullmatch, cflags):
        raise InputError(f"{quote(flag)} cannot be honoured in cflags; tune a [[program]] instead")
    if path.suffix.lower() in IR_SUFFIXES:
        return read_ir(path)
    flags = *cflags, "-fPIC", "-c", "-emit-llvm", f"./{path.name}", "-o", OUT
    try:
        with made_by([*clang_command(target), *flags], {}, path.parent, timeout) as module:
            return read_ir(module)
    except subprocess.TimeoutExpired:
        raise InputError(f"clang took over {timeout:g} s on {quote(path)}") from None
    except ToolFailed as error:
        lines = error.said.splitlines()
        cause = next((line for line in lines if "error:" in line), lines[0])
        raise InputError(f"cannot compile {quote(path)}: {cause}") from None


def read_ir(path: Path) -> bytes:
    with as_bad_input(f"cannot read {quote(path)}"), path.open("rb") as file:
        content = file.read(MAX_IR_BYTES + 1)
    if len(content) > MAX_IR_BYTES:
        raise InputError(f"{quote(path)} is over the limit of {MAX_IR_BYTES >> 20} MiB of IR")
    return content.removeprefix(b"\xef\xbb\xbf")


def read_own_c(text: str, target: Target, timeout: float, *flags: str) -> bytes:
    """Bitcode from C that we wrote, over native/model/. Nothing in it is a user's text."""
    own = f"-I{resources.files('rlens_tvm.native')}", "-fno-math-errno", "-fno-stack-protector"
    more = "-w", "-fbracket-depth=4096", "-fPIC", "-c", "-emit-llvm", "steps.c", "-o", OUT
    try:
        with made_by(
            [*clang_command(target), *own, *flags, *more], {"steps.c": text.encode()}, None, timeout
        ) as module:
            return module.read_bytes()
    except subprocess.TimeoutExpired:
        raise WorkerTimeout(f"clang took over {timeout:g} s") from None
