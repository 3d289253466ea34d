"""The run behind `devices import`: what a pack's runner measured, into a store and artifacts."""

import hashlib
import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, PositiveFloat, ValidationError

from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.catalog import parse_schedule
from rlens_tvm.config.options import Options, prepare_folder
from rlens_tvm.farm.harness import read_failure, read_timing
from rlens_tvm.farm.probe import read_device
from rlens_tvm.farm.request import Effort
from rlens_tvm.farm.rpc.wire import Address
from rlens_tvm.ir.decisions import Hints
from rlens_tvm.ir.noise import TOO_NOISY
from rlens_tvm.ir.result import Result, without_noise
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.timing import Failure, Fault, Registers, Timing, Trial
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.workload import Workload
from rlens_tvm.search import finals
from rlens_tvm.search.packs.gpu_race import standing
from rlens_tvm.search.publisher import Publisher, run_key
from rlens_tvm.search.runner import Candidate, CandidateBuilder
from rlens_tvm.store.database import Store
from rlens_tvm.store.locks import only_tuner
from rlens_tvm.support.errors import FarmError, InputError, quote
from rlens_tvm.support.process import Message

KEY = "pack"
_PAUSE = partial(time.sleep, 0.1)
MAX_BYTES = 256 << 20


class _Answer(BaseModel):
    status: int
    reply: dict[str, Any] = {}
    wrong: str = ""


class _Outcome(_Answer):
    run_off: _Answer | None = None
    sittings: list[_Answer] = []


class _Packed(BaseModel):
    schedule: str
    hints: dict[str, Any]
    registers: Registers
    code_hash: str


class _Race(BaseModel):
    error: str = ""
    library: str = ""
    form: str = ""
    samples: dict[str, list[PositiveFloat]] = {}  # by the library's name or a candidate's position


class _Job(BaseModel):
    workload: str
    candidates: list[_Packed] = Field(min_length=1)
    outcomes: list[_Outcome]
    race: _Race = _Race()


class _Results(BaseModel):
    format: Literal[1]
    target: Target
    seed: int
    policy: str
    device: dict[str, Any]
    jobs: list[_Job]


class _Record(NamedTuple):
    """One workload's measurements. The first trial is the default schedule's."""

    workload: Workload
    trials: dict[Candidate, Trial]
    run_offs: dict[Candidate, Timing | Failure]
    sittings: dict[Candidate, Iterator[Timing | Failure]]
    digest: str
    processes: int  # that timed each finalist
    libraries: dict[Candidate, Message]  # how each finalist stands against one
    notes: list[str]

    def replay(self, candidate: Candidate, _: Candidate, effort: Effort) -> Timing | Failure:
        is_run_off = effort == finals.RUN_OFF
        return self.run_offs[candidate] if is_run_off else next(self.sittings[candidate])


def import_results(path: Path, options: Options) -> Iterator[Result]:
    """The whole file is read before anything is stored. Importing it twice adds nothing."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
        results = _Results.model_validate_json(path.read_text("utf-8-sig"))
        device = read_device(results.device, KEY, Address(KEY, 0))
        records = [_read(job, results.policy, options.timeout) for job in results.jobs]
        if not (records and results.target.gpu):
            raise ValueError("it holds no CUDA trials")
    except OSError as error:
        raise InputError(f"cannot read {quote(path)}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, FarmError) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise InputError(f"{quote(path)} is not what a pack's runner writes: {cause}") from None
    options = options.model_copy(update={"seed": results.seed})
    prepare_folder(options.out)
    with ExitStack() as stack:
        builder = stack.enter_context(closing(Builder(options.timeout)))
        benches = (CandidateBuilder(builder, r.workload, results.target) for r in records)
        # Each refuses at once a folder that it may not write to.
        publishers = [Publisher(bench, device, options) for bench in benches]
        store = stack.enter_context(closing(Store(options.store)))
        for record, publisher in zip(records, publishers, strict=True):
            key = run_key(publisher.bench, device, options, results.policy, {KEY: record.digest})
            with only_tuner(options.store, str(record.workload), record.digest, _PAUSE):
                run = store.run(key)
                for trial in list(record.trials.values())[len(store.trials(run)) :]:
                    store.add_trial(run, trial)
                result = _publish(record, publisher)
                if result.status == "ok" and not store.last_result(run):
                    store.add_result(run, result)
            yield result


def _read(job: _Job, policy: str, timeout: float) -> _Record:
    def outcome(answer: _Answer) -> Timing | Failure:
        if answer.status:
            return read_failure(answer.status, timeout)
        if answer.wrong:
            return Failure(Fault.WRONG, answer.wrong)
        return read_timing(answer.reply, KEY)

    digest = hashlib.sha256(job.model_dump_json(exclude={"race"}).encode()).hexdigest()[:16]
    count = min((len(found.sittings) for found in job.outcomes if found.sittings), default=0)
    record = _Record(parse_workload(job.workload), {}, {}, {}, digest, count, {}, [])
    race = job.race
    record.notes.extend([f"not compared with libraries: {race.error}"] * bool(race.error))
    for number, (packed, found) in enumerate(zip(job.candidates, job.outcomes, strict=True)):
        c = Candidate(parse_schedule(packed.schedule), Hints.from_json(packed.hints))
        facts = packed.registers, packed.code_hash, policy if c.hints else "stock"
        record.trials[c] = Trial(c.schedule, c.hints or None, outcome(found), *facts)
        if ours := race.samples.get(str(number)):
            record.libraries[c] = standing(
                race.library, race.form, race.samples[race.library], ours
            )
        if found.run_off and found.sittings:
            record.run_offs[c] = outcome(found.run_off)
            record.sittings[c] = itertools.cycle([outcome(answer) for answer in found.sittings])
    default = next(iter(record.trials))
    needed = {default, *(c.stock for c in record.run_offs)}
    if isinstance(record.trials[default].outcome, Timing) and needed - record.run_offs.keys():
        raise ValueError(f"the finals of {record.workload} are missing")
    return record


def _publish(record: _Record, publisher: Publisher) -> Result:
    (default, first), count = next(iter(record.trials.items())), len(record.trials)
    if isinstance(first.outcome, Failure):
        return publisher.failed(first.outcome, count)
    verdict = finals.decide(list(record.run_offs), default, record.replay, record.processes)
    if isinstance(verdict, Failure):
        return publisher.failed(verdict, count)
    built = publisher.bench.build(verdict.winner)
    notes, timed = list(record.notes), record.trials[verdict.winner].code_hash
    if not isinstance(built, Failure) and built.code_hash != timed:
        notes.append(
            "another release made the pack, or NVRTC varied, and the figures are of the pack's "
            "code; the artifact is a new build of the same schedule, and has been neither run "
            "nor timed"
        )
    notes += [TOO_NOISY] * (verdict.timing is None)
    library = record.libraries.get(verdict.winner) if verdict.timing else None
    result = publisher.decided(verdict, trials=count, library=library, notes=notes)
    return publisher.ship(verdict.winner, built, without_noise(result))
