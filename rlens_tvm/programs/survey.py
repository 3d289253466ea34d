"""Times changes to a program one by one against a fixed build, for the policy to learn from."""

import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from rlens_tvm.cc.hints_file import ProgramHints
from rlens_tvm.cc.unit import Refused, UnitCode
from rlens_tvm.farm.commands import Files
from rlens_tvm.ir.cores import properties_of
from rlens_tvm.ir.report import Counts
from rlens_tvm.ir.timing import Clock, Failure, Round, Timing
from rlens_tvm.policy.measurements import MoveTrial, ProgramRecord, rounded
from rlens_tvm.policy.move_model import ALIGN_BRANCHES
from rlens_tvm.programs import moves, verdicts
from rlens_tvm.programs.drafts import Drafts, code_of, counts_of
from rlens_tvm.programs.moves import Move
from rlens_tvm.programs.runner import CORES, ProgramRunner

SECONDS = 0.5  # of timing, for a change to one function
SKIPS_WITHOUT_COUNTS = 4


class Survey:
    def __init__(self, runner: ProgramRunner) -> None:
        self._runner, self._drafts = runner, Drafts(runner)
        self._link = lru_cache(2 * len(verdicts.PADDINGS))(self._linked)
        self._builds: dict[str, Mapping[str, UnitCode]] = {}

    def record(self, seconds: float, seed: int) -> ProgramRecord:
        names = {"name": str(self._runner.program), "cpu": self._runner.pool.device.cpu}
        return ProgramRecord(**names, core=self._drafts.core, trials=[*self._trials(seconds, seed)])

    def _trials(self, seconds: float, seed: int) -> Iterator[MoveTrial]:
        """First all that one compile could choose, and then the search's moves for `seconds`."""
        drafts, draw = self._drafts, random.Random(seed)
        aligned = properties_of(drafts.core).slow_jumps  # or the jumps' luck would hide the rest
        counted = drafts.profile.hints._replace(align_branches=aligned)
        bare = drafts.bare._replace(align_branches=aligned)
        whole = list(moves.for_whole_files(drafts.is_x86))
        yield from self._each([m for m in whole if m.kind == ALIGN_BRANCHES], drafts.bare)
        every = tuple(function.key for function in bare.function)
        whole += (moves.skipping(every, name, 1.0) for name in ("slp", "vectorize", "unroll"))
        yield from self._each([m for m in whole if m.kind != ALIGN_BRANCHES], bare)
        listed = sorted(drafts.moves(bare), key=lambda move: -move.share)
        skips = (m for m in listed if len(m.keys) == 1 and m.kind in ("skip slp", "skip vectorize"))
        yield from self._each([m for m in skips if m.share > 0.05][:SKIPS_WITHOUT_COUNTS], bare)

        # A change with more reach shows more clearly above the noise.
        own = [move for move in drafts.moves(counted) if move.keys and move.change]
        own.sort(key=lambda move: draw.expovariate(move.share**1.5 / (1 + move.is_allocators)))
        end = time.monotonic() + seconds
        for first in range(0, len(own), CORES):
            yield from self._each(own[first : first + CORES], counted)
            if time.monotonic() > end:
                return

    def _each(self, batch: Sequence[Move], start: ProgramHints) -> Iterator[MoveTrial]:
        before = self._drafts.compile(start)
        for number, move in enumerate(batch):
            if number % CORES == 0:
                self._drafts.prepare(m.applied(start) for m in batch[number : number + CORES])
            try:
                yield self._trial(move, before, self._drafts.compile(move.applied(start)), start)
            except Refused:
                continue

    def _trial(
        self,
        move: Move,
        before: Mapping[str, UnitCode],
        after: Mapping[str, UnitCode],
        start: ProgramHints,
    ) -> MoveTrial:
        counted = any(function.counts for function in start.function)
        own = [counts_of(each, self._drafts.units, move.keys) for each in (before, after)]
        sides: Sequence[Counts | None] = (
            [_counts_in_all(before), _counts_in_all(after)] if counted else own
        )
        function, was, now = (each and rounded(each) for each in (own[0], *sides))
        facts = {
            "kind": move.kind,
            "counted": counted,
            "functions": len(move.keys),
            "size": move.size,
        }
        facts |= {"share": round(move.share, 4), "trips": round(move.trips, 1)}
        trial = MoveTrial(**facts, function=function, before=was, after=now)  # type: ignore[arg-type]
        if code_of(after) == code_of(before):
            return trial.model_copy(update={"tie": True})
        self._builds[code_of(before)], rounds = before, list[Round]()
        # One compile may make a change to whole files untimed, so it is timed as the finals are.
        paddings = verdicts.PADDINGS[:1] if move.keys else verdicts.PADDINGS
        pairs = 2 * max(1, round(SECONDS / (4 * self._runner.seconds * len(paddings))))
        for padding in paddings:
            files = self._runner.link(after, padding), self._link(code_of(before), padding)
            if isinstance(timing := self._runner.time(*files, pairs), Failure):
                raise Refused(timing.reason)
            rounds += timing.rounds
        timing = Timing(tuple(rounds), Clock.ELAPSED)
        found = {"gain": math.log(timing.speedup), "error": verdicts.error_of(timing)}
        return trial.model_copy(update={name: round(value, 4) for name, value in found.items()})

    def _linked(self, code: str, padding: int) -> Files:
        return self._runner.link(self._builds[code], padding)


def _counts_in_all(compiled: Mapping[str, UnitCode]) -> Counts:
    """For one run of the program, in the functions that have counts."""
    reports = [r for each in compiled.values() for r in each.reports.values() if "runs" in r]
    return Counts(
        *(sum(r["runs"] * r["weighted"][name] for r in reports) for name in Counts._fields)
    )
