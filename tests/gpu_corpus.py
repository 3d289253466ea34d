"""Builds drawn CUDA kernels for gpu_check.py. It needs no GPU.

python tests/gpu_corpus.py FOLDER SEED COUNT
"""

import json
import random
import sys
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

from gpus import gpu_target
from hypothesis import HealthCheck, Phase, given, seed, settings
from strategies import gpu_cases

from rlens_tvm.backends import catalog
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cuda.templates import FAMILIES
from rlens_tvm.learn.corpus import draw_gpu_workload
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.policy import occupancy
from rlens_tvm.support.errors import WorkerError

ARCHITECTURES = "sm_53", "sm_72", "sm_75", "sm_80", "sm_87", *["sm_90"] * 5


def small_cases(family, number, count):
    """Odd sizes and every flag, with any schedule."""
    found = []

    @seed(number)
    @settings(
        max_examples=count,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(gpu_cases(family))
    def collect(case):
        found.append((parse_workload(case[0]), catalog.parse_schedule(case[1])))

    collect()
    return found


def cases(draw, count):
    """Half are small. Half fill the GPU, where a race would show, with a searched schedule."""
    for family in FAMILIES:
        for workload, schedule in small_cases(
            family.family, draw.random(), count // 2 // len(FAMILIES)
        ):
            yield workload, gpu_target(draw.choice(ARCHITECTURES)), schedule
    for _ in range(count // 2):
        workload, target = draw_gpu_workload(draw), gpu_target(draw.choice(ARCHITECTURES))
        space = catalog.templates(workload, target, 1)
        family = draw.choice(sorted({t.family for t in space}))
        yield workload, target, draw.choice([t for t in space if t.family == family]).schedule


def build(folder, chosen, draw):
    folder.mkdir(exist_ok=True)
    with closing(Builder()) as builder:
        for workload, target, schedule in chosen:
            if catalog.instantiate(workload, target, schedule).obstacle:
                continue
            built = builder.emit(builder.lower(workload, target, schedule))
            if draw.random() < 0.25:
                with suppress(WorkerError, IndexError):  # there may be no hint that it can take
                    built = builder.emit(built.lowered, draw.choice(occupancy.actions(built)).hints)
            (path := folder / f"{built.binary.name}.so").write_bytes(built.binary.library)
            case = str(workload), str(schedule), target.mcpu, asdict(built.binary.layout)
            path.with_suffix(".json").write_text(json.dumps(case))


if __name__ == "__main__":
    draw = random.Random(int(sys.argv[2]))
    build(Path(sys.argv[1]), cases(draw, int(sys.argv[3])), draw)
