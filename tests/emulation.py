"""Runs code for x86 dot-product instructions that this CPU may lack.

Only the instruction is replaced, by what Intel's manual says that it does, and LLVM splits the wide
vectors. So this checks our layouts and sums, and not LLVM's choice of encodings.
"""

import re
from dataclasses import replace

_CALL = r"@llvm\.x86\.(?:avx512|avx512bf16)\.(vpdpbusd|pmaddw\.d|dpbf16ps)\.(\d+)"
_WIDEN = "@llvm.x86.avx512.mask.vcvtph2ps.512"  # TVM's way to read float16, with every lane on
_WIDENING = """define internal <16 x float> @widen(<16 x i16> %bits, <16 x float>, i16, i32) {
  %halves = bitcast <16 x i16> %bits to <16 x half>
  %wide = fpext <16 x half> %halves to <16 x float>
  ret <16 x float> %wide
}"""


_PAIRS = "@llvm.x86.avx512.pmaddubs.w.512"


def _saturating_pairs():
    lines = ["define internal <32 x i16> @pairs(<64 x i8> %a, <64 x i8> %b) {"]
    lines += ["%x = zext <64 x i8> %a to <64 x i16>", "%y = sext <64 x i8> %b to <64 x i16>"]
    lines += ["%all = mul <64 x i16> %x, %y"]
    for n in range(2):
        picks = ", ".join(f"i32 {lane}" for lane in range(n, 64, 2))
        lines += [f"%p{n} = shufflevector <64 x i16> %all, <64 x i16> poison, <32 x i32> <{picks}>"]
    lines += ["%sum = call <32 x i16> @llvm.sadd.sat.v32i16(<32 x i16> %p0, <32 x i16> %p1)"]
    return "\n".join([*lines, "ret <32 x i16> %sum", "}"])


def _function(name, lanes):
    terms, element, extend, add, multiply = {
        "vpdpbusd": (4, "i8", ("zext", "sext"), "add", "mul"),
        "pmaddw.d": (2, "i16", ("sext", "sext"), "add", "mul"),
        "dpbf16ps": (2, "bfloat", ("fpext", "fpext"), "fadd", "fmul"),
    }[name]
    sums = f"<{lanes} x {'float' if element == 'bfloat' else 'i32'}>"
    operand, part = f"<{lanes * terms} x {element}>", f"<{lanes} x {element}>"
    first, total = ("", "zeroinitializer") if name == "pmaddw.d" else (f"{sums} %old, ", "%old")
    lines = [f"define internal {sums} @{name}.{lanes * 32}({first}{operand} %a, {operand} %b) {{"]
    for n in range(terms):
        picks = ", ".join(f"i32 {lane * terms + n}" for lane in range(lanes))
        for side, how in zip("ab", extend, strict=True):
            pair = f"{operand} %{side}, {operand} poison"
            lines.append(f"%{side}{n} = shufflevector {pair}, <{lanes} x i32> <{picks}>")
            lines.append(f"%wide_{side}{n} = {how} {part} %{side}{n} to {sums}")
        lines.append(f"%product{n} = {multiply} {sums} %wide_a{n}, %wide_b{n}")
        lines.append(f"%sum{n} = {add} {sums} {total}, %product{n}")
        total = f"%sum{n}"
    return "\n".join([*lines, f"ret {sums} {total}", "}"])


def for_this_cpu(shop, lowered):
    calls = set(re.findall(_CALL, lowered.ir))
    assert len(calls) == ("@llvm.x86." in lowered.ir)  # a filter may meet nothing but padding
    stand_ins = [_function(name, int(bits) // 32) for name, bits in calls]
    ir = lowered.ir.replace(_PAIRS, "@pairs").replace(_WIDEN, "@widen")
    ir = "\n".join([ir, *stand_ins, _saturating_pairs(), _WIDENING])
    ir = re.sub(r'"target-(cpu|features)"="[^"]*"', "", re.sub(_CALL, r"@\1.\2", ir))
    return shop.builder.emit(replace(lowered, ir=ir, target=shop.target))
