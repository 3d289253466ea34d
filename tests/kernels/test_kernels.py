import re
import subprocess

import numpy as np
import pytest
from accuracy import random_inputs, torch_answer
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import FAMILY_CASES, FLOATS, INT8, attentions, convs, matmuls, scheduled, softmaxes
from support import CPUS, assert_right_and_in_bounds

from rlens_tvm.backends import catalog
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.reference import expect, make_inputs

DEPTHWISE_13 = "conv2d:N=1,C=13,H=9,W=11,K=13,R=3,S=3,pad=1,groups=13,layout=nhwc"
VECTOR_MULTIPLY = {
    "avx512": r"vfmadd\d+ps.*zmm",
    "avx2": r"vfmadd\d+ps.*ymm",
    "generic": r"mulps",
    "neon": r"fmla\s+v\d+\.4s",
}


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILY_CASES)
@given(data=st.data(), threads=st.integers(1, 5))
def test_any_schedule_computes_any_workload(shop, family, data, threads):
    spec, schedule = data.draw(FAMILY_CASES[family])
    target = data.draw(st.sampled_from(shop.runnable))
    assert_right_and_in_bounds(shop, spec, shop.build(spec, schedule, target), threads)


@pytest.mark.parametrize("family", ["winograd", "flash", "decode"])
@settings(max_examples=6)
@given(data=st.data())
def test_shuffles_of_sixteen_lanes_on_any_cpu(shop, family, data):
    workloads = convs("winograd", FLOATS[:1]) if family == "winograd" else attentions()
    spec, schedule = data.draw(scheduled(workloads, family))
    spec = re.sub(r",(out|b)=\w+", "", spec)
    assert_right_and_in_bounds(shop, spec, shop.build_like("znver5", spec, schedule))


@pytest.mark.parametrize(
    "spec",
    [
        "matmul:M=127,N=131,K=137",
        "matmul:M=1,N=1,K=1",
        "matmul:M=1,N=1009,K=1",
        DEPTHWISE_13,
        DEPTHWISE_13.replace("nhwc", "nchw"),
        "conv2d:N=1,C=128,H=5,W=6,K=20,R=3,S=3,pad=1,stride=2",
    ],
)
def test_awkward_sizes(shop, spec):
    for target in shop.runnable:
        assert_right_and_in_bounds(shop, spec, shop.build(spec, target=target))


@pytest.mark.parametrize(("mc", "waits_in_output"), [(100, False), (1500, True)])
def test_sums_wait_between_slices_in_scratch_unless_the_block_is_large(shop, mc, waits_in_output):
    spec = "matmul:M=1500,N=1500,K=20,bias=1,act=relu,residual=1"
    built = shop.build(spec, f"gemm:kc=8,mc={mc}")
    assert (built.binary.layout.scratch_bytes < 4 * mc * 1500) == waits_in_output
    assert_right_and_in_bounds(shop, spec, built, threads=2)


@pytest.mark.parametrize("isa", CPUS)
@pytest.mark.parametrize(
    "spec",
    [
        "matmul:M=127,N=131,K=137",
        "matmul:M=127,N=131,K=137,dtype=float16",
        "conv2d:N=1,C=19,H=23,W=23,K=67,R=3,S=3,pad=1",
        "conv2d:N=1,C=19,H=23,W=23,K=67,R=5,S=5,stride=2",
        "matmul:M=1001,N=1,K=515",
        DEPTHWISE_13,
    ],
)
def test_default_hot_loops_are_vectorised_and_convert_nothing(shop, spec, isa):
    lowered = shop.lower(spec, target=shop.isa(isa))
    loop = shop.hot_assembly(lowered)
    assert len(re.findall(VECTOR_MULTIPLY[isa], loop)) >= 4
    assert not re.search(r"vfmadd\d+ss|mulss|fmadd\s|cvtph|fcvt|call", loop)


@pytest.mark.parametrize("schedule", [None, "gemm:kc=100"])
def test_float16_accumulates_in_float32(shop, schedule):
    kernel = shop.kernel("matmul:M=4,N=16,K=4096,dtype=float16", schedule)
    out = kernel(np.ones((4, 4096), np.float16), np.ones((4096, 16), np.float16))
    assert out.dtype == np.float16
    assert (out == 4096).all()


def test_float16_inputs_give_float32_outputs_past_float16s_range(shop):
    kernel = shop.kernel("matmul:M=2,N=2,K=8,dtype=float16,out=float32")
    assert (
        kernel(np.full((2, 8), 300, np.float16), np.full((8, 2), 300, np.float16)) == 720000
    ).all()


