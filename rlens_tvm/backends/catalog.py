"""Finds the templates for a workload."""

import hashlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from rlens_tvm.backends.cpu.templates.depthwise import Depthwise
from rlens_tvm.backends.cpu.templates.direct import Direct
from rlens_tvm.backends.cpu.templates.dot import Dot
from rlens_tvm.backends.cpu.templates.gemm import Gemm
from rlens_tvm.backends.cpu.templates.own import Own
from rlens_tvm.backends.cpu.templates.planar import Planar
from rlens_tvm.backends.cpu.templates.sampled import Sampled
from rlens_tvm.backends.cpu.templates.softmax import Rows
from rlens_tvm.backends.cpu.templates.winograd import Winograd
from rlens_tvm.backends.cuda.templates.softmax import Lanes
from rlens_tvm.backends.cuda.templates.tensor import TensorCores
from rlens_tvm.backends.cuda.templates.tiled import Tiled
from rlens_tvm.backends.template import Template
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.spec import split_spec, whole_number
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.workload import Workload
from rlens_tvm.support.errors import InputError

# The pressure model knows a family by its position, so new ones go last.
FAMILIES: dict[str, type[Template[Any]]] = {
    template.family: template
    for template in (
        *(Gemm, Direct, Depthwise, Dot, Planar, Winograd, Own, Rows, Sampled),
        *(Tiled, TensorCores, Lanes),
    )
}


def _families(workload: Workload, on_gpu: bool) -> dict[str, type[Template[Any]]]:
    return {n: f for n, f in FAMILIES.items() if f.on_gpu == on_gpu and f.applies(workload)}


def templates(workload: Workload, target: Target, threads: int) -> Iterator[Template[Any]]:
    for family in _families(workload, bool(target.gpu)).values():
        yield from family.space(workload, target, threads)


def family_for(workload: Workload, schedule: Schedule, on_gpu: bool) -> type[Template[Any]]:
    if schedule.family not in (usable := _families(workload, on_gpu)):
        raise InputError(
            f"a {schedule.family} schedule cannot compute {workload} on a "
            f"{'GPU' if on_gpu else 'CPU'}; use {', '.join(usable)}"
        )
    return usable[schedule.family]


def instantiate(workload: Workload, target: Target, schedule: Schedule) -> Template[Any]:
    family = family_for(workload, schedule, bool(target.gpu))
    return family(workload, target, **dict(schedule.knobs))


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
def revision() -> str:
    """Changes with any template, because stored times and hints belong to the code it wrote."""
    sources = sorted(p for p in Path(__file__).parent.rglob("*") if p.suffix in (".py", ".cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
