"""`predict_pressure`: asks the pressure model about schedules."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import pandas as pd

from rlens_tvm.backends import catalog
from rlens_tvm.backends.cpu.pressure import loop_features, predict_registers, shipped_model
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.backends.cpu.templates.sampled import Sampled
from rlens_tvm.backends.llc import Llc
from rlens_tvm.backends.targets import parse_cpu_target
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.support.errors import InputError


def predict_pressure(
    workload: str, schedules: str | Sequence[str], *, target: str = "llvm"
) -> pd.DataFrame:
    """What the model expects of each schedule's hot loop on a CPU. Nothing is compiled or run."""
    refusal = "predict_pressure is for CPUs; on a GPU, tune reports ptxas's own counts"
    is_one = isinstance(schedules, str) or not isinstance(schedules, Iterable)
    texts: list[Any] = [schedules] if is_one else list(schedules)
    for text in (workload, target, *texts):
        if not isinstance(text, str):
            kind = type(text).__name__
            raise InputError(f"the workload, schedules and target must be text, not {kind}")
    spec, request = parse_workload(workload), parse_cpu_target(target, refusal)
    if not (parsed := [catalog.parse_schedule(text) for text in texts]):
        raise InputError("give at least one schedule")
    if any(schedule.family == Sampled.family for schedule in parsed):
        raise InputError("the pressure model cannot see into a sampled schedule")
    with closing(Llc()) as llc:
        cpu = offline_target(request, llc)
    templates = [catalog.instantiate(spec, cpu, schedule) for schedule in parsed]
    excess, odds = predict_registers(shipped_model().registers, templates, loop_features(templates))
    return pd.DataFrame(
        {
            "schedule": list(map(str, parsed)),
            "limit": cpu.registers,
            "counted_pressure": [template.hot_loop.registers for template in templates],
            "predicted_pressure": cpu.registers + excess.astype(float),
            "predicted_to_spill": odds > 0,
        }
    )
