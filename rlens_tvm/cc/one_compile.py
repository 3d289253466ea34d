"""What the policy does for one file of a program, with no counts and no timing."""

from typing import Any

from rlens_tvm.backends.llc_protocol import Compilation, compile_once
from rlens_tvm.policy.whole_files import BY_CPU

# Asking about the allocator costs more than the rest of a compile, so it is asked only about a
# function whose hot loop has this share of spills and reloads.
_STRAINED = 0.125


def compile_with_policy(name: str, request: dict[str, Any]) -> Compilation:
    """`name` is "learned", or a policy file that has been checked."""
    if request["flags"]["level"] > 1:  # -O1 asks for a quick compile
        request = request | BY_CPU.get(request["cpu"], {})
    compiled = compile_once(request | {"optimize": True, "ask": ["bitcode"]})
    strained = [function for function, share in compiled.spilling.items() if share >= _STRAINED]
    if strained:
        from rlens_tvm.cc.allocator_advice import code_with_policy

        compiled.code = code_with_policy(name, request, compiled, strained)
    return compiled
