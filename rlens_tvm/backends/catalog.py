"""Finds the back end for a target, and the templates for a workload."""

import hashlib
import importlib.metadata
import inspect
import re
import zlib
from functools import cache
from pathlib import Path
from typing import Any

from rlens_tvm.backends.base import Backend, TargetRequest
from rlens_tvm.backends.cpu.backend import CpuBackend
from rlens_tvm.backends.cpu.compute.plan import plan_of
from rlens_tvm.backends.cpu.compute.steps import Call
from rlens_tvm.backends.cuda.backend import CudaBackend
from rlens_tvm.backends.llc import EXECUTABLE
from rlens_tvm.backends.template import Template
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.spec import split_spec, whole_number
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.compute import Compute
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import InputError

BACKENDS: dict[str, Backend] = {backend.kind: backend for backend in (CpuBackend(), CudaBackend())}
FAMILIES = {name: f for each in BACKENDS.values() for f in each.families for name in f.variants()}


def backend_of(target: Target | TargetRequest) -> Backend:
    return BACKENDS[target.kind]


def searched(workload: Workload) -> Workload:
    """A user's operator has the schedules of its leading step, which may be a family's."""
    lead = plan_of(workload).lead if isinstance(workload, Compute) else None
    return lead.workload if isinstance(lead, Call) else workload


def families(workload: Workload, kind: str) -> dict[str, type[Template[Any]]]:
    return {name: f for f in BACKENDS[kind].families for name in f.variants(searched(workload))}


def templates(
    workload: Workload, target: Target, threads: int, *, winograd: bool = True
) -> list[Template[Any]]:
    workload = searched(workload)
    usable = (family for family in backend_of(target).families if family.applies(workload))
    every = (template for family in usable for template in family.space(workload, target, threads))
    return [template for template in every if winograd or not rounds_more(template.name)]


@cache
def rounds_more(name: str) -> bool:
    """Whether such schedules round more than a direct sum does. --no-winograd leaves them out."""
    parts = FAMILIES[name], *FAMILIES[name].variants()[name].values()
    return any(part.rounds_more for part in parts)


def family_for(workload: Workload, schedule: Schedule, kind: str) -> type[Template[Any]]:
    if schedule.family not in (usable := families(workload, kind)):
        raise InputError(
            f"a {schedule.family} schedule cannot compute {workload} on a "
            f"{BACKENDS[kind].chip}; use {', '.join(usable)}"
        )
    return usable[schedule.family]


def instantiate(workload: Workload, target: Target, schedule: Schedule) -> Template[Any]:
    family = family_for(workload, schedule, target.kind)
    fields = family.variants()[schedule.family] | dict(schedule.knobs)
    return family(searched(workload), target, **fields)


def parse_schedule(text: str) -> Schedule:
    ranges = {name: family.knob_ranges() for name, family in FAMILIES.items()}
    name, given = split_spec(text, "schedule", ranges)
    knobs = {
        key: whole_number(key, given[key], *limits)
        if key in given
        else getattr(FAMILIES[name], key)
        for key, limits in ranges[name].items()
    }
    return Schedule(name, tuple(knobs.items()))


@cache
def revision(kind: str) -> str:
    """A hash of all that one back end's code comes from. While it stays, so does the code."""
    here, folder = Path(__file__).parent, Path(inspect.getfile(type(BACKENDS[kind]))).parent
    shared = (*here.glob("*.py"), *here.parent.glob("ops/*.py"), *here.parent.glob("ir/*.py"))
    shared += tuple(here.parent.glob("native/model/*.h"))
    own = sorted((*shared, *folder.rglob("*.py"), *folder.glob("*.cuh")))
    texts = (re.sub(rb"(?m)^\s*(# |//).*\n", b"", path.read_bytes()) for path in own)
    tools = importlib.metadata.version("apache-tvm"), zlib.crc32(EXECUTABLE.read_bytes())
    return hashlib.sha256(b"".join(texts) + str(tools).encode()).hexdigest()[:16]
