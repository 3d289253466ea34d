"""The allocator's policy in rlens-cc. It is slow to load, so only a file that spills loads it."""

import os
from contextlib import closing
from functools import partial
from typing import Any

from rlens_tvm.backends.llc_protocol import Compilation, compile_once
from rlens_tvm.support.errors import InputError, WorkerError

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a build has its own use for the other cores

from rlens_tvm.backends.llc import BUILD_TIMEOUT, Llc
from rlens_tvm.ir.target import Target
from rlens_tvm.policy import one_pass
from rlens_tvm.policy.checkpoint import Checkpoint, find_checkpoint


def find_policy(name: str) -> Checkpoint:
    try:
        policy = find_checkpoint(name, ["stock"])
    except InputError as error:
        raise InputError(str(error).replace("--policy", "RLENS_POLICY")) from None
    assert policy is not None
    return policy


def code_with_policy(
    name: str, request: dict[str, Any], stock: Compilation, functions: list[str]
) -> bytes:
    """Asks it about those functions, as the optimiser left them."""
    policy, target = find_policy(name), Target(request["triple"].partition("-")[0], request["cpu"])
    policy.require_fit(target)
    request = {**request, "bitcode": stock.bitcode, "optimize": False}
    advisor = partial(one_pass.advise, policy)
    try:
        with closing(Llc(BUILD_TIMEOUT)) as llc:
            _, hints = llc.converse("", target, advisor, only=functions, **request)
        return compile_once(request | hints.to_json()).code if hints else stock.code
    except WorkerError:
        return stock.code
