"""CUDA kernels: their PTX in an interpreter against torch, and what ptxas makes of it."""

import itertools
import os
import random
import re
import subprocess
from dataclasses import replace
from importlib import metadata

import numpy as np
import pytest
from accuracy import assert_computes, assert_keeps_the_rule, random_inputs
from gpus import Interpreted, gpu_target
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from interpreter.memory import Fault
from strategies import gpu_cases

from rlens_tvm.backends import catalog
from rlens_tvm.backends.cuda import pressure as gpu_pressure
from rlens_tvm.ir.decisions import Advice, Hints
from rlens_tvm.ir.gpu import FAST_MATH, JETSONS, Launch, generation, typical_gpu
from rlens_tvm.learn.corpus import draw_gpu_workload
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.reference import make_inputs
from rlens_tvm.ops.workload import Stress
from rlens_tvm.policy import occupancy
from rlens_tvm.search.ranking import Ranking
from rlens_tvm.support.errors import WorkerError

PTXAS = metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
LARGE = "matmul:M=1024,N=1024,K=1024"
HALF_CONV = "conv2d:N=2,C=16,H=9,W=7,K=24,R=3,S=3,pad=1,layout=nhwc,dtype=float16,bias=1,act=gelu"
LONG = pytest.mark.long
INTERPRETED = "sm_53", "sm_72", "sm_87", "sm_90"
BYTES = "matmul:M=4,N=64,K=64,dtype=int8"
DEPTHWISE = "conv2d:N=2,C=24,H=9,W=7,K=24,R=3,S=3,pad=1,groups=24"


@pytest.fixture(scope="module")
def lower(builder):
    def lower(spec, schedule, target="sm_80"):
        target = gpu_target(target) if isinstance(target, str) else target
        return builder.lower(parse_workload(spec), target, catalog.parse_schedule(schedule))

    return lower


@pytest.fixture(scope="module")
def interpreted(builder, lower):
    def interpreted(spec, schedule, arch="sm_80", edit=str):
        lowered = lower(spec, schedule, arch)
        ptx = builder.emit(replace(lowered, ir=edit(lowered.ir))).compiled.ptx
        return Interpreted(spec, lowered, ptx)

    return interpreted


def default_of(spec, arch):
    return str(Ranking(catalog.templates(parse_workload(spec), gpu_target(arch), 1), 1, 0).default)


def hint(**switch):
    return Hints.of(Advice("run", tuple((name, str(value)) for name, value in switch.items())))


@pytest.mark.long
@pytest.mark.parametrize("family", ["tiled", "tensor", "lanes", "skinny", "strips"])
@settings(max_examples=int(os.environ.get("EXAMPLES", 12)))
@given(data=st.data(), arch=st.sampled_from([*INTERPRETED, "sm_75", "sm_120"]))
def test_any_schedule_computes_any_workload(interpreted, family, data, arch):
    spec, schedule = data.draw(gpu_cases(family))
    given = parse_workload(spec), gpu_target(arch), catalog.parse_schedule(schedule)
    assume(not catalog.instantiate(*given).obstacle)
    assert_computes(spec, interpreted(spec, schedule, arch))


@pytest.mark.parametrize(
    "arch", [pytest.param(a, marks=[LONG] * (a != "sm_87")) for a in INTERPRETED]
)
@pytest.mark.parametrize(
    ("spec", "schedule"),
    [
        ("matmul:M=67,N=35,K=137,bias=1,act=gelu", "tiled:tm=4,tn=4,ty=8,tx=8,split=3"),
        (
            "matmul:M=17,N=36,K=41,dtype=int8,a=uint8,out=int8,zero_out=1",
            "tiled:tm=2,tn=4,ty=4,tx=8",
        ),
        ("matmul:M=41,N=35,K=77,dtype=float16", "tensor:wm=2,wn=1,wy=1,wx=2,wk=1,split=2"),
        ("matmul:M=24,N=48,K=176,dtype=int8,bias=1", "tensor:wm=1,wn=2,wy=2,wx=1,stages=3"),
        (HALF_CONV, "tensor:wm=2,wn=1,wy=2,wx=2,stages=3"),
        ("matmul:M=3,N=37,K=301,dtype=bfloat16,tb=1,bias=1", "skinny:tm=3,tn=2,ty=16,split=2"),
        (f"{DEPTHWISE},layout=nhwc,dtype=float16,bias=1,act=relu6", "strips:th=4,tc=8"),
        ("softmax:M=5,N=1009", "lanes:tx=128,ty=2,hold=1"),
    ],
)
def test_every_family_at_odd_sizes(interpreted, spec, schedule, arch):
    if arch == "sm_53" and schedule.startswith("tensor"):
        schedule = "tiled:tm=2,tn=4,ty=8,tx=8"
    assert_computes(spec, interpreted(spec, schedule, arch))


