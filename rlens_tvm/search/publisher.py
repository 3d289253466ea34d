"""Makes a winner into a result and an artifact, and says under which key a run is stored."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rlens_tvm.backends import catalog
from rlens_tvm.backends.base import Processor
from rlens_tvm.backends.built import Built
from rlens_tvm.backends.catalog import backend_of
from rlens_tvm.cc.build_log import digest
from rlens_tvm.config.options import Options
from rlens_tvm.farm.statistics import Gain
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.records import RunKey
from rlens_tvm.ir.result import Result
from rlens_tvm.ir.target import Device
from rlens_tvm.ir.timing import Failure, Timing
from rlens_tvm.ops.compute import Compute
from rlens_tvm.runtime.artifact import Manifest, require_room, write_artifact
from rlens_tvm.search.finals import NoFigure, Verdict
from rlens_tvm.search.runner import Candidate, CandidateBuilder
from rlens_tvm.support.errors import as_bad_input, quote


def run_key(
    bench: CandidateBuilder, device: Device, options: Options, policy: str, unusual: dict[str, Any]
) -> RunKey:
    if bench.workload.fingerprint:
        unusual = {**unusual, "function": bench.workload.fingerprint}
    return RunKey(
        workload=str(bench.workload),
        target=json.dumps(asdict(bench.target)),
        cpu=(backend_of(bench.target).processor(device) or Processor(device.cpu, 0)).name,
        device_key=device.key,
        threads=options.threads,
        llvm=bench.compiler,
        templates=catalog.revision(bench.target.kind),
        policy=policy,
        seed=options.seed,
        options=json.dumps(unusual),
    )


def speedups(schedule: Gain | NoFigure, hints: Gain | NoFigure) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, (ratio, interval) in (("schedule", schedule), ("hints", hints)):
        found |= {name: ratio, f"{name}_interval": interval and list(interval)}
    return found


@dataclass(frozen=True)
class Publisher:
    bench: CandidateBuilder
    device: Device | None
    options: Options
    fixed: Schedule | None = None

    def __post_init__(self) -> None:
        require_room(self._folder())  # before the search

    def result(self, status: str, timing: Timing | None = None, **fields: Any) -> Result:
        workload, target = self.bench.workload, self.bench.target
        fields["notes"] = [*fields.get("notes", []), *backend_of(target).caveats(workload, target)]
        if timing is not None:
            fields |= {"measured": True, "clock": timing.clock.value, "seconds": timing.seconds}
            fields["cycles"] = timing.cycles and round(timing.cycles)
            fields["gflops"] = workload.flops / timing.seconds / 1e9 or None
        device = {k: getattr(self.device, k, None) for k in ("key", "arch", "cpu", "emulated")}
        backend = backend_of(target)
        processor = self.device and backend.processor(self.device)
        device[backend.chip.lower()] = processor and processor.name
        fields |= {"threads": self.options.threads, "target": target.to_json(), "device": device}
        return Result(status=status, workload=str(workload), **fields)

    def decided(self, verdict: Verdict, **fields: Any) -> Result:
        speedup = speedups(verdict.schedule, verdict.hints)
        return self.result("ok", verdict.timing, speedup=speedup, **fields)

    def failed(self, failure: Failure, trials: int) -> Result:
        error = f"no kernel for {self.bench.workload}: {failure.reason}"
        return self.result("failed", error=error, trials=trials)

    def ship(self, winner: Candidate, built: Built | Failure, result: Result) -> Result:
        if isinstance(built, Failure):
            return self.failed(built, result.trials)
        folder, workload, tools = self._folder(), self.bench.workload, self.bench.tools
        backend, is_c = backend_of(self.bench.target), workload.language == "C"
        result = replace(
            result,
            artifact=str(folder),
            registers=built.registers.to_json(),
            schedule=str(winner.schedule),
            hints=winner.hints.to_json(),
            loops=result.loops or backend.hot_loops(built.lowered, winner.hints, tools),
        )
        is_own = isinstance(workload, Compute)
        manifest = Manifest(
            format=2 if is_own else 1,
            outputs=workload.roles.count("out") if is_own else 1,
            fixed=workload.packed_inputs if is_own else None,
            workload=result.workload,
            tensors=workload.tensors,
            roles=workload.roles if is_c else None,
            target=self.bench.target,
            threads=result.threads,
            name=built.binary.name,
            layout=built.binary.layout,
            object_sha256=hashlib.sha256(built.code).hexdigest(),
            # A user's function may hold assembly, of which LLVM knows nothing.
            needs=None if is_c else backend.needs(built, winner.hints, tools),
            result={k: v for k, v in result.to_json().items() if k not in ("artifact", "library")},
        )
        with as_bad_input(f"cannot write {quote(folder)}"):
            write_artifact(folder, manifest, built.binary, built.code)
        return result

    def _folder(self) -> Path:
        workload, target, options = self.bench.workload, self.bench.target, self.options
        key = self.device.key if self.device else "no-device"
        name = f"{workload}-{key}-{target.mcpu}-t{options.threads}"
        readable = re.sub(r"[^A-Za-z0-9_]+", "-", name.replace("=", ""))[-150:].strip("-")
        # The readable part drops characters, so it alone could stand for two kernels.
        hidden = target.arch, target.mattr, getattr(workload, "arguments", ()), None
        folder = f"{readable}-{digest(f'{name}{hidden}'.encode())[:6]}"
        # Only a run that goes on may replace its kernel, so other settings get another folder.
        settings = self.fixed, options.winograd, str(options.policy), options.seed
        if settings != (None, True, "learned", 0):
            folder += f".{digest(str(settings).encode())[:6]}"
        return options.out.absolute() / folder
