"""The run behind `devices pack`: CUDA candidates and a runner, as one file that Python runs."""

import io
import json
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import numpy as np

from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.built import Built
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import Options
from rlens_tvm.farm import binaries
from rlens_tvm.farm.request import KERNELS_AT, PROBE, Effort, Mode, kernel_request, kernel_spec
from rlens_tvm.ir.timing import Failure
from rlens_tvm.ops.workload import Operator
from rlens_tvm.policy.policies import POLICIES
from rlens_tvm.search import finals
from rlens_tvm.search.loop import SEARCH
from rlens_tvm.search.packs.gpu_race import race_task
from rlens_tvm.search.runner import Candidate, CandidateBuilder
from rlens_tvm.search.shortlist import Shortlist, shortlist
from rlens_tvm.search.tasks import fixed_schedule, require_sense, target_request
from rlens_tvm.support.errors import InputError, quote
from rlens_tvm.support.files import replace_file, require_ours
from rlens_tvm.views.progress import counted

FORMAT = 1
SEARCH_SECONDS = 330  # of a runner, for all its workloads. Their finals and races follow


def write_pack(entries: Sequence[Entry], options: Options, path: Path) -> None:
    backend = require_sense(entries, options)
    requests = {target_request(entry, options) for entry in entries}
    if len(requests) > 1 or not backend.on_gpu:
        raise InputError("a pack is for one CUDA target")
    builder, policies = Builder(options.timeout), POLICIES[backend.kind](options.policy)
    target = backend.offline_target(requests.pop(), builder)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {quote(path)}: it must be a file in a folder that exists")
    require_ours(path, _is_pack)
    runner = (resources.files("rlens_tvm.farm") / "pack_runner.py").read_bytes()
    peers = (resources.files("rlens_tvm") / "bench/cuda.py").read_bytes()
    files, jobs = {"__main__.py": runner, "peers.py": peers}, []
    files["harness.so"] = binaries.harness_library(target.arch)
    with closing(builder):
        for entry in counted(entries, "compiling"):
            bench = CandidateBuilder(builder, entry.workload, target)
            fixed = fixed_schedule(entry, options)
            kept = _compiled(bench, shortlist(bench, policies, options, fixed, options.trials or 1))
            files |= {f"{built.binary.name}.so": built.binary.library for built in kept.values()}
            jobs.append(_job(bench, kept, options))
    header = {"format": FORMAT, "target": asdict(target), "seed": options.seed}
    plan = {
        "host": target.arch,
        "arch": target.mcpu,
        "seconds": SEARCH_SECONDS,
        "probe": PROBE.content.hex(),
        "header": header | {"policy": policies.name},
        "jobs": jobs,
    }
    with ZipFile(packed := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name, content in (files | {"plan.json": json.dumps(plan).encode()}).items():
            archive.writestr(name, content)
    replace_file(path, packed.getvalue(), _is_pack)


def _is_pack(path: Path) -> bool:
    with suppress(BadZipFile), ZipFile(path) as archive:
        return {"__main__.py", "harness.so", "plan.json"} <= set(archive.namelist())
    return False


def _compiled(bench: CandidateBuilder, found: Shortlist) -> dict[Candidate, Built]:
    if isinstance(first := next(iter(found.values())), Failure):
        raise InputError(f"no kernel for {bench.workload}: {first.reason}")
    return {candidate: built for candidate, built in found.items() if isinstance(built, Built)}


def _job(bench: CandidateBuilder, kept: dict[Candidate, Built], options: Options) -> dict[str, Any]:
    workload = bench.workload
    (expected,) = bench.tools.expect(workload, options.seed)
    assert expected is not None
    out = workload.tensors[-1].dtype
    any_kernel = next(iter(kept.values())).binary
    request = partial(
        kernel_request, threads=1, timeout=options.timeout, seed=options.seed, on_gpu=True
    )

    def around_the_kernels(mode: Mode, effort: Effort, samples: Any = ()) -> list[str]:
        content = request(mode, workload, [any_kernel], effort=effort, samples=samples).content
        after = KERNELS_AT + 2 * len(kernel_spec(any_kernel, True))
        return [content[:KERNELS_AT].hex(), content[after:].hex()]

    efforts = {"search": SEARCH, "run_off": finals.RUN_OFF, "sitting": finals.RETIMING}
    requests = {name: around_the_kernels(Mode.TIME, effort) for name, effort in efforts.items()}
    requests["check"] = around_the_kernels(Mode.CHECK, Effort(0, 0), expected.positions)
    records = [
        {
            "schedule": str(candidate.schedule),
            "hints": candidate.hints.to_json(),
            "registers": built.registers.to_json(),
            "code_hash": built.code_hash,
        }
        for candidate, built in kept.items()
    ]
    assert isinstance(workload, Operator)
    kernels = {
        str(number): (f"{built.binary.name}.so", built.binary.layout)
        for number, built in enumerate(kept.values())
    }
    return {
        "race": race_task(workload, kernels) if workload.is_standard else None,
        "record": {"workload": str(workload), "candidates": records},
        "requests": requests,
        "type": [out.bits, out.mantissa, out.bias if out.is_float else out.startswith("int")],
        "expected": np.c_[expected.values, expected.tolerance, expected.allowed(0)].tolist(),
        "finalists": finals.FINALISTS,
        "sittings": finals.PROCESSES,
        "candidates": [
            {
                "spec": kernel_spec(built.binary, True).hex(),
                "slack": built.lowered.slack,
                "hinted": bool(candidate.hints),
                "baseline": list(kept).index(candidate.stock) if candidate.hints else 0,
            }
            for candidate, built in kept.items()
        ],
    }
