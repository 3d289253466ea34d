"""Which move the search tries next."""

import math
import random
from collections import defaultdict

from rlens_tvm.ir.cores import properties_of
from rlens_tvm.policy.move_model import ALIGN_BRANCHES, Change, MoveModel, options_in
from rlens_tvm.programs.counts import Key
from rlens_tvm.programs.drafts import Drafts, counts_of
from rlens_tvm.programs.moves import POLICY, Move

TIMING_BYTES = 30_000  # about the code that compiles in the time that a trial is timed for
WON, LOST = 2.0, 0.75  # what a trial does to the worth of others of its kind
WON_HERE = 1.3  # and to that of others on its function


class Order:
    def __init__(self, moves: list[Move]) -> None:
        self._left = moves

    def take(self, count: int) -> list[Move]:
        taken, self._left = self._left[:count], self._left[count:]
        return taken

    def learn(self, move: Move, has_won: bool) -> None:
        pass


def shuffled(moves: list[Move], seed: int) -> Order:
    return Order(random.Random(seed).sample(moves, len(moves)))


class Guided(Order):
    """What one compile would do, and then by the gain to expect for each second of a trial."""

    def __init__(self, moves: list[Move], model: MoveModel, drafts: Drafts) -> None:
        super().__init__(moves)
        core, counted = drafts.core, drafts.compile(drafts.profile.hints)
        files = {key[0]: unit for key, unit in drafts.units.items()}
        fields = model.whole_files.get(core.name, {})
        sure = {move.kind for move in moves if options_in(move.kind) == fields.get("options")}
        sure |= {ALIGN_BRANCHES} if fields.get("align_branches") else set()

        def worth(move: Move) -> float:
            # The allocator's policy is not surveyed. This switch is what it most often proposes.
            kind = "next-use-spills=tight" if move.kind == POLICY else move.kind
            function = counts_of(counted, drafts.units, move.keys)
            change = Change(kind, len(move.keys), move.size, move.trips, function)
            # Sizes stand in for seconds, so that a run that is resumed takes the same course.
            units = {files.get(key[0]) for key in move.keys} or counted.keys()
            size = sum(len(each.code) for unit, each in counted.items() if unit in units)
            return (
                move.share
                * model.odds(change, properties_of(core)).upside
                / (1 + size / TIMING_BYTES)
            )

        self._worth = {id(move): math.inf if move.kind in sure else worth(move) for move in moves}
        self._factors = defaultdict[str | tuple[Key, ...], float](lambda: 1.0)

    def take(self, count: int) -> list[Move]:
        factors = self._factors
        self._left.sort(key=lambda m: -self._worth[id(m)] * factors[m.kind] * factors[m.keys])
        return super().take(count)

    def learn(self, move: Move, has_won: bool) -> None:
        self._factors[move.kind] *= WON if has_won else LOST
        self._factors[move.keys] *= WON_HERE if has_won else 1
