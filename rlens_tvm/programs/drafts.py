"""Quick builds of a program under hints, which leave out the functions that never ran."""

import time
from collections.abc import Iterable, Mapping

from rlens_tvm.backends.llc_protocol import Compilation
from rlens_tvm.cc.build_log import digest
from rlens_tvm.cc.hints_file import FunctionHints, ProgramHints
from rlens_tvm.ir.cpu import core_of
from rlens_tvm.ir.timing import Failure
from rlens_tvm.programs.counts import Key, take_profile
from rlens_tvm.programs.moves import Move, list_moves
from rlens_tvm.programs.runner import ProgramRunner


class Drafts:
    """Takes the program's profile.

    A function that is left after inlining has one of the `shares`, and of the `places`: its unit
    and its symbol.
    """

    def __init__(self, runner: ProgramRunner) -> None:
        self._runner, self.profile = runner, take_profile(runner)
        self._only: dict[str, list[str]] | None = self.profile.ran
        began = time.monotonic()
        counted = self.compile(self.profile.hints)
        # A draft traps in code that runs before counting begins, such as an ifunc's resolver.
        if isinstance(runner.run([runner.link(counted)]), Failure):
            self._only, counted = None, self.compile(self.profile.hints)
        self.compile_seconds = time.monotonic() - began
        heat, self.places = dict[Key, float](), dict[Key, tuple[str, str]]()
        for unit, compiled in counted.items():
            own = runner.project.units[unit]
            keys = {(source.file, source.name): own.key(source) for source in own.sources}
            for function in compiled.emitted:
                key = keys[function.file, function.name]
                if function.file == own.file or key not in heat:  # and not only a copy of it
                    heat[key], self.places[key] = function.heat, (unit, function.symbol)
        self.shares = {key: each / (sum(heat.values()) or 1) for key, each in heat.items()}

    @property
    def bare(self) -> ProgramHints:
        """The functions that ran, with neither counts nor advice."""
        counted = self.profile.hints
        return counted._replace(function=[FunctionHints(*f.key) for f in counted.function])

    def requests(self, hints: ProgramHints) -> dict[str, dict[str, object]]:
        core = {"core": core_of(self._runner.pool.device.cpu)}
        return {u: own | core for u, own in self._runner.requests(hints, self._only).items()}

    def compile(self, hints: ProgramHints) -> dict[str, Compilation]:
        return self._runner.compile(self.requests(hints))

    def prepare(self, batch: Iterable[ProgramHints]) -> None:
        """Compiles them side by side, so that `compile` finds them done."""
        self._runner.compile_all(map(self.requests, batch))

    def moves(self) -> list[Move]:
        counted, device = self.compile(self.profile.hints), self._runner.pool.device
        changed = {n: p for each in counted.values() for n, p in each.changed_by.items()}
        x86 = device.arch == "x86_64"
        return list_moves(self.profile, self.shares, changed, x86, "avx512f" in device.features)


def code_of(compiled: Mapping[str, Compilation]) -> str:
    return digest(b"".join(each.code for each in compiled.values()))