@pytest.mark.parametrize(
    ("spec", "schedule"),
    [
        ("matmul:M=19,N=35,K=37,bias=1,act=gelu", "tiled:tm=4,tn=4,ty=4,tx=8,split=2"),
        ("matmul:M=17,N=19,K=37,dtype=float16,act=relu", "tensor:wm=1,wn=1,wy=1,wx=2"),
        ("matmul:M=3,N=37,K=101,tb=1,act=silu", "skinny:tm=3,tn=2,ty=16"),
        (f"{DEPTHWISE},layout=nhwc,act=relu6", "strips:th=4,tc=8"),
        ("softmax:M=9,N=209", "lanes:tx=64,ty=2,hold=1"),
        ("softmax:M=9,N=209", "lanes:tx=64,ty=2,hold=0"),
        ("softmax:M=9,N=209,backward=1", "lanes:tx=64,ty=2"),
    ],
)
def test_every_family_keeps_the_rule_on_the_tuners_hard_inputs(interpreted, spec, schedule):
    kernel = interpreted(spec, schedule)
    for stress in Stress:
        assert_keeps_the_rule(spec, kernel, make_inputs(parse_workload(spec), 1, stress))


@pytest.mark.parametrize(
    ("spec", "schedule"),
    [
        ("matmul:M=1,N=1,K=1", "tiled"),
        ("matmul:M=1,N=1009,K=1", "tiled:tm=1,tn=4,ty=1,tx=64"),
        ("matmul:M=64,N=132,K=72,ta=1", "tiled:tm=4,tn=12,ty=8,tx=8,bk=16,stages=3"),
        ("matmul:M=136,N=72,K=200,dtype=bfloat16", "tensor:wm=4,wn=4,wy=2,wx=2,stages=4"),
        ("matmul:M=40,N=72,K=88,dtype=float16,out=float32,ta=1,tb=1", "tensor:wy=1,wx=2"),
        ("conv2d:N=1,C=8,H=6,W=6,K=12,R=3,S=3,dtype=int8,a=uint8", "tensor:wm=1,wn=1,wy=1,wx=1"),
        ("conv2d:N=3,C=8,H=6,W=6,K=12,R=1,S=1,bias=1", "tiled:tm=4,tn=8,ty=4,tx=8"),
        ("conv2d:N=1,C=3,H=9,W=9,K=6,R=3,S=3,pad=1,stride=2,groups=3", "strips"),
        ("matmul:M=1009,N=2,K=64,dtype=float16", "skinny:tm=2,tk=8,tx=16,ty=8"),
        ("softmax:M=3,N=1000", "lanes:tx=64,ty=1,hold=0"),
        ("softmax:M=3,N=1000,backward=1", "lanes:tx=256,ty=2,hold=1"),
    ],
)
def test_whole_tiles_and_other_layouts(interpreted, spec, schedule):
    assert_computes(spec, interpreted(spec, schedule))


@pytest.mark.parametrize(
    "schedule", ["tiled:tm=1,tn=1,ty=4,bk=64", "tensor:wm=1,wn=1,wy=1,wx=1,wk=4"]
)
def test_float16_is_summed_in_float32(interpreted, schedule):
    kernel = interpreted("matmul:M=4,N=16,K=2560,dtype=float16", schedule)
    assert (kernel(np.ones((4, 2560), "f2"), np.ones((2560, 16), "f2")) == 2560).all()


SMALL_TILES = "matmul:M=33,N=36,K=37", "tiled:tm=4,tn=4,ty=8,tx=8"
SMALL_WARPS = "matmul:M=32,N=32,K=96,dtype=float16", "tensor:wm=1,wn=1,wy=2,wx=2"


