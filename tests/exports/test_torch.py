"""The torch operators and the doctor's softmax."""

import numpy as np
import pytest
import torch

import rlens_tvm
from rlens_tvm.bench import doctor, self_check

SOFTMAX = [[0.24472848, 0.66524094, 0.09003057], [0.09003057, 0.24472848, 0.66524094], [1 / 3] * 3]
GRADIENTS = [
    [0.18483645, -0.1628034, -0.02203305],
    [0.08192507, -0.02203305, -0.05989202],
    [0.22222222, -0.11111112, -0.11111112],
]


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    return rlens_tvm.TorchOps(budget=0, out=tmp_path_factory.mktemp("ops"))


def values_and_gradients(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    result = function(*inputs)
    upstream = torch.linspace(-1, 1, result.numel(), dtype=result.dtype).view(result.shape)
    return result, torch.autograd.grad(result, inputs, upstream)


@pytest.mark.long
@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        ((2, 5, 17), (17, 9), torch.float32),
        ((2, 1, 6, 6), (3, 6, 6), torch.float16),
        ((6, 6), (6, 6), torch.bfloat16),
    ],
)
def test_matmul_has_torchs_gradients(ops, a, b, dtype):
    a, b = torch.randn(a, dtype=dtype), torch.randn(b, dtype=dtype)
    tolerance = {"atol": 1e-2, "rtol": 1e-2} if dtype != torch.float32 else {}
    pair = (values_and_gradients(function, a, b) for function in (ops.matmul, torch.matmul))
    torch.testing.assert_close(*pair, **tolerance)


@pytest.mark.long
def test_softmax_has_torchs_gradients(ops):
    x = 20 * torch.randn(3, 37, 2)
    ours = values_and_gradients(lambda x: ops.softmax(x, 1), x)
    torch.testing.assert_close(ours, values_and_gradients(lambda x: x.softmax(1), x))


@pytest.mark.long
def test_autocast_gives_what_it_gives_torchs_operators(ops):
    def chain(matmul, softmax):
        def function(a, b):
            with torch.autocast("cpu"):
                product = matmul(a, b)
                assert (product.dtype, softmax(a, -1).dtype) == (torch.bfloat16, torch.float32)
                return softmax(product, -1)

        return values_and_gradients(function, a, b)

    a, b = torch.randn(6, 6), torch.randn(6, 6, dtype=torch.bfloat16)
    ours, theirs = chain(ops.matmul, ops.softmax), chain(torch.matmul, torch.softmax)
    torch.testing.assert_close(ours, theirs, atol=2e-2, rtol=2e-2)


def test_autograd_sees_that_out_was_overwritten(shop):
    kernel, a = shop.kernel("matmul:M=4,N=4,K=4"), torch.ones(4, 4)
    for write in (lambda t: kernel(a, a, out=t), lambda t: kernel.bind(a)(a, out=t.mT)):
        loss = (torch.ones(4, 4, requires_grad=True) * (saved := torch.ones(4, 4))).sum()
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert a._version == 0
    with torch.inference_mode():
        assert kernel(a, a, out=torch.empty(4, 4)).unique().tolist() == [4]


def test_the_operators_refuse_what_they_cannot_take(ops):
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2, 3\)"):
        ops.matmul(torch.ones(2, 3), torch.ones(2, 3))
    with pytest.raises(ValueError, match="float64"):
        ops.softmax(torch.ones(2, dtype=torch.float64))


@pytest.mark.long
def test_the_doctors_softmax_agrees_everywhere(mock_gpu, monkeypatch):
    mock_gpu.plug_in(monkeypatch)
    (row,) = doctor.examine(None, [], 5)
    assert list(row["self_check"]) == ["NumPy", "CPU", "CUDA"]
    for found in row["self_check"].values():
        assert found["error"] is None
        np.testing.assert_allclose(
            [found["forward"], found["backward"]], [SOFTMAX, GRADIENTS], atol=2e-7
        )
    monkeypatch.setattr(self_check, "TOLERANCE", 0)
    (row,) = doctor.examine(None, [], 5)
    assert not row["usable"]
    assert "self-check" in row["problems"][-1]["problem"]
