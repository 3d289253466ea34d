"""The instructions that add several narrow products to each 32-bit sum at once.

TVM cannot spell all their types, so its code calls a function of that name, which is defined here
in LLVM IR and inlined.
"""

from collections.abc import Iterable
from typing import NamedTuple

from rlens_tvm.backends.llc_protocol import encode
from rlens_tvm.ir.dtypes import BFLOAT16, INT8, UINT8, DType
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.weighted_sum import WeightedSum


class Dots(NamedTuple):
    name: str
    data: DType  # the types that it multiplies
    weights: DType
    depth: int  # the products that it adds to each sum
    intrinsic: str = ""  # LLVM's, with {bits} for the width of a vector
    accumulates: bool = True  # if not, an addition follows, and its operand takes a register
    rows: int = 1  # of the data, that it takes at once

    @property
    def symbol(self) -> str:
        return f"rlens_{self.name}"


_INT16 = DType.INT16
VPDPBUSD = Dots("vpdpbusd", UINT8, INT8, 4, "x86.avx512.vpdpbusd.{bits}")
# pmaddubsw saturates its pairs at 16 bits, so it is exact only for small weights.
PMADDUBSW = Dots("pmaddubsw", UINT8, INT8, 4, "x86.{pmaddwd}", accumulates=False)
# The same, but it leaves each word as two sums of 16 bits. Products with nibbles fit there.
PAIRS = Dots("pairs", UINT8, INT8, 4, accumulates=False)
PMADDWD = Dots("pmaddwd", _INT16, _INT16, 2, "x86.{pmaddwd}", accumulates=False)
SDOT = Dots("sdot", INT8, INT8, 4, "aarch64.neon.sdot.v4i32.v16i8")
SMMLA = Dots("smmla", INT8, INT8, 8, "aarch64.neon.smmla.v4i32.v16i8", rows=2)
PLAIN = Dots("plain", _INT16, _INT16, 1)  # LLVM chooses; on AArch64 it is smlal
VDPBF16PS = Dots("vdpbf16ps", BFLOAT16, BFLOAT16, 2, "x86.avx512bf16.dpbf16ps.{bits}")
BFDOT = Dots("bfdot", BFLOAT16, BFLOAT16, 2, "aarch64.neon.bfdot.v4f32.v8bf16")

_INSTRUCTIONS = VPDPBUSD, PMADDUBSW, PAIRS, PMADDWD, SDOT, SMMLA, VDPBF16PS, BFDOT
_BY_SYMBOL = {dots.symbol: dots for dots in _INSTRUCTIONS}
_PMADDWD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
_PMADDUBSW = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}


def dots_for(w: WeightedSum, target: Target, rows: int = 1) -> Dots | None:
    """The best that the target has for a tile of so many rows."""
    has = set(target.features).__contains__
    if w.dtype == BFLOAT16:
        return VDPBF16PS if has("avx512bf16") else BFDOT if has("bf16") else None
    if target.arch == "aarch64":
        return SMMLA if has("i8mm") and rows % 2 == 0 else SDOT if has("dotprod") else PLAIN
    pairs = PMADDUBSW if w.clip_b and has("ssse3") else PMADDWD
    if target.isa == "avx512":
        return VPDPBUSD if has("avx512vnni") else pairs if has("avx512bw") else PLAIN
    return VPDPBUSD if has("avxvnni") else pairs


def dots_of_halves(target: Target) -> Dots:
    lacks = target.arch == "aarch64" or (
        target.isa == "avx512" and "avx512bw" not in target.features
    )
    return PLAIN if lacks else PMADDWD


def dots_of_nibbles(target: Target) -> Dots | None:
    """For values under 16 times int8."""
    needs = {"avx512": ("avx512vnni", "avx512bw"), "avx2": ("avxvnni", "avx2")}
    features = (*needs.get(target.isa, ("", "ssse3")), "dotprod")
    found = zip(features, (VPDPBUSD, PAIRS, SDOT), strict=True)
    return next((dots for feature, dots in found if feature in target.features), None)


def definitions(symbols: Iterable[str], lanes: int) -> list[str]:
    """A module for each, in base64."""
    return [encode(_definition(_BY_SYMBOL[name], lanes).encode()) for name in sorted(symbols)]


def _definition(dots: Dots, lanes: int) -> str:
    words, sums = f"<{lanes} x i32>", f"<{lanes} x {dots.data.wide.llvm}>"
    operand = f"<{lanes * 4 // dots.data.nbytes} x {dots.data.llvm}>"
    name = "@llvm." + dots.intrinsic.format(bits=32 * lanes, pmaddwd=_PMADDWD[32 * lanes])
    halves, multiply = f"<{2 * lanes} x i16>", f"@llvm.x86.{_PMADDUBSW[32 * lanes]}"
    if dots.accumulates:
        body = f"%new = call {sums} {name}({sums} %old, {operand} %x, {operand} %y)"
    elif dots == PAIRS:
        body = f"""%pairs = call {halves} {multiply}({operand} %x, {operand} %y)
  %before = bitcast {sums} %old to {halves}
  %after = add {halves} %before, %pairs
  %new = bitcast {halves} %after to {sums}"""
    elif dots == PMADDUBSW:
        body = f"""%pairs = call {halves} {multiply}({operand} %x, {operand} %y)
  %dots = call {sums} {name}({halves} %pairs, {halves} splat (i16 1))
  %new = add {sums} %old, %dots"""
    else:
        body = f"%dots = call {sums} {name}({operand} %x, {operand} %y)\n"
        body += f"  %new = add {sums} %old, %dots"
    return f"""define {sums} @{dots.symbol}({sums} %old, {words} %a, {words} %b) alwaysinline {{
  %x = bitcast {words} %a to {operand}
  %y = bitcast {words} %b to {operand}
  {body}
  ret {sums} %new
}}"""
