"""C and C++ to LLVM IR, with the clang in Zig's package."""

import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rlens_tvm.ir.target import Target
from rlens_tvm.ops.function import IR_SUFFIXES
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.toolchain import HOST, clang, foreign_headers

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
    with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
        out = Path(folder, "out.bc")
        flags = [*cflags, "-fPIC", "-c", "-emit-llvm", f"./{path.name}", "-o", str(out)]
        try:
            done = subprocess.run(
                [*clang_command(target), *flags],
                cwd=path.parent,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"clang took over {timeout:g} s on {quote(path)}") from None
        if done.returncode or not out.exists():
            ending = (
                signal.strsignal(-done.returncode) if done.returncode < 0 else "it said nothing"
            )
            lines = done.stderr.splitlines() or [f"clang cannot write {quote(out)}: {ending}"]
            cause = next((line for line in lines if "error:" in line), lines[0])
            raise InputError(f"cannot compile {quote(path)}: {cause}")
        return read_ir(out)


def read_ir(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_IR_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {quote(path)}: {error.strerror}") from None
    if len(content) > MAX_IR_BYTES:
        raise InputError(f"{quote(path)} is over the limit of {MAX_IR_BYTES >> 20} MiB of IR")
    return content.removeprefix(b"\xef\xbb\xbf")
