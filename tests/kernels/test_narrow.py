"""int8 and bfloat16, on each instruction set. test_arm.py has AArch64's."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch
from accuracy import random_inputs, torch_answer
from emulation import for_this_cpu
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import INT8, matmuls, scheduled, word_cases
from support import assert_right_and_in_bounds, json_lines, refusal, run_command, run_tune

import rlens_tvm
from rlens_tvm import InputError
from rlens_tvm.bench.integers import integer_peers
from rlens_tvm.bench.libraries import LIBRARIES
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.reference import expect, make_inputs

# A CPU, the type that it multiplies, and its instruction.
SETS = {
    "x86-64": ("int8", r"pmaddwd.*xmm"),
    "x86-64-v3": ("int8", r"vpmaddwd.*ymm"),
    "skylake-avx512": ("int8", r"vpmaddwd.*zmm"),
    "alderlake": ("int8", r"vpdpbusd.*ymm"),
    "cascadelake": ("int8", r"vpdpbusd.*zmm"),
    "znver4": ("bfloat16", r"vdpbf16ps.*zmm"),
}
ARM_SETS = {
    "cortex-a72": ("int8", r"smlal"),
    "cortex-a76": ("int8", r"sdot"),
    "neoverse-n2": ("int8", r"smmla"),
    "neoverse-v2": ("bfloat16", r"bfdot"),
}


def build(shop, spec, schedule, cpu):
    lowered = shop.lower(spec, schedule, target := shop.cpu(cpu))
    if shop.device.features.issuperset(target.features):
        return shop.builder.emit(lowered)
    return for_this_cpu(shop, lowered)


@pytest.mark.parametrize("cpu", SETS)
@settings(max_examples=12)
@given(data=st.data(), threads=st.integers(1, 3))
def test_each_instruction_computes_any_workload(shop, cpu, data, threads):
    spec, schedule = data.draw(word_cases(SETS[cpu][0]))
    assert_right_and_in_bounds(shop, spec, build(shop, spec, schedule, cpu), threads)


@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v3", "cascadelake"])
@settings(max_examples=6)
@given(case=scheduled(matmuls(INT8).filter(lambda spec: "tb=0" in spec), "narrow_gemm"))
def test_weights_of_four_bits_compute_as_the_same_values_in_bytes(shop, cpu, case):
    spec, schedule = re.sub(r"N=(\d+)", lambda n: f"N={2 * int(n[1])}", case[0]), case[1]
    built, (a, _, *rest) = build(shop, f"{spec},b=int4", schedule, cpu), random_inputs(spec)
    expected = expect(workload := parse_workload(f"{spec},b=int4"), 0)
    assert isinstance(shop.harness(str(workload)).check(built.binary, expected), str)
    b = np.random.default_rng(0).integers(-8, 8, parse_workload(spec).tensors[1].shape, np.int8)
    halves = (b[..., ::2] & 15 | b[..., 1::2] << 4).view(np.uint8)
    in_bytes = shop.load(spec, build(shop, spec, schedule, cpu))(a, b, *rest)
    np.testing.assert_array_equal(shop.load(str(workload), built)(a, halves, *rest), in_bytes)


@pytest.mark.parametrize("cpu", ["x86-64-v3", "cascadelake"])
def test_weights_of_four_bits_may_stay_packed(shop, cpu):
    spec = "matmul:M=1,N=64,K=64,dtype=int8,b=int4,a=uint8,const=1"
    built = build(shop, spec, "narrow_gemm:mr=1,nv=2,pack_b=2", cpu)
    assert built.binary.layout.packed_bytes == 64 * 64 // 2
    assert isinstance(shop.harness(spec).check(built.binary, expect(parse_workload(spec), 0)), str)


@pytest.mark.parametrize("taps", ["R=5,S=5", "R=5,S=3", "R=4,S=4"])
def test_winograds_weights_never_outgrow_their_words(shop, taps):
    spec = f"conv2d:N=1,C=2,H=9,W=9,K=8,{taps},dtype=int8,const=1,zero_b=1"
    x, w, *rest = random_inputs(spec)
    w[:], rest[-1][:] = 127, -128
    fast, plain = (
        shop.load(spec, build(shop, spec, schedule, "x86-64-v3"))(x, w, *rest)
        for schedule in ("narrow_winograd:m=4,n=4,mr=2,nv=1", "narrow_direct:mr=2,nv=1")
    )
    np.testing.assert_array_equal(fast, plain)


@pytest.mark.parametrize("cpu", SETS | ARM_SETS)
@pytest.mark.parametrize(
    "shape",
    ["matmul:M=128,N=384,K=384", "conv2d:N=1,C=64,H=28,W=28,K=64,R=5,S=5,dilation=2,layout=nhwc"],
)
def test_default_loops_use_the_instruction_and_do_not_spill(shop, cpu, shape):
    dtype, instruction = (SETS | ARM_SETS)[cpu]
    target = shop.cpu(cpu, "aarch64" if cpu in ARM_SETS else "x86_64")
    loop = shop.hot_assembly(shop.lower(f"{shape},dtype={dtype},const=1", target=target))
    assert len(re.findall(instruction, loop)) >= 8
    assert not re.search("Spill|Reload", loop)


@pytest.mark.parametrize("cpu", [cpu for cpu in SETS if SETS[cpu][0] == "int8"])
@pytest.mark.parametrize(("a", "k"), [("uint8", 64), ("uint8", 65793), ("int8", 131071)])
def test_extreme_values_sum_exactly_up_to_the_longest_sum(shop, cpu, a, k):
    spec = f"matmul:M=2,N=2,K={k},dtype=int8,a={a}"
    ends, weights = np.array([np.iinfo(a).max, np.iinfo(a).min], a), np.int8([127, -128])
    kernel = shop.load(spec, build(shop, spec, None, cpu))
    got = kernel(ends[:, None].repeat(k, 1), weights[None].repeat(k, 0))
    assert got.dtype == np.int32
    assert got.tolist() == (k * np.outer(ends.astype(int), weights)).tolist()
    assert k > 64 or got[0, 0] == 2072640


@pytest.mark.parametrize("cpu", ["x86-64-v2", "x86-64-v3", "skylake-avx512"])
def test_clipped_weights_use_pairs_of_bytes_that_cannot_saturate(shop, cpu):
    spec = "matmul:M=2,N=4,K=640,dtype=int8,a=uint8,clip_b=1"
    assert "pmaddubsw" in shop.hot_assembly(shop.lower(spec, target=shop.cpu(cpu)))
    kernel = shop.load(spec, build(shop, spec, None, cpu))
    got = kernel(np.full((2, 640), 255, np.uint8), np.int8([[64, -64, 127, -128]] * 640))
    assert got.tolist() == [[640 * 255 * 64, -640 * 255 * 64] * 2] * 2


def test_the_largest_exact_depthwise_filter_and_the_next(shop):
    for rows, family in ((16, "depthwise"), (17, "narrow_direct")):
        spec = (
            f"conv2d:N=1,C=2,H={rows},W=16,K=2,R={rows},S=16,groups=2,dtype=int8,zero_a=1,zero_b=1"
        )
        x, w, zero_a, zero_b = (
            np.full(t.shape, 127, np.int8) for t in parse_workload(spec).tensors[:4]
        )
        got = shop.kernel(spec, family)(x, w, ~zero_a, ~zero_b)
        assert (got == rows * 16 * 255 * 255).all()
    with pytest.raises(Exception, match="a depthwise schedule cannot compute"):
        shop.lower(spec, "depthwise")


@pytest.mark.parametrize("out", ["int8", "uint8"])
def test_requantizing_rounds_ties_to_even_and_saturates(shop, out):
    kernel = shop.kernel(f"matmul:M=256,N=3,K=1,dtype=int8,out={out},zero_out=1")
    x, scale = np.arange(-128, 128, dtype=np.int8)[:, None], np.float32([0.5, 3, 1e30])
    got = kernel(x, np.ones((1, 3), np.int8), scale, np.array([7], out))
    wanted = (np.rint(x * scale) + 7).clip(np.iinfo(out).min, np.iinfo(out).max)
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    "keys", ["out=int8,zero_out=1", "out=uint8,a=uint8,zero_a=1,zero_b=1,zero_out=1,bias=1"]
)
def test_the_checks_own_inputs_seldom_saturate(keys):
    workload = parse_workload(f"matmul:M=40,N=40,K=700,dtype=int8,{keys}")
    values, limits = expect(workload, 0).values, np.iinfo(workload.out)
    assert np.isin(values, (limits.min, limits.max)).mean() < 0.1
    assert values.std() > 8


def test_a_sum_that_is_off_by_one_fails_the_check():
    workload = parse_workload("matmul:M=3,N=3,K=4096,dtype=int8,a=uint8")
    a, b = (array.astype(int) for array in make_inputs(workload, 0))
    assert expect(workload, 0).mismatch((a @ b).ravel()) is None
    assert "9 of 9" in expect(workload, 0).mismatch((a @ b).ravel() + 1, slack=8)


def test_every_bfloat16_converts_as_torch_does(shop):
    values = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)[None]
    for target in shop.runnable:
        kernel = shop.kernel("matmul:M=1,N=65536,K=1,dtype=bf16", "gemm", target)
        for factor in torch.tensor([1, 0.7, 3], dtype=torch.bfloat16):
            got, wanted = kernel(factor.view(1, 1), values), (values.float() * factor).bfloat16()
            torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("a=uint8", "a needs dtype=int8"),
        ("zero_b=1,dtype=bf16", "zero_b needs dtype=int8"),
        ("b=int4", "b=int4 needs an even N"),
        ("b=int8", "b=int8 cannot go with dtype=float32"),
        ("b=fp16,dtype=int8", "b=float16 cannot go with dtype=int8"),
        ("out=int32", "out=int32 needs dtype=int8"),
        ("dtype=uint8", "dtype cannot be 'uint8'"),
        ("dtype=int8,out=fp16", "not float16"),
        ("dtype=int8,zero_out=1", "zero_out needs out=int8"),
        ("dtype=int8,act=silu", "act=silu needs out=float32"),
        ("dtype=int8,out=uint8,residual=1", "residual needs out=int32"),
        ("dtype=int8,a=uint8", "may overflow int32; 65,793 fit"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused(keys, complaint):
    with pytest.raises(InputError, match=complaint):
        parse_workload(f"matmul:M=1,N=1,K=65794,{keys}")


def test_each_workload_has_one_spelling():
    plain = "matmul:M=1,N=2,K=3,dtype=int8"
    assert str(parse_workload(f"{plain},a=S8,b=int8,out=int32,zero_a=0")) == plain
    assert str(parse_workload("attention:B=1,H=2,T=3,D=4,S=3,G=2")) == "attention:B=1,H=2,T=3,D=4"


def test_cuda_refuses_zero_points_of_the_operands(tmp_path):
    done = run_tune(tmp_path, "matmul:M=8,N=8,K=8,dtype=int8,zero_b=1", "--target", "cuda")
    assert "takes int8 without zero_b" in refusal(done)


@pytest.mark.parametrize(
    "spec",
    [
        "matmul:M=9,N=40,K=33,dtype=int8,tb=1",
        "matmul:M=9,N=40,K=64,dtype=int8,a=uint8,const=1",
        "conv2d:N=1,C=16,H=8,W=8,K=16,R=3,S=3,pad=1,layout=nhwc,dtype=int8,const=1",
    ],
)
def test_every_peer_is_right_on_weights_too_small_to_saturate(spec):
    """So a form that bench leaves out is wrong by its own fault, and not by how we call it."""
    workload, (data, weights) = parse_workload(spec), random_inputs(spec)
    wanted = torch_answer(spec, inputs := [data, weights // 4])
    peers = list(integer_peers(workload, inputs, 1, np.abs(wanted).max()))
    assert {peer.library for peer in peers} == {"oneDNN", "ONNX Runtime", "torch"}
    for peer in peers:
        got = LIBRARIES[workload.kind].as_output(workload, torch.as_tensor(peer.call())).double()
        np.testing.assert_allclose(
            (got - 128) * peer.unit if peer.unit else got, wanted, 0, peer.unit
        )


@pytest.mark.long
def test_bench_races_the_new_kinds_and_they_load(tmp_path):
    specs = [
        "matmul:M=9,N=40,K=64,dtype=int8,a=uint8,const=1",
        "matmul:M=9,N=40,K=33,dtype=int8",
        "conv2d:N=1,C=16,H=8,W=8,K=16,R=3,S=3,pad=1,layout=nhwc,dtype=int8,a=uint8,const=1",
        "matmul:M=9,N=40,K=64,dtype=bfloat16,act=silu,const=1",
        "attention:B=1,H=4,G=2,T=5,S=9,D=16,causal=1,mask=1",
    ]
    rows = json_lines(run_command("bench", tmp_path, *specs, "--trials", 2, "--json"))
    assert [row["group"] for row in rows] == ["int8"] * 3 + ["bfloat16", "attention"]
    for row in rows[:3]:
        assert "ONNX Runtime" in {peer["name"] for peer in row["peers"]}
        assert all("s8" in form for form in row["left_out"])  # pmaddubsw's operands
    (folder,) = (tmp_path / "rlens-out").glob("*bfloat16*")
    a, b = torch.randn(9, 64).bfloat16(), torch.randn(64, 40).bfloat16()
    got = rlens_tvm.load(folder).bind(b)(a)
    torch.testing.assert_close(got, torch.nn.functional.silu(a.float() @ b.float()).bfloat16())
    arrays = (x.float().numpy().astype(ml_dtypes.bfloat16) for x in (a, b))
    np.testing.assert_array_equal(rlens_tvm.load(folder)(*arrays).astype(np.float32), got.float())
