"""Brings a user's function under the kernel contract, with entry points written in LLVM IR."""

import struct
from collections.abc import Sequence

import numpy as np

from rlens_tvm.backends.llc import Defined
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ops.function import Argument, Function
from rlens_tvm.support.errors import InputError, quote

RESULTS: dict[str, DType | None] = {d.llvm: d for d in DType if not d.startswith("uint")}
RESULTS |= {"void": None, "i1": DType.UINT8}
_LISTED = 20


def find(function: Function, defined: Sequence[Defined]) -> Defined:
    """By its symbol, its C++ name, or that name with its parameters where it is overloaded."""
    where, wanted = quote(function.path), function.name.replace(" ", "")
    exported = [d for d in defined if d.callable]
    found = [d for d in exported if wanted in (d.symbol, d.name.replace(" ", ""))]
    found = found or [d for d in exported if d.name.partition("(")[0] == wanted]
    if len(found) > 1:
        choices = "; ".join(d.name for d in found)
        raise InputError(f"{quote(function.name)} is overloaded in {where}; name one of {choices}")
    if not found:
        names = list(dict.fromkeys(d.name.partition("(")[0] for d in exported)) or ["none"]
        listed = ", ".join(names[:_LISTED]) + ", ..." * (len(names) > _LISTED)
        raise InputError(f"{where} exports no function {quote(function.name)}; it has {listed}")
    _require_match(function, found[0])
    return found[0]


def _require_match(function: Function, callee: Defined) -> None:
    name, given = quote(function.name), function.arguments
    if callee.result not in RESULTS or {"struct", "..."} & set(callee.parameters):
        raise InputError(f"{name} must take only pointers and numbers, and return at most a number")
    if len(given) != len(callee.parameters):
        raise InputError(f"{name} takes {len(callee.parameters)} arguments, not {len(given)}")
    for number, (argument, kind) in enumerate(zip(given, callee.parameters, strict=True), 1):
        is_bool = kind == "i1" and _ir_type(argument) == "i8" and argument.value in (0, 1)
        if kind != _ir_type(argument) and not is_bool:
            takes = "an array" if kind == "ptr" else RESULTS.get(kind, kind)
            got = "an array" if argument.shape else argument.dtype
            raise InputError(f"argument {number} of {name} is {takes}, but args gives {got}")
    if callee.result == "void" and all(array.role == "in" for array in function.arrays):
        raise InputError(f'{name} has no result to check: give an array the role "out" or "inout"')


def _ir_type(argument: Argument) -> str:
    return "ptr" if argument.shape else argument.dtype.llvm


def _number(argument: Argument, kind: str) -> str:
    if argument.dtype.is_float:
        with np.errstate(over="ignore"):
            exact = float(np.array(argument.value, argument.dtype))
        return f"{kind} 0x{struct.pack('>d', exact).hex()}"
    widened = "signext" if argument.dtype.startswith("int") and kind != "i1" else "zeroext"
    return f"{kind} {widened if argument.dtype.nbytes < 4 else ''} {argument.value}"


def entry_points(function: Function, callee: Defined, pack: str, run: str) -> str:
    """IR to append after optimising, so that the arguments' values never reach the function."""
    lines = []
    for n in range(len(function.arrays)):
        lines.append(f"%at{n} = getelementptr ptr, ptr %tensors, i64 {n}")
        lines.append(f"%array{n} = load ptr, ptr %at{n}")
    arrays = (f"ptr %array{n}" for n in range(len(function.arrays)))
    passed = [
        next(arrays) if argument.shape else _number(argument, kind)
        for argument, kind in zip(function.arguments, callee.parameters, strict=True)
    ]
    symbol = "".join(f"\\{byte:02x}" for byte in callee.symbol.encode())
    call = f'call {callee.result} @"{symbol}"({", ".join(passed)})'
    if callee.result == "void":
        lines.append(call)
    else:
        lines += [f"%result = {call}", f"store {callee.result} %result, {next(arrays)}"]
    parameters = "(ptr %tensors, ptr %packed, ptr %scratch, i64 %thread, i64 %threads)"
    return "\n".join(
        [
            f"define void @{pack}{parameters} {{ ret void }}",
            f"define void @{run}{parameters} {{",
            "%first = icmp eq i64 %thread, 0",
            "br i1 %first, label %work, label %done",
            *("work:", *lines, "br label %done"),
            *("done:", "ret void", "}\n"),
        ]
    )
