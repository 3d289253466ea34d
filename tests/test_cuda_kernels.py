"""CUDA kernels: their source on CPU threads against torch, and what ptxas makes of it."""

import itertools
import random
import subprocess
from dataclasses import replace
from importlib import metadata

import numpy as np
import pytest
from gpus import gpu_target, on_threads
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import IEEE, convs, matmuls, scheduled, softmaxes
from support import assert_computes

from rlens_tvm.backends import catalog
from rlens_tvm.backends.cuda import pressure as gpu_pressure
from rlens_tvm.ir.decisions import Advice, Hints
from rlens_tvm.ir.gpu import FAST_MATH, JETSONS, Launch, typical_gpu
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.policy import occupancy
from rlens_tvm.support.process import WorkerError
from rlens_tvm.tuning.corpus import draw_gpu_workload

PTXAS = metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
LARGE = "matmul:M=1024,N=1024,K=1024"
HALF_CONV = "conv2d:N=2,C=16,H=9,W=7,K=24,R=3,S=3,pad=1,layout=nhwc,dtype=float16,bias=1,act=gelu"
PRODUCTS = st.one_of(matmuls(IEEE), *(convs(k, IEEE) for k in ("any", "pointwise", "depthwise")))
FILES = itertools.count()


@pytest.fixture(scope="module")
def lower(builder):
    def lower(spec, schedule, target="sm_80"):
        target = gpu_target(target) if isinstance(target, str) else target
        return builder.lower(parse_workload(spec), target, catalog.parse_schedule(schedule))

    return lower


@pytest.fixture(scope="module")
def threaded(lower, tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")

    def threaded(spec, schedule, arch="sm_80", edit=str):
        lowered = lower(spec, schedule, arch)
        return on_threads(spec, lowered, folder / f"{next(FILES)}.so", edit(lowered.ir))

    return threaded


def hint(**switch):
    return Hints.of(Advice("run", tuple((name, str(value)) for name, value in switch.items())))


@pytest.mark.long
@pytest.mark.parametrize("family", ["tiled", "tensor", "lanes"])
@settings(max_examples=16)
@given(data=st.data(), arch=st.sampled_from(["sm_72", "sm_80"]))
def test_any_schedule_computes_any_workload(threaded, family, data, arch):
    spec, schedule = data.draw(scheduled(softmaxes() if family == "lanes" else PRODUCTS, family))
    assert_computes(spec, threaded(spec, schedule, arch))


@pytest.mark.parametrize(
    ("spec", "schedule"),
    [
        ("matmul:M=127,N=131,K=137", "tiled"),
        ("matmul:M=1,N=1,K=1", "tiled"),
        ("matmul:M=1,N=1009,K=1", "tiled:tm=1,tn=4,ty=1,tx=64"),
        ("matmul:M=256,N=132,K=72,ta=1", "tiled:tm=4,tn=12,ty=8,tx=8,bk=16,stages=3"),
        ("matmul:M=136,N=72,K=200,dtype=float16", "tensor:wm=4,wn=4,wy=2,wx=2,stages=4"),
        ("matmul:M=40,N=72,K=88,dtype=float16,out=float32,ta=1,tb=1", "tensor:wy=1,wx=2"),
        (HALF_CONV, "tensor:wm=2,wn=1,wy=2,wx=2,stages=3"),
        ("conv2d:N=3,C=8,H=6,W=6,K=12,R=1,S=1,bias=1", "tiled:tm=4,tn=8,ty=4,tx=8"),
        ("conv2d:N=1,C=13,H=9,W=9,K=13,R=3,S=3,pad=1,groups=13", "tiled:tm=1,tn=4,ty=1,tx=16"),
        ("softmax:M=5,N=1009", "lanes:tx=128,ty=2,hold=1"),
        ("softmax:M=3,N=1000", "lanes:tx=64,ty=1,hold=0"),
        ("softmax:M=3,N=1000,backward=1", "lanes:tx=256,ty=2,hold=1"),
    ],
)
def test_whole_tiles_and_odd_sizes(threaded, spec, schedule):
    assert_computes(spec, threaded(spec, schedule))


@pytest.mark.parametrize("schedule", ["tiled:tm=1,tn=1,ty=4,bk=64", "tensor:wm=1,wn=1,wy=1,wx=1"])
def test_float16_is_summed_in_float32(threaded, schedule):
    kernel = threaded("matmul:M=4,N=16,K=4096,dtype=float16", schedule)
    assert (kernel(np.ones((4, 4096)), np.ones((4096, 16))) == 4096).all()


@pytest.mark.long
@pytest.mark.parametrize(
    ("spec", "schedule", "arch", "line"),
    [
        ("matmul:M=33,N=35,K=37", "tiled:tm=4,tn=4,ty=8,tx=8", "sm_53", "__syncthreads();"),
        (HALF_CONV, "tensor:wm=1,wn=1,wy=2,wx=2", "sm_80", "__syncthreads();"),
        ("matmul:M=32,N=32,K=64", "tiled:tm=4,tn=4,ty=8,tx=8", "sm_80", "await_copies<0>();"),
        ("softmax:M=5,N=1009", "lanes:tx=256,ty=1", "sm_87", "__syncthreads();"),
    ],
)
def test_the_check_fails_without_a_barrier(threaded, spec, schedule, arch, line):
    assert_computes(spec, threaded(spec, schedule, arch))
    broken = threaded(spec, schedule, arch, lambda source: source.replace(line, "", 1))
    with pytest.raises(AssertionError, match="Not equal"):
        assert_computes(spec, broken)


@pytest.mark.long
@pytest.mark.parametrize("arch", [*JETSONS, "sm_80", "sm_86", "sm_89", "sm_90"])
def test_every_family_compiles_and_its_ptx_suits_an_old_driver(builder, arch, tmp_path):
    """ptxas refuses an instruction that is newer than the version which the PTX declares."""
    target, families = gpu_target(arch), set()
    for workload in map(parse_workload, (HALF_CONV, "softmax:M=64,N=4096")):
        for family, space in itertools.groupby(catalog.templates(workload, target, 1), type):
            built = builder.emit(builder.lower(workload, target, next(space).schedule))
            assert 8 < built.registers.per_thread <= 255
            assert f".target {arch}" in built.compiled.ptx
            assert ("wmma.mma" in built.compiled.ptx) == (family.family == "tensor")
            (tmp_path / "k.ptx").write_text(built.compiled.ptx)
            subprocess.run([PTXAS, f"-arch={arch}", "k.ptx"], cwd=tmp_path, check=True)
            families.add(family.family)
    assert families == {"tiled", "lanes"} | ({"tensor"} if arch >= "sm_70" else set())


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
    assert stock.registers.shared_bytes == 2 * 2 * 8 * 132 * 4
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