@LONG
@pytest.mark.parametrize(
    ("spec", "schedule", "arch", "old", "new", "complaint"),
    [
        (*SMALL_TILES, "sm_53", "__syncthreads();", "", "race"),
        (*SMALL_TILES, "sm_53", "< 37)", "< 38)", "outside its array"),
        (*SMALL_TILES, "sm_53", "move<4>", "move<8>", "misaligned"),
        (*SMALL_TILES, "sm_72", "  __syncthreads();", "if (threadIdx.x) __syncthreads();", "race"),
        (*SMALL_WARPS, "sm_72", "  sync_warp();", "", "race"),
        (*SMALL_WARPS, "sm_87", "await_copies<0>", "await_copies<1>", "race|Not equal"),
        (*SMALL_WARPS, "sm_90", '".trans"', '""', "Not equal"),
        (*SMALL_WARPS, "sm_90", "{%4, %5, %6, %7}", "{%4, %6, %5, %7}", "Not equal"),
        ("softmax:M=5,N=1009", "lanes:tx=256,ty=1", "sm_87", "__syncthreads();", "", "race"),
    ],
)
def test_planted_faults_are_caught(interpreted, spec, schedule, arch, old, new, complaint):
    assert_computes(spec, interpreted(spec, schedule, arch))
    broken = interpreted(spec, schedule, arch, lambda source: source.replace(old, new))
    with pytest.raises((AssertionError, Fault), match=complaint):
        assert_computes(spec, broken)


@pytest.mark.parametrize("kind", ["float16", "float16,ta=1,tb=1", "int8"])
def test_wmma_has_lines_that_start_at_a_multiple_of_a_fragment(interpreted, kind):
    """The interpreter checks the strides, which a vector of padding would make 144 and 80 bytes."""
    spec = f"matmul:M=32,N=64,K=32,dtype={kind}"
    kernel = interpreted(spec, "tensor:wm=2,wn=2,wy=1,wx=2,wk=2", "sm_72")
    assert_computes(spec, kernel)
    assert int(re.search(r"\.shared \.align (\d+)", kernel._ptx)[1]) % 32 == 0


def test_bank_conflicts_and_scattered_loads_are_counted(interpreted):
    def run(spec, schedule):
        (kernel := interpreted(spec, schedule))(*random_inputs(spec))
        return kernel.run

    assert run("matmul:M=4,N=32,K=96", "tiled:tm=1,tn=4,ty=4,tx=8,bk=32").conflicts_in_loops
    assert not run("matmul:M=32,N=32,K=96", "tiled:tm=4,tn=4,ty=8,tx=8,bk=32").conflicts_in_loops
    rows = "matmul:M=1,N=32,K=64,tb=1"
    assert run(rows, "skinny:tn=1,tk=1,tx=32,ty=1").load_efficiency < 0.2
    assert run(rows, "skinny:tn=1,tk=4,tx=2,ty=16").load_efficiency == 1


@LONG
@pytest.mark.parametrize("arch", ["sm_72", "sm_87"])
@pytest.mark.parametrize("kind", ["", ",dtype=float16", ",dtype=int8"])
def test_the_defaults_have_no_bank_conflict_and_no_spill(builder, lower, interpreted, kind, arch):
    """Its accesses follow from the schedule, so one block of a small product shows them."""
    schedule = default_of(spec := f"matmul:M=4096,N=4096,K=4096{kind}", arch)
    assert builder.emit(lower(spec, schedule, arch)).registers.hot_spills == 0
    kernel = interpreted(small := f"matmul:M=64,N=64,K=640{kind}", schedule, arch)
    assert_computes(small, kernel)
    assert (kernel.run.conflicts_in_loops, kernel.run.load_efficiency) == (0, 1)


@pytest.mark.long
@pytest.mark.parametrize("arch", [*JETSONS, "sm_75", "sm_86", "sm_90", "sm_100", "sm_120"])
def test_every_family_compiles_and_its_ptx_suits_an_old_driver(builder, arch, tmp_path):
    """ptxas refuses an instruction that is newer than the version which the PTX declares."""
    target, families = gpu_target(arch), set()
    for workload in map(parse_workload, (HALF_CONV, "softmax:M=64,N=4096", BYTES)):
        for family, space in itertools.groupby(catalog.templates(workload, target, 1), type):
            built = builder.emit(builder.lower(workload, target, next(space).schedule))
            assert 8 < built.registers.per_thread <= 255
            assert f".target {arch}" in built.compiled.ptx
            assert ("mma.sync" in built.compiled.ptx) == (family.family == "tensor")
            (tmp_path / "k.ptx").write_text(built.compiled.ptx)
            subprocess.run([PTXAS, f"-arch={arch}", "k.ptx"], cwd=tmp_path, check=True)
            families.add(family.family)
    assert families == {"tiled", "lanes", "skinny"} | (
        {"tensor"} if generation(arch) > 69 else set()
    )


