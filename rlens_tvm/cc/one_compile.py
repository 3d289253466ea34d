"""What the policy does for one file of a program, with no counts and no timing."""

from typing import Any

from rlens_tvm.cc.unit import UnitCode, compile_unit
from rlens_tvm.policy.header import SHIPPED, read_header

# Asking about the allocator costs more than the rest of a compile, so it is asked only about a
# function whose hot loop has this share of spills and reloads.
_STRAINED = 0.125


def compile_with_policy(name: str, request: dict[str, Any]) -> UnitCode:
    """`name` is "learned", or a policy file that has been checked."""
    models = read_header(SHIPPED if name.lower() == "learned" else name).get("models", {})
    if request["flags"]["level"] > 1:  # -O1 asks for a quick compile
        request = request | models.get("moves", {}).get("whole_files", {}).get(request["cpu"], {})
    compiled = compile_unit(request | {"optimize": True, "ask": ["bitcode"]})
    strained = [function for function, share in compiled.spilling.items() if share >= _STRAINED]
    if not strained:
        return compiled
    from rlens_tvm.cc.allocator_advice import with_policy

    return with_policy(name, request, compiled, strained)
