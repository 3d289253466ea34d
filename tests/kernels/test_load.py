import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from accuracy import assert_computes, random_inputs, torch_answer
from support import ROOT

import rlens_tvm

SPEC = "matmul:M=24,N=24,K=24,bias=1"
A, B, BIAS = random_inputs(SPEC)
ANSWER = torch_answer(SPEC, [A, B, BIAS])


@pytest.fixture(scope="module", params=["const=0", "const=1"])
def kernel(shop, request):
    return shop.kernel(f"{SPEC},{request.param}", "gemm:mr=4,nv=1,mc=8", threads=3)


def assert_right(got):
    np.testing.assert_allclose(got, ANSWER, atol=1e-5)


def shifted(array, by_bytes):
    buffer = np.zeros(array.nbytes + by_bytes, np.uint8)
    view = buffer[by_bytes:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: x.T.copy().T,
        lambda x: shifted(x, 4),
        lambda x: shifted(x, 1),
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: torch.from_numpy(x.copy()),
        lambda x: torch.from_numpy(x.T.copy()).t(),
    ],
)
def test_any_strides_and_alignment(kernel, disguise):
    a, b, bias, out = map(disguise, (A, B, BIAS, np.zeros_like(A)))
    assert type(kernel(a, b, bias)) is type(a)
    assert_right(kernel(a, b, bias))
    assert kernel(a, b, bias, out=out) is out
    assert_right(out)
    out[...] = 0
    assert kernel.bind(b, bias)(a, out=out) is out
    assert_right(out)


def test_out_may_be_an_input(kernel):
    a = A.copy()
    assert_right(kernel(a, B, BIAS, out=a))


def test_bind_takes_its_own_copy(kernel):
    b, bias = B.copy(), BIAS.copy()
    layer = kernel.bind(b, bias)
    b[:], bias[:] = 0, 0
    assert_right(layer(A))


@pytest.mark.parametrize(
    ("arguments", "out", "cause"),
    [
        ((A[:5], B, BIAS), None, r"A must be float32 of shape \(24, 24\), not .* \(5, 24\)"),
        ((A, B.astype(np.float64), BIAS), A.copy(), "B must be float32.*not float64"),
        ((A, B.view(np.int32), BIAS), A.copy(), "not int32"),
        ((A, B.astype(">f4"), BIAS), A.copy(), "not >f4"),
        ((torch.zeros(24, 24).bfloat16(), B, BIAS), None, "not bfloat16"),
        ((A, B), A.copy(), r"expected 3 arrays \(A, B, bias\), got 2"),
        ((A, None, BIAS), A.copy(), "B must be a NumPy array"),
        ((A, B, BIAS), BIAS.copy(), "out must be"),
        ((A, B, BIAS), np.broadcast_to(A, A.shape), "read-only"),
    ],
)
def test_wrong_arguments_name_both_sides(kernel, arguments, out, cause):
    with pytest.raises(ValueError, match=cause):
        kernel(*arguments, out=out)


def test_calls_from_many_threads_do_not_mix(kernel):
    def work(factor):
        return all(
            np.allclose(kernel(A * factor, B, BIAS * factor), ANSWER * factor, atol=1e-3)
            for _ in range(50)
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_a_forked_child_can_call_it(kernel):
    assert_right(kernel(A, B, BIAS))
    if (child := os.fork()) == 0:
        os._exit(0 if np.allclose(kernel(A, B, BIAS), ANSWER, atol=1e-5) else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture
def artifact(tmp_path):
    return shutil.copytree(ROOT / "tests/formats/artifact-1", tmp_path / "artifact")


def test_an_artifact_in_format_1_runs(artifact):
    for path in (artifact, artifact.parent):
        kernel = rlens_tvm.load(path, threads=2)
        assert_computes(kernel.workload, kernel)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 3}, "format 3.*upgrade"),
        ({"name": "../../lib"}, "damaged: name"),
        ({"name": "kernel-" + "0" * 24}, "No such file"),
        ({"target": {"arch": "aarch64", "mcpu": "generic"}}, "is for aarch64"),
        (
            {"target": {"arch": "x86_64", "mcpu": "x", "features": ["xop", "egpr"]}},
            "this CPU lacks",
        ),
    ],
)
def test_an_unusable_artifact_is_refused(artifact, change, cause):
    manifest = artifact / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(rlens_tvm.InputError, match=cause):
        rlens_tvm.load(artifact)


def test_a_truncated_library_or_an_empty_folder_is_refused(artifact, tmp_path):
    os.truncate(next(artifact.glob("*.so")), 500)
    with pytest.raises(rlens_tvm.InputError, match="damaged"):
        rlens_tvm.load(artifact)
    with pytest.raises(rlens_tvm.InputError, match="not an artifact"):
        rlens_tvm.load(tmp_path / "nothing")