def test_hints_change_the_registers_that_ptxas_reports(builder, lower):
    lowered = lower(LARGE, "tiled:tm=8,tn=8,ty=16,tx=16", "sm_87")
    stock, capped, bounded, again = (
        builder.emit(lowered, hints)
        for hints in (Hints(), hint(maxnreg=64), hint(min_blocks=3), Hints())
    )
    assert (stock.registers.per_thread > 96, stock.registers.hot_spills) == (True, 0)
    assert (capped.registers.per_thread, bounded.registers.per_thread) == (64, 80)
    assert capped.registers.spills > 0
    assert stock.registers.occupancy < bounded.registers.occupancy < capped.registers.occupancy
    assert stock.registers.shared_bytes == 2 * 8 * (132 + 128) * 4
    assert again.binary == stock.binary
    assert len({stock.code_hash, capped.code_hash, bounded.code_hash}) == 3


@pytest.mark.parametrize(
    "hints",
    [hint(maxnreg="64) oops("), hint(maxnreg=64, min_blocks=2), hint(a=1), Hints(allocator="pbqp")],
)
def test_other_hints_are_refused(builder, lower, hints):
    with pytest.raises(WorkerError, match="maxnreg"):
        builder.emit(lower(LARGE, "tiled"), hints)


def test_a_launch_over_the_chips_limits_is_refused(builder, lower):
    assert "32K registers a block" in typical_gpu("sm_62").refusal(Launch(1, 1024), 35)
    assert typical_gpu("sm_61").refusal(Launch(1, 1024), 35) is None
    lowered = lower(LARGE, "tiled:tm=4,tn=4,ty=32,tx=32", "sm_62")
    assert builder.emit(lowered).registers.per_thread <= 32
    with pytest.raises(WorkerError, match=r"1024 threads of 3[3-5] registers .* 32K registers"):
        builder.emit(lowered, hint(maxnreg=35))
    for schedule, cause in {"tiled:ty=64,tx=32": "threads", "tiled:bk=64": "shared memory"}.items():
        with pytest.raises(WorkerError, match=cause):
            lower(LARGE, schedule, "sm_62")
    with pytest.raises(WorkerError, match="no tensor cores"):
        lower(HALF_CONV, "tensor", "sm_62")


def test_there_is_no_fast_math_unless_asked(builder, lower):
    plain, case = gpu_target("sm_87"), ("softmax:M=8,N=64", "lanes")
    assert (
        ".ftz.f32 \t%f"
        in builder.emit(lower(*case, replace(plain, mattr=(FAST_MATH,)))).compiled.ptx
    )
    assert "add.ftz" not in builder.emit(lower(*case, plain)).compiled.ptx


def test_tensors_past_32_bits_get_wide_indices(builder, lower):
    lowered = lower("matmul:M=65537,N=65537,K=16,dtype=float16", "tensor")
    assert "int64_t v" in lowered.ir
    assert builder.emit(lowered).registers.per_thread


@pytest.mark.long
def test_the_pressure_model_is_nearer_to_ptxas_than_the_formula(builder):
    target, draw = gpu_target("sm_87"), random.Random(1)
    space = [draw.choice(catalog.templates(draw_gpu_workload(draw), target, 1)) for _ in range(40)]
    built = (builder.emit(builder.lower(t.workload, target, t.schedule)) for t in space)
    truth = np.array([b.registers.hot_pressure for b in built]) - [t.register_limit for t in space]
    model, formula = gpu_pressure.predict(space).excess, gpu_pressure.loop_features(space)[:, 0]
    assert np.abs(model - truth).mean() < np.abs(formula - truth).mean()


def test_the_policy_learns_a_planted_action(builder, lower):
    stock = builder.emit(lower(LARGE, "tiled:tm=8,tn=8,ty=16,tx=8"))
    good = max(occupancy.actions(stock), key=lambda a: (a.features[2], a.features[0])).hints

    def trials_to_find_it(seed, weights):
        policy = occupancy.OccupancyPolicy("learned", stock, seed, weights)
        for count, hints in enumerate(iter(policy.act, None), start=1):
            policy.reward(hints, 0.1 if hints == good else -0.03)
            if hints == good:
                return count

    weights = occupancy.first_weights()
    first = [trials_to_find_it(seed, occupancy.first_weights()) for seed in range(10)]
    later = [trials_to_find_it(seed, weights) for seed in range(40)][-10:]
    assert np.mean(later) < 2 < 4 < np.mean(first)
