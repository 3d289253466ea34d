"""Finds which of a target's features some code uses, so that it demands no others of a CPU."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from rlens_tvm.backends.llc import Llc
from rlens_tvm.ir.decisions import Hints
from rlens_tvm.ir.target import Target
from rlens_tvm.support.errors import WorkerError

# Vector code is made of these, so it would be a waste to ask.
_VECTORS = frozenset(("sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "avx512f"))
_WITH_AVX2 = "bmi2"  # LLVM uses it in most kernels, and no CPU with AVX2 lacks it


class Unit(NamedTuple):
    ir: str
    hints: Hints
    code: bytes


def used_features(llc: Llc, target: Target, units: Iterable[Unit]) -> tuple[str, ...]:
    """A feature is unused if LLVM makes the very same code without it."""
    taken = _VECTORS | ({_WITH_AVX2} if "avx2" in target.features else set())
    unused = [name for name in target.features if name not in taken]
    for unit in units:
        unused = _dispensable(llc, target, unit, unused)
    return tuple(name for name in target.features if name not in unused)


def _dispensable(
    llc: Llc, target: Target, unit: Unit, asked: list[str], gone: Sequence[str] = ()
) -> list[str]:
    """Those of `asked` that can go together, with the ones that are `gone` already."""
    if not asked or _is_same_without(llc, target, unit, [*gone, *asked]):
        return asked
    if len(asked) == 1:
        return []
    first = _dispensable(llc, target, unit, asked[::2], gone)
    return first + _dispensable(llc, target, unit, asked[1::2], [*gone, *first])


def _is_same_without(llc: Llc, target: Target, unit: Unit, features: Sequence[str]) -> bool:
    off = [f"-{name}" for name in features]
    # A function's own list takes the place of the target's.
    ir = re.sub(r'("target-features"="[^"]+)', rf"\1,{','.join(off)}", unit.ir)
    ir = ir.replace('"target-features"=""', f'"target-features"="{",".join(off)}"')
    try:
        plainer = replace(target, mattr=(*target.mattr, *off))
        return llc.emit(ir, plainer, unit.hints).code == unit.code
    except WorkerError:
        return False
