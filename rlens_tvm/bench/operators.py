"""The entrants in a race of a user's operator: our kernel, its file's torch, and MetaSchedule."""

import runpy
from functools import partial
from typing import Any

import numpy as np
import torch

from rlens_tvm.backends.cpu.compute.prim_func import as_function, read_compute
from rlens_tvm.backends.cpu.user_schedule import run_stock
from rlens_tvm.bench.meta_schedule import tuned_calls
from rlens_tvm.bench.standings import Peer
from rlens_tvm.ops import compute_reference
from rlens_tvm.ops.reference import make_inputs
from rlens_tvm.ops.workload import Stress
from rlens_tvm.runtime.kernel import Kernel
from rlens_tvm.search.packs.gpu_race import NARROW_SLACK, SLACK
from rlens_tvm.support.errors import quote


def entrants(
    path: str, fixed: tuple[int, ...], kernel: Kernel, threads: int, tuner: Any
) -> list[Peer]:
    """Each one's results are checked first."""
    torch.set_num_threads(threads)
    if not callable(in_torch := (defined := runpy.run_path(path)).get("in_torch")):
        raise ValueError(f"{quote(path)} defines no function in_torch to race")
    function = as_function(defined["compute"]())
    compute = compute_reference.with_domains(read_compute(function, path), run_stock)
    inputs, tensors = make_inputs(compute, seed=1), compute.tensors[-compute.outputs :]
    outputs = tuple(np.empty(tensor.shape, tensor.dtype) for tensor in tensors)
    call = kernel.bind(*(inputs[n] for n in fixed)) if fixed else kernel
    others = (array for n, array in enumerate(inputs) if n not in fixed)
    peers = [
        Peer("ours", "", partial(call, *others, out=outputs if outputs[1:] else outputs[0])),
        Peer("torch", "eager", partial(in_torch, *map(torch.from_numpy, inputs))),
    ]
    checked = {peer.library: peer.call for peer in peers}
    if tuner:
        function = function.with_attr("layout_free_buffers", list(fixed))
        checked["MetaSchedule"], timed = tuned_calls(function, inputs, *tuner)
        peers.append(Peer("MetaSchedule", "", timed, ranked=False))
    wanted = list(compute_reference.expect(compute, 1, Stress.NONE, run_stock))
    for name, own in checked.items():
        results = got if isinstance(got := own(), tuple | list) else [got]
        for result, expected in zip(results, wanted, strict=True):
            sampled = np.asarray(result).ravel()[expected.positions]
            if problem := expected.mismatch(sampled, NARROW_SLACK if compute.is_narrow else SLACK):
                raise ValueError(f"{name}: {problem}")
    return peers
