"""The allocator's policy in rlens-cc. It is slow to load, so only a file that spills loads it."""

import os
from contextlib import closing
from typing import Any

from rlens_tvm.cc.unit import Refused, UnitCode, compile_unit
from rlens_tvm.support.errors import InputError

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a build has its own use for the other cores

from rlens_tvm.backends.llc import BUILD_TIMEOUT, Llc, Look
from rlens_tvm.ir.decisions import Advice
from rlens_tvm.ir.target import Target
from rlens_tvm.policy import one_pass
from rlens_tvm.policy.checkpoint import Checkpoint, find_checkpoint
from rlens_tvm.support.process import WorkerError


def find_policy(name: str) -> Checkpoint:
    try:
        policy = find_checkpoint(name, ["stock"])
    except InputError as error:
        raise InputError(str(error).replace("--policy", "RLENS_POLICY")) from None
    assert policy is not None
    return policy


def with_policy(
    name: str, request: dict[str, Any], stock: UnitCode, functions: list[str]
) -> UnitCode:
    policy, target = find_policy(name), Target(request["triple"].partition("-")[0], request["cpu"])
    policy.require_fit(target)
    request = {**request, "bitcode": stock.bitcode, "optimize": False}

    def advisor(function: str, size: int, look: Look) -> Advice:
        return one_pass.advise(policy, function, size, look)

    try:
        with closing(Llc(BUILD_TIMEOUT)) as llc:
            _, hints = llc.converse("", target, advisor, only=functions, **request)
        return stock._replace(code=compile_unit(request | hints.to_json()).code) if hints else stock
    except (WorkerError, Refused):
        return stock