def test_float16_without_f16c_links_alone(shop, tmp_path):
    spec, plain = "matmul:M=17,N=19,K=23,dtype=float16", shop.runnable[-1]
    built = shop.builder.emit(shop.lower(spec, target=plain))
    (tmp_path / "kernel.o").write_bytes(built.code)
    alone = ["c++", "-shared", "-nostdlib", "-Wl,--no-undefined", "kernel.o", "-o", "kernel.so"]
    subprocess.run(alone, cwd=tmp_path, check=True)
    a, b = random_inputs(spec)
    a[:2], b[:, :2] = 0, 1
    a[0, 0], a[1, 1] = 65504, 2**-24
    got = shop.load(spec, built)(a, b)
    assert (got[0, 0], got[1, 1]) == (65504, 2**-24)
    np.testing.assert_allclose(got, torch_answer(spec, [a, b]), rtol=1e-3, atol=1e-5)


def test_every_float16_converts_as_numpy_does(shop):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, -1)
    for target in shop.runnable:
        kernel = shop.kernel("matmul:M=1,N=65536,K=1,dtype=float16", "gemm", target)
        for factor in np.float16([1, 0.7, 3]):
            with np.errstate(all="ignore"):
                wanted = (halves.astype(np.float32) * np.float32(factor)).astype(np.float16)
            np.testing.assert_array_equal(kernel(np.full((1, 1), factor), halves), wanted)


@pytest.mark.parametrize(("act", "end", "rtol"), [("gelu", 12, 2e-7), ("silu", 100, 4e-7)])
def test_an_activation_over_its_whole_range(shop, act, end, rtol):
    spec = f"matmul:M=1,N=4003,K=1,act={act}"
    x = np.float32([[*np.linspace(-end, end, 4000), 1e30, -1e30, np.nan]])
    inputs = [np.ones((1, 1), np.float32), x]
    np.testing.assert_allclose(shop.kernel(spec)(*inputs), torch_answer(spec, inputs), rtol, 4e-7)


def test_softmax_of_large_masked_and_missing_values(shop):
    spec = "softmax:M=5,N=3"
    x = np.float32(
        [[0, 1, -1], [1e4, 1e4 + 1, 0], [-1e4, -1e4, -1e4], [0, -np.inf, 1], [np.nan, 0, 0]]
    )
    for target in shop.runnable:
        got = shop.kernel(spec, target=target)(x)
        np.testing.assert_allclose(got, torch_answer(spec, [x]), rtol=1e-6)


@settings(max_examples=120)
@given(matmuls() | matmuls(INT8) | convs("any") | convs("any", INT8) | softmaxes() | attentions())
def test_the_judge_agrees_with_torch(spec):
    workload = parse_workload(spec)
    expected, whole = expect(workload, 5), torch_answer(spec, make_inputs(workload, 5))
    np.testing.assert_allclose(expected.values, whole.ravel()[expected.positions], atol=1e-12)
    assert {0, whole.size - 1} <= set(expected.positions)


@pytest.mark.parametrize(("m", "error"), [(2, 2e-6), (4, 1e-5)])
def test_winograd_keeps_to_its_stated_error(shop, m, error):
    spec = "conv2d:N=1,C=256,H=14,W=14,K=64,R=3,S=3,pad=1"
    inputs = random_inputs(spec)
    wanted = torch_answer(spec, inputs)
    got = shop.kernel(spec, f"winograd:m={m}")(*inputs)
    assert np.abs(got - wanted).max() < error * np.abs(wanted).max()


@pytest.mark.parametrize(
    "spec",
    [
        "matmul:M=9180,N=1913,K=3049,dtype=float16",
        "conv2d:N=8,C=64,H=1024,W=128,K=64,R=3,S=3,pad=1,const=1",
        "conv2d:N=8,C=64,H=1024,W=128,K=64,R=5,S=5,stride=2,const=1,layout=nhwc",
        "conv2d:N=8,C=64,H=1024,W=128,K=64,R=3,S=3,groups=64",
        "matmul:M=9180,N=1913,K=30490,dtype=int8,out=int8",
        "attention:B=1,H=2,T=200000,D=64,causal=1,mask=1",
    ],
)
def test_scratch_is_a_few_cache_blocks_however_large_the_arrays(shop, spec):
    workload, target = parse_workload(spec), shop.isa("avx512")
    assert workload.tensors[0].nbytes > 50 << 20
    space = catalog.templates(workload, target, 1)
    for number in np.random.default_rng(0).choice(len(space), 8):
        layout = shop.builder.lower(workload, target, space[number].schedule).layout
        assert layout.scratch_bytes < 4 << 20
