"""Helpers that several test files share."""

import json
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from accuracy import assert_computes

from rlens_tvm.backends import catalog
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.targets import describe
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.suites import read_entries
from rlens_tvm.farm.harness import Harness
from rlens_tvm.farm.pool import Pool
from rlens_tvm.ir.target import Device, Target
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.reference import expect
from rlens_tvm.runtime.kernel import Kernel
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.ranking import Ranking
from rlens_tvm.search.runner import Runner

ROOT = Path(__file__).parents[1]
TUNE = [sys.executable, "-m", "rlens_tvm.tune"]
CPUS = {
    "avx512": ("x86_64", "skylake-avx512"),
    "avx2": ("x86_64", "x86-64-v3"),
    "generic": ("x86_64", "x86-64"),
    "neon": ("aarch64", "cortex-a76"),
}


@dataclass
class Workshop:
    """The real compiler and the real device, shared by all tests."""

    builder: Builder
    pool: Pool
    device: Device
    target: Target
    folder: Path

    def isa(self, name):
        return describe(Target(*CPUS[name]), self.builder.llc)

    def cpu(self, name, arch="x86_64"):
        return describe(Target(arch, name), self.builder.llc)

    @property
    def runnable(self):
        """This machine's own target, and each plainer one that it can run."""
        others = (self.isa(name) for name in ("avx2", "generic") if self.device.arch == "x86_64")
        return [self.target, *(t for t in others if self.device.features.issuperset(t.features))]

    def lower(self, spec, schedule=None, target=None):
        workload, target = parse_workload(spec), target or self.target
        if schedule is None:
            chosen = Ranking(catalog.templates(workload, target, 1), 1, 0).default
        else:
            chosen = catalog.parse_schedule(schedule)
        return self.builder.lower(workload, target, chosen)

    def load(self, spec, built, threads=1):
        library = self.folder / f"{built.binary.name}.so"
        if not library.exists():
            library.write_bytes(built.binary.library)
        return Kernel(spec, parse_workload(spec).tensors, library, built.binary.layout, threads)

    def build(self, spec, schedule=None, target=None):
        return self.builder.emit(self.lower(spec, schedule, target))

    def build_like(self, cpu, spec, schedule, edit=str):
        """That CPU's loops, in this machine's instructions."""
        lowered = self.lower(spec, schedule, self.cpu(cpu))
        ir = re.sub(r'"target-(cpu|features)"="[^"]*"', "", edit(lowered.ir))
        return self.builder.emit(replace(lowered, ir=ir, target=self.target))

    def kernel(self, spec, schedule=None, target=None, threads=1):
        return self.load(spec, self.build(spec, schedule, target), threads)

    def harness(self, spec, threads=1, timeout=30):
        return Harness(self.pool, parse_workload(spec), threads, timeout)

    def subject(self, entry, target=None):
        """A config file's entry with its schedule fixed. One for another CPU can only be built."""
        target = target or self.target
        workload = self.builder.inspect(entry.workload, target)
        runner = Runner(self.builder, Harness(self.pool, workload, 1, 30), workload, target, 0)
        if entry.schedule:
            return FixedKernel(runner, catalog.parse_schedule(entry.schedule))
        (only,) = catalog.templates(workload, target, 1)
        return FixedKernel(runner, only.schedule)

    def tile(self, target=None):
        spec, schedule = spilling_tile(target or self.target)
        return self.subject(Entry(parse_workload(spec), schedule), target)

    def runner(self, spec):
        return Runner(self.builder, self.harness(spec), parse_workload(spec), self.target, 0)

    def hot_assembly(self, lowered):
        """The innermost loops of the function that does most of the work."""
        text = self.builder.emit(lowered, assembly=True).code.decode()
        function = text.split(f"\n{lowered.hot_function}:")[1].split(".Lfunc_end")[0]
        blocks = re.split(r"\n(?=\.LBB|(?:#|//) %bb\.)", function)
        return "\n".join(block for block in blocks if "Inner Loop Header" in block)


def spilling_tile(target):
    """A workload and a tile that needs three more registers than the target has."""
    return "matmul:M=48,N=96,K=64,const=1", f"gemm:mr={target.registers // 2},nv=2"


def corpus(part):
    return read_entries([ROOT / f"schedules/corpus/{part}.toml"])


def assert_right_and_in_bounds(shop, spec, built, threads=1):
    # On the device first: there a stray access fails this test and not the whole process.
    expected, slack = expect(parse_workload(spec), 3), built.lowered.slack
    digest = shop.harness(spec, threads).check(built.binary, expected, slack)
    assert isinstance(digest, str), digest
    if shop.device.is_this_machine and not shop.device.emulated:
        assert_computes(spec, shop.load(spec, built, threads), atol=5e-5 * slack)


def run_command(name, folder, *arguments, **options):
    command = [sys.executable, "-m", f"rlens_tvm.{name}", *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=300, **options
    )


run_tune = partial(run_command, "tune")


def refusal(done):
    """The one line of a command that met bad input."""
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    (line,) = done.stderr.splitlines()
    return line


def json_lines(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def stored(db, columns="*", table="trials"):
    if not db.exists():
        return []
    with closing(sqlite3.connect(db, timeout=30)) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master").fetchall():
            return []
        return connection.execute(f"SELECT {columns} FROM {table} ORDER BY id").fetchall()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
