"""What the helper in tvm_worker.py does for each request of builder.py."""

import hashlib

import numpy as np

from rlens_tvm.backends.catalog import backend_of, instantiate, parse_schedule
from rlens_tvm.backends.codegen import tvm_target
from rlens_tvm.backends.cpu import user_schedule
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.reference import make_inputs
from rlens_tvm.ops.user_schedule import UserSchedule
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.process import Message


def handle(request: Message) -> Message:
    target = Target.from_fields(request["target"])
    with tvm_target(target):
        if "path" not in request:
            return _lower(parse_workload(request["workload"]), target, request)
        function = user_schedule.read_function(request["path"], request["task"])
        tensors = tuple(user_schedule.tensors_of(function))
        workload = UserSchedule(request["path"], tensors=tensors, task=request["task"])
        if request["op"] == "lower":
            return _lower(workload, target, request)
    if request["op"] == "inspect":
        fingerprint = hashlib.sha256(function.script().encode()).hexdigest()[:16]
        flops = user_schedule.count_flops(function)
        return {"fingerprint": fingerprint, "tensors": workload.tensors, "flops": flops}
    inputs = make_inputs(workload, request["seed"])
    output = user_schedule.stock_output(function, inputs, workload.tensors[-1]).ravel()
    return {"values": output[request["positions"]].astype(np.float64).tolist()}


def _lower(workload: Workload, target: Target, request: Message) -> Message:
    template = instantiate(workload, target, parse_schedule(request["schedule"]))
    packer_on = request["packer_on"] and Target.from_fields(request["packer_on"])
    return backend_of(target).generate(template, packer_on, request["varying"])._asdict()
