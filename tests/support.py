"""Helpers that several test files share."""

import json
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

from rlens_tvm.backends import catalog
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.targets import describe
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.suites import read_entries
from rlens_tvm.farm.harness import Harness
from rlens_tvm.farm.pool import Pool
from rlens_tvm.ir.target import Device, Target
from rlens_tvm.ops.attention import Attention
from rlens_tvm.ops.blocked import Blocked
from rlens_tvm.ops.matmul import Matmul
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.reference import expect
from rlens_tvm.ops.softmax import Softmax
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


def random_inputs(spec, seed=0):
    """Integers take any value, and one in four is an extreme. bfloat16 is ml_dtypes's."""
    random, workload = np.random.default_rng(seed), parse_workload(spec)

    def draw(number, tensor):
        if number in workload.given:
            return workload.given[number]
        if tensor.dtype.is_float:
            dtype = ml_dtypes.bfloat16 if tensor.dtype == "bfloat16" else tensor.dtype
            return random.uniform(-1, 1, tensor.shape).astype(dtype)
        low, high = {"int8": (-128, 127), "uint8": (0, 255), "int32": (-9999, 9999)}[tensor.dtype]
        values = random.integers(low - 40, high + 40, tensor.shape, endpoint=True)
        return values.clip(low, high).astype(tensor.dtype)

    return [draw(*pair) for pair in enumerate(workload.tensors[:-1])]


def torch_answer(spec, inputs):
    """The whole output in float64, before any rounding, by torch and by none of our code."""
    w, named = parse_workload(spec), {}
    for tensor, array in zip(w.tensors, inputs, strict=False):
        array = array.view(ml_dtypes.bfloat16) if tensor.dtype == "bfloat16" else array
        named[tensor.name] = torch.from_numpy(array.astype(np.float64))
    x, *others = named.values()
    if isinstance(w, Softmax) and w.backward:
        return torch._softmax_backward_data(others[0], x, -1, x.dtype).numpy()
    if isinstance(w, Softmax):
        return torch.softmax(x, -1).numpy()
    if isinstance(w, Blocked):
        q = others[0] if w.bits == 8 else torch.stack([others[0] % 16, others[0] // 16], -1)
        centred = q.view(w.N, -1, w.block) - (
            named["zeros"][..., None] if w.zeros else 2 ** (w.bits - 1)
        )
        return (x @ (centred * named["scales"][..., None]).flatten(1).T).numpy()
    if isinstance(w, Attention):
        return torch_attention(w, **named).numpy()
    x, weights, zero_b = x - named.get("zero_a", 0), others[0], named.get("zero_b", torch.zeros(1))
    weights = weights.clip(-64, 64) if w.clip_b else weights
    if isinstance(w, Matmul):
        out = (x.mT if w.ta else x) @ ((weights.mT if w.tb else weights) - zero_b)
    else:
        x = x.permute(0, 3, 1, 2) if w.layout == "nhwc" else x
        x, weights = (
            torch.nn.functional.pad(x, (0, w.trail[1], 0, w.trail[0])),
            weights - zero_b.view(-1, 1, 1, 1),
        )
        out = torch.conv2d(x, weights, None, w.stride, w.pad, w.dilation, w.groups).movedim(1, -1)
    bias, scale, requantizes = (
        named.get("bias", 0),
        named.get("scale", 1),
        w.out in ("int8", "uint8"),
    )
    out = ((out + bias) * scale if requantizes else out * scale + bias) + named.get("residual", 0)
    out = out if w.act == "none" else getattr(torch.nn.functional, w.act)(out)
    if requantizes:
        out = (out + named.get("zero_out", 0)).clip(np.iinfo(w.out).min, np.iinfo(w.out).max)
    return (out.movedim(-1, 1) if getattr(w, "layout", "") == "nchw" else out).numpy()


def attention_weights(w, q, k, mask=0, fill=None):
    scores = q @ k.repeat_interleave(w.sharing, 1).mT / w.D**0.5
    scores = (scores if fill is None else fill.where(fill < 0, scores)) + mask
    is_hidden = torch.full((w.T, w.S), w.causal).triu(w.S - w.T + 1)
    scores = scores.masked_fill(is_hidden, -np.inf)
    is_blind = (scores == -np.inf).all(-1, keepdim=True) & (not w.strict)
    return scores.softmax(-1).masked_fill(is_blind, 0), is_hidden


def torch_attention(w, q, k, v, mask=0, fill=None):
    weights, is_hidden = attention_weights(w, q, k, mask, fill)
    v = v.repeat_interleave(w.sharing, 1)
    return (weights[..., None] * v[:, :, None].masked_fill(is_hidden[..., None], 0)).sum(-2)


def assert_computes(spec, kernel, atol=5e-5):
    inputs, out = random_inputs(spec), parse_workload(spec).tensors[-1].dtype
    got = kernel(*inputs).view(ml_dtypes.bfloat16 if out == "bfloat16" else out).astype(np.float64)
    rtol = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 4e-3}.get(out, 0)
    atol = {"int32": 0, "int8": 0.5001, "uint8": 0.5001}.get(out, atol)
    want = torch_answer(spec, inputs)
    if isinstance(w := parse_workload(spec), Blocked):  # its weights reach 255
        atol = (0.04 if w.round_a else 1e-5) * 2 ** (w.bits + 4 * w.zeros) * w.K**0.5 / 4
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)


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
