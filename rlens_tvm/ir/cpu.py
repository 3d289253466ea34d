"""Reads the words of native/cpu.h: which CPU this is and which instructions it may run."""

import re
import struct
from collections.abc import Sequence

# Positions in the word list: four words for each CPUID leaf, then XCR0.
_SIGNATURE, _BRAND, _XCR0 = 4, 20, 32
_1C, _7B, _7C, _7D, _71A, _71D, _E1C = 6, 9, 10, 11, 12, 15, 18  # named for a leaf and a register
_MIDR = 4
_YMM, _ZMM, _APX = 0x6, 0xE6, 1 << 19  # register state that the system must have switched on

# The features that LLVM may use unasked, by its names: (word, state needed) -> {name: bit}.
_FEATURE_BITS = {
    (_1C, 0): {"sse3": 0, "ssse3": 9, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23},
    (_1C, _YMM): {"fma": 12, "avx": 28, "f16c": 29},
    (_7B, 0): {"bmi": 3, "bmi2": 8},
    (_7B, _YMM): {"avx2": 5},
    (_7B, _ZMM): {"avx512f": 16, "avx512dq": 17, "avx512ifma": 21, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    (_7C, 0): {"gfni": 8},
    (_7C, _ZMM): {"avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11, "avx512bitalg": 12}
    | {"avx512vpopcntdq": 14},
    (_7D, _ZMM): {"avx512fp16": 23},
    (_71A, _YMM): {"avxvnni": 4, "avxifma": 23},
    (_71A, _ZMM): {"avx512bf16": 5},
    (_71D, _YMM): {"avxneconvert": 5},
    (_71D, _ZMM): {"avx10.1": 19},
    (_71D, _APX): {"egpr": 21},
    (_E1C, 0): {"lzcnt": 5, "sse4a": 6, "tbm": 21},
    (_E1C, _YMM): {"xop": 11, "fma4": 16},
}
# The same for ARM: bits of HWCAP, and from 64 on those of HWCAP2.
_ARM_BITS = {"lse": 8, "fullfp16": 10, "complxnum": 14, "rcpc": 15, "sha3": 17, "dotprod": 20}
_ARM_BITS |= {"sve": 22, "fp16fml": 23, "rcpc-immo": 26, "sve2": 65, "fptoint": 72, "i8mm": 77}
_ARM_BITS |= {"bf16": 78, "sme": 87, "cssc": 98, "mops": 107}
FEATURES = {
    "x86_64": frozenset(name for bits in _FEATURE_BITS.values() for name in bits),
    "aarch64": frozenset(_ARM_BITS),
}

_AMD = {0x17: ("znver2",), 0x19: ("znver4", "znver3"), 0x1A: ("znver5",)}
_INTEL = ("sapphirerapids", "icelake-server", "skylake-avx512", "alderlake", "skylake")
_LEVELS = ("x86-64-v4", "x86-64-v3", "x86-64-v2", "x86-64")
# By CPUID's family, and the models in it.
_X86_CORES: dict[str, tuple[int, Sequence[int]]] = {
    "haswell": (6, (0x3C, 0x3D, 0x3F, 0x45, 0x46, 0x47, 0x4F, 0x56)),
    "skylake": (6, (0x4E, 0x5E, 0x8E, 0x9E, 0xA5, 0xA6)),
    "skylake-avx512": (6, (0x55,)),
    "icelake-server": (6, (0x6A, 0x6C, 0x7D, 0x7E, 0x8C, 0x8D, 0xA7)),
    "alderlake": (6, (0x97, 0x9A, 0xAA, 0xB7, 0xBA, 0xBF)),
    "sapphirerapids": (6, (0x8F, 0xAD, 0xAE, 0xCF)),
    "znver2": (0x17, range(0x100)),
    "znver3": (0x19, (*range(0x10), *range(0x20, 0x60))),
    "znver4": (0x19, range(0x100)),
    "znver5": (0x1A, range(0x100)),
}
# By MIDR's implementer and part number.
_ARM_CORES = {
    (0x41, 0xD03): "cortex-a53",
    (0x41, 0xD05): "cortex-a55",
    (0x41, 0xD07): "cortex-a57",
    (0x41, 0xD08): "cortex-a72",
    (0x41, 0xD09): "cortex-a73",
    (0x41, 0xD0A): "cortex-a75",
    (0x41, 0xD0B): "cortex-a76",
    (0x41, 0xD0C): "neoverse-n1",
    (0x41, 0xD0D): "cortex-a77",
    (0x41, 0xD40): "neoverse-v1",
    (0x41, 0xD41): "cortex-a78",
    (0x41, 0xD42): "cortex-a78ae",
    (0x41, 0xD49): "neoverse-n2",
    (0x41, 0xD4F): "neoverse-v2",
    (0x41, 0xD83): "neoverse-v3ae",
    (0x4E, 0x004): "carmel",
}


def features(arch: str, words: Sequence[int]) -> frozenset[str]:
    if arch == "aarch64":
        return frozenset(n for n, bit in _ARM_BITS.items() if words[bit // 32] >> bit % 32 & 1)
    return frozenset(
        name
        for (word, state), bits in _FEATURE_BITS.items()
        for name, bit in bits.items()
        if words[word] >> bit & 1 and words[_XCR0] & state == state
    )


def evidence(arch: str, feature: str) -> list[tuple[int, int]]:
    """The words, and the bits that must all be set in each, on a CPU that has the feature."""
    if arch == "aarch64":
        return [(_ARM_BITS[feature] // 32, 1 << _ARM_BITS[feature] % 32)]
    (word, state), bits = next(item for item in _FEATURE_BITS.items() if feature in item[1])
    return [(word, 1 << bits[feature]), (_XCR0, state)]


def brand(arch: str, words: Sequence[int]) -> str:
    if arch == "aarch64":
        return arm_core(words[_MIDR])
    name = struct.pack("<12I", *words[_BRAND:_XCR0]).decode("ascii", "replace").strip("\0 ")
    return f"{name} ({words[_SIGNATURE]:x})"


def core_of(cpu: str) -> str:
    """LLVM's name for the core of the CPU with that `brand`, or nothing if we do not know it."""
    if not (found := re.search(r"\(([0-9a-f]+)\)$", cpu)):
        return cpu if cpu in _ARM_CORES.values() else ""
    word = int(found[1], 16)
    family, model = (word >> 8 & 0xF) + (word >> 20 & 0xFF), word >> 4 & 0xF | word >> 12 & 0xF0
    fitting = (
        name for name, (own, models) in _X86_CORES.items() if own == family and model in models
    )
    return next(fitting, "")


def arm_core(midr: int) -> str:
    maker, part = midr >> 24 & 0xFF, midr >> 4 & 0xFFF
    return _ARM_CORES.get((maker, part), f"ARM core {maker:#04x}:{part:#05x}")


def llvm_names(arch: str, words: Sequence[int]) -> tuple[str, ...]:
    """LLVM's names that may fit this CPU, best first. A hypervisor can hide features of any."""
    if arch == "aarch64":
        return arm_names(arm_core(words[_MIDR]))
    vendor = struct.pack("<3I", words[1], words[3], words[2])
    family = (words[_SIGNATURE] >> 8 & 0xF) + (words[_SIGNATURE] >> 20 & 0xFF)
    if vendor == b"AuthenticAMD":
        return _AMD.get(family, ()) + _LEVELS
    return (_INTEL if vendor == b"GenuineIntel" else ()) + _LEVELS


def arm_names(core: str) -> tuple[str, ...]:
    return (core if core in _ARM_CORES.values() else "generic",)
