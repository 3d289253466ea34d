"""What the helper in tvm_worker.py does for each request of builder.py."""

from dataclasses import fields

import numpy as np

from rlens_tvm.backends.catalog import backend_of, instantiate, parse_schedule
from rlens_tvm.backends.codegen import tvm_target
from rlens_tvm.backends.cpu import user_schedule
from rlens_tvm.ir.stages import Unscheduled
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.user_schedule import UserSchedule
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.process import Message


def handle(request: Message) -> Message:
    if request["op"] == "run":  # the arrays come and go in a file
        with np.load(request["arrays"]) as given:
            inputs = list(given.values())
        stage = Unscheduled.from_json(request["stage"])
        np.savez(request["arrays"], *user_schedule.run_stock(stage, inputs))
        return {}
    target = Target.from_fields(request["target"])
    with tvm_target(target):
        if request["op"] == "inspect":
            found = user_schedule.read_file(request["path"], request["task"])
            return {field.name: getattr(found, field.name) for field in fields(found)}
        workload: Workload
        if "source" in request:
            tensors = tuple(map(Tensor.from_json, request["tensors"]))
            workload = UserSchedule(request["workload"], tensors=tensors, source=request["source"])
        else:
            workload = parse_workload(request["workload"])
        template = instantiate(workload, target, parse_schedule(request["schedule"]))
        packer_on = request["packer_on"] and Target.from_fields(request["packer_on"])
        return backend_of(target).generate(template, packer_on, request["varying"])._asdict()
