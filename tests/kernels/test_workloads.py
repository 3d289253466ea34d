import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import convs, matmuls

from rlens_tvm import InputError
from rlens_tvm.bench.summary import group_of
from rlens_tvm.config.suites import read_entries
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ops import reference
from rlens_tvm.ops.operators import parse_workload

CLEAN = "matmul:M=8,N=4,K=2,dtype=float16"
CONV = "conv2d:N=1,C=6,H=8,W=8,K=6,R=3,S=3"


@pytest.mark.parametrize(
    "spec",
    [
        " MatMul : m = 8, n = 4, k = 2, DTYPE = FP16 ",
        "matmul:dtype=half,K=2,N=4,M=8,",
        "Matmul: 8 X 4×2, dtype=half",
        "matmul:M=08,N=4,K=2,dtype=f16,out=float16,batch=1,bias=false,act=None",
    ],
)
def test_spellings_of_one_workload(spec):
    assert str(parse_workload(spec)) == CLEAN


@given(st.one_of(matmuls(), convs("any")))
def test_the_canonical_spelling_reads_back(spec):
    workload = parse_workload(spec)
    assert parse_workload(str(workload)) == workload


@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 3), st.integers(1, 2))
def test_same_padding_keeps_the_size_over_the_stride_with_no_row_to_spare(size, taps, step, gap):
    keys = f"H={size},W=5,R={taps},S=2,stride={step}x1,dilation={gap}x1"
    w = parse_workload(f"conv2d:N=1,C=1,K=1,{keys},pad=SAME")
    assert (w.OH, w.OW, w.pad[1], w.trail[1]) == (-(-size // step), 5, 0, 1)
    assert w.padded[0] == max(size, (w.OH - 1) * step + w.span[0])


def test_shapes_follow_the_interface():
    shapes = [
        t.shape for t in parse_workload(f"{CONV},stride=2X1,groups=3,bias=1,layout=NHWC").tensors
    ]
    assert shapes == [(1, 8, 8, 6), (6, 2, 3, 3), (6,), (1, 3, 6, 6)]
    shapes = [t.shape for t in parse_workload("matmul:M=2,N=3,K=4,batch=5,ta=1,tb=1").tensors]
    assert shapes == [(5, 4, 2), (5, 3, 4), (5, 2, 3)]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("matmul:M=0,N=1,K=1", "M must be a whole number from 1"),
        ("matmul:M=1,N=-1,K=1", "N must be.*'-1'"),
        ("matmul:M=1,N=1,K=abc", "K must be.*'abc'"),
        ("matmul:M=1,N=1,K=99999999999", "to 2147483647"),
        ("matmul:M=1,N=1,K=1,dtpye=fp16", "no key 'dtpye'; did you mean dtype"),
        ("matmul:M=1,N=1,K=1,m=2", "M is given twice"),
        ("matmul:M=1,N=1", "needs K"),
        ("matmul:M=1,N=1,K", "key=value"),
        ("matmul:M=1,N=1,K=1,dtype=int4", "dtype cannot be 'int4'"),
        ("softmax:M=3,N=3,act=relu", "softmax has no key 'act'"),
        ("matmull:M=1,N=1,K=1", "did you mean matmul"),
        (f"{CONV},groups=4", "groups=4 does not divide C=6"),
        (f"{CONV},dilation=4", "spans 9x9"),
        (f"{CONV},stride=1x2x3", "stride must be"),
        ("matmul:" + "M=1," * 1000, "limited to 1000 characters"),
    ],
)
def test_a_bad_spec_names_its_cause(spec, cause):
    with pytest.raises(InputError, match=cause):
        read_entries([spec])


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_suite_as_people_save_it(tmp_path, end):
    lines = ["\ufeff# mine", "", f"  {CLEAN.upper()}  # half", "\t", CONV, CLEAN]
    (tmp_path / "suite.txt").write_bytes(end.join(lines).encode())
    assert [str(entry.workload) for entry in read_entries([tmp_path / "suite.txt"])] == [
        CLEAN,
        CONV,
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n\nmatmul:M=0,N=1,K=1", "line 3: M must be"),
        (b"# nothing\n", "holds no workloads"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (b"#" * (2**20 + 1), "limit of 1 MiB"),
        (None, "No such file"),
    ],
    ids=["line", "empty", "utf-16", "large", "missing"],
)
def test_a_bad_suite_names_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "suite.txt").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_entries([str(tmp_path / "suite.txt")])


@pytest.mark.long
@pytest.mark.parametrize("spec", ["softmax:M=1,N=20000000", "matmul:M=99,N=99,K=4000000"])
def test_the_reference_for_a_long_sum_reads_little_more_than_its_terms(monkeypatch, spec):
    read, real = [], reference.input_bits
    monkeypatch.setattr(reference, "input_bits", lambda *a: read.append(a[3].size) or real(*a))
    expected = reference.expect(workload := parse_workload(spec), 0)
    assert {0, workload.tensors[-1].size - 1} <= set(expected.positions)
    assert sum(read) < (1.1 * workload.reduction if "softmax" in spec else 2e8)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_float])
def test_a_float_type_decodes_as_torch_does(dtype):
    bits = np.random.default_rng(0).integers(0, 2**dtype.bits, 99_999, f"u{dtype.nbytes}")
    want = torch.from_numpy(bits).view(getattr(torch, dtype)).double().numpy()
    finite = np.isfinite(want)
    np.testing.assert_array_equal(dtype.decode(bits[finite]), want[finite])
    assert dtype.epsilon == torch.finfo(getattr(torch, dtype)).eps


@pytest.mark.parametrize(
    ("keys", "group"),
    [
        ("R=3,S=3", "dense 3x3 convolution"),
        ("R=3,S=3,dtype=float16", "dense 3x3 convolution"),
        ("R=3,S=3,stride=2", "other convolutions"),
        ("R=3,S=3,dilation=2", "other convolutions"),
        ("R=3,S=3,groups=2", "other convolutions"),
        ("R=1,S=1", "other convolutions"),
        ("R=3,S=3,groups=8", "depthwise convolution"),
        ("R=3,S=3,dtype=int8", "int8"),
    ],
)
def test_a_convolutions_group_in_bench_follows_from_its_spec(keys, group):
    assert group_of(parse_workload(f"conv2d:N=1,C=8,H=7,W=7,K=8,{keys}")) == group
