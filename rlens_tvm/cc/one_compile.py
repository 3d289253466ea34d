"""What the policy does for one file of a program, with no counts and no timing."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rlens_tvm.backends.llc_protocol import Compilation, compile_once

if TYPE_CHECKING:
    from rlens_tvm.ir.decisions import Hints

# Asking about the allocator costs more than the rest of a compile, so it is asked only about a
# function whose hot loop has this share of spills and reloads.
_STRAINED = 0.125


class Advised(NamedTuple):
    compiled: Compilation
    hints: "Hints | None" = None
    seconds: Mapping[str, float] = {}  # that the policy took on each function


def compile_with_policy(name: str, request: dict[str, Any], *, thorough: bool = False) -> Advised:
    """`name` is "stock", "learned" or a checked file. If `thorough`, any spill is asked about."""
    if name.lower() == "stock":
        return Advised(compile_once(request))
    compiled = compile_once(request | {"ask": ["bitcode"]})
    asked = [function for function, share in compiled.spilling.items() if share >= _STRAINED]
    if thorough:
        codes = {function: report["code"] for function, report in compiled.reports.items()}
        asked = [function for function, code in codes.items() if code["spills"] + code["reloads"]]
    if not asked:
        return Advised(compiled)
    from rlens_tvm.cc.allocator_advice import ask_policy

    return Advised(compiled, *ask_policy(name, request, compiled, asked))
