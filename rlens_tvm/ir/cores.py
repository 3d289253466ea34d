"""What we know of a CPU's core, for the cycle and reward models, from its maker's manuals."""

from typing import NamedTuple

from rlens_tvm.ir.report import Core


class Properties(NamedTuple):
    width: float  # instructions renamed in a cycle
    vector_loads: float  # in a cycle, of up to 256 bits
    vector_stores: float
    wide_loads: float  # of 512 bits
    wide_stores: float
    wide_speed: float = 1.0  # of 512-bit arithmetic, over that in LLVM's model of the core
    chains: float = 1.0  # the length of a chain through the stack, over that in LLVM's model
    slow_jumps: bool = False  # a jump on a 32-byte boundary is decoded anew each time


_SKYLAKE, _GOLDEN_COVE = (
    Properties(4, 2, 1, 2, 1, chains=0.75, slow_jumps=True),
    Properties(6, 3, 2, 2, 1),
)
_KNOWN = {
    **dict.fromkeys(("skylake", "skylake-avx512", "cascadelake", "cooperlake"), _SKYLAKE),
    **dict.fromkeys(("alderlake", "raptorlake", "sapphirerapids", "emeraldrapids"), _GOLDEN_COVE),
    **dict.fromkeys(("haswell", "broadwell"), _SKYLAKE._replace(slow_jumps=False)),
    **dict.fromkeys(("icelake-client", "icelake-server", "tigerlake"), Properties(5, 2, 2, 2, 1)),
    "znver2": Properties(5, 2, 1, 1, 0.5),
    "znver3": Properties(6, 2, 1, 1, 0.5),
    "znver4": Properties(6, 2, 1, 1, 0.5),
    "znver5": Properties(8, 2, 2, 2, 1, wide_speed=2),  # LLVM models it as Zen 4
}
_WITHOUT_AVX512 = "skylake", "haswell", "broadwell", "alderlake", "raptorlake", "znver2", "znver3"


def properties_of(core: Core) -> Properties:
    return _KNOWN.get(core.name) or Properties(max(2, min(core.width, 6)), 2, 1, 1, 0.5)


def cores_for(core: Core) -> set[Properties]:
    """A baseline such as x86-64-v3 names no core, and its code may meet any that runs it."""
    if not core.name.startswith("x86-64"):
        return {properties_of(core)}
    unfit = _WITHOUT_AVX512 if core.name == "x86-64-v4" else ()
    return {properties for name, properties in _KNOWN.items() if name not in unfit}


def float_pipes(cpu: str) -> float:
    """How many pipes a mix of additions and multiply-adds keeps busy, as measured.

    Zen adds on two of its own. Zen 4 is taken for Zen 3, and other cores add on the multipliers'.
    """
    return {"znver3": 3.55, "znver4": 3.55, "znver5": 3.7}.get(cpu, 2.0)


def distance(a: Properties, b: Properties) -> float:
    """0 for like cores, and about 1 from Skylake to Zen 4."""
    return sum(abs(x - y) / max(x, y) for x, y in zip(a[:-1], b[:-1], strict=True)) * 0.6
