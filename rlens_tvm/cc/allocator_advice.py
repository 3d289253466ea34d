"""The allocator's policy in rlens-cc. It is slow to load, so only a file that spills loads it."""

import time
from contextlib import closing, suppress
from typing import Any

from rlens_tvm.backends.llc import BUILD_TIMEOUT, Llc, Look
from rlens_tvm.backends.llc_protocol import Compilation, compile_once
from rlens_tvm.ir.decisions import STOCK, Advice, Hints
from rlens_tvm.ir.target import Target
from rlens_tvm.policy import one_pass
from rlens_tvm.policy.checkpoint import find_checkpoint
from rlens_tvm.support.errors import WorkerError


def ask_policy(
    name: str, request: dict[str, Any], compiled: Compilation, functions: list[str]
) -> tuple[Hints, dict[str, float]]:
    """About those functions, as the optimiser left them. `compiled` gets the hinted code."""
    policy, seconds = find_checkpoint(name, []), dict[str, float]()
    target = Target(request["triple"].partition("-")[0], request["cpu"])
    assert policy is not None
    policy.require_fit(target)

    def advisor(function: str, size: int, look: Look) -> Advice:
        began = time.monotonic()
        advice = one_pass.advise(policy, function, size, look)
        seconds[function] = time.monotonic() - began
        return advice

    request = {**request, "bitcode": compiled.bitcode, "optimize": False}
    with suppress(WorkerError), closing(Llc(BUILD_TIMEOUT)) as llc:
        if hints := llc.converse("", target, advisor, only=functions, **request)[1]:
            hinted = compile_once(request | hints.to_json())
            compiled.code, compiled.reports = hinted.code, hinted.reports
        return hints, seconds
    return STOCK, seconds
