"""Graphs, resets and old releases, on a mock driver. No time here says anything of a GPU."""

import ctypes
import json
import random
import subprocess
import sys
import tomllib
from contextlib import nullcontext

import gpu_check
import gpu_corpus
import pytest
import torch
from accuracy import random_inputs, torch_answer
from gpus import MockGpu, gpu_target
from packaging.requirements import Requirement
from support import ROOT
from test_cuda_harness import SPLIT
from torch_mock import taking_6_ms

from rlens_tvm import InputError
from rlens_tvm.backends.catalog import BACKENDS, parse_schedule
from rlens_tvm.backends.cuda import nvrtc
from rlens_tvm.backends.targets import parse_target
from rlens_tvm.bench import cuda as peers
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.runtime.cuda import CudaKernel
from rlens_tvm.search.packs.gpu_race import race_task
from rlens_tvm.support.process import Worker

WORKLOAD = parse_workload(SPLIT[0])


def build(builder, folder):
    """Each copy of the library has a launcher that has not run yet."""
    lowered = builder.lower(WORKLOAD, gpu_target("sm_80"), parse_schedule(SPLIT[1]))
    (path := folder / "kernel.so").write_bytes(builder.emit(lowered).binary.library)
    return path, lowered.layout


# Prints the scratch memory of each call, or minus its error.
CAPTURES = """
import ctypes as c, sys
driver, run = c.CDLL("libcuda.so.1"), c.CDLL(sys.argv[1])[sys.argv[2]]
table, arguments = (c.c_void_p * 3)(), (c.c_uint64 * 9).in_dll(driver, "last_arguments")
for i in range(3):
    driver.cuMemAlloc_v2(c.byref(table, 8 * i), c.c_size_t(4096))

def call():
    return -run(table, None, None) or arguments[3]

def capture():
    driver.cuStreamBeginCapture_v2(None, 0)
    used = call(), call()
    driver.cuStreamEndCapture(None, c.byref(graph := c.c_void_p()))
    return graph, used

plain, (graph, first), (_, second) = call(), capture(), capture()
driver.cuGraphExecDestroy(graph)
print([plain, call(), *first, *second, capture()[1][0], capture()[1][0]])
"""


@pytest.mark.parametrize("version", [12090, 10020, 10000])
def test_each_graph_has_scratch_memory_of_its_own(builder, monkeypatch, tmp_path, version):
    MockGpu(tmp_path, version).plug_in(monkeypatch)
    path, layout = build(builder, tmp_path)
    said = subprocess.check_output([sys.executable, "-S", "-c", CAPTURES, path, layout.run])
    plain, again, first, first_again, second, second_again, third, fourth = json.loads(said)
    assert (plain > 0, plain, first, second) == (True, again, first_again, second_again)
    if version == 10000:  # which cannot tell one capture from another
        assert {first, second, third} == {-900}
    else:
        assert len({plain, first, second, fourth}) == 4
        assert third not in (plain, second, fourth)
        assert (third == first) == (version >= 11030)  # which says when a graph is gone


def test_a_kernel_runs_after_its_context_was_reset(builder, torch_cuda, mock_gpu, tmp_path):
    path, layout = build(builder, tmp_path)
    run, scratches = ctypes.CDLL(path)[layout.run], []
    a, b = (torch.from_numpy(x).clone() for x in random_inputs(SPLIT[0]))
    want = torch.from_numpy(torch_answer(SPLIT[0], [a.numpy(), b.numpy()])).half()
    for _ in range(2):
        for out in (torch.zeros_like(want), torch.zeros_like(want)):
            assert run((ctypes.c_void_p * 3)(*(x.data_ptr() for x in (a, b, out))), None, None) == 0
            torch.testing.assert_close(out, want)
            scratches.append((ctypes.c_uint64 * 9).in_dll(torch_cuda, "last_arguments")[3])
        torch_cuda.cuDevicePrimaryCtxReset(0)
    assert scratches[0] == scratches[1] != scratches[2] == scratches[3]
    assert mock_gpu.log.count("cubin") == 2


def test_autograd_knows_that_out_was_written(builder, torch_cuda, tmp_path):
    kernel = CudaKernel(SPLIT[0], WORKLOAD.tensors, *build(builder, tmp_path), 1)
    out = torch.ones(5, 7, dtype=torch.float16)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    kernel(*(torch.from_numpy(x).clone() for x in random_inputs(SPLIT[0])), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bench_needs_no_graphs_under_cuda_10(builder, torch_cuda, monkeypatch, tmp_path):
    path, layout = build(builder, tmp_path)
    waits = []
    monkeypatch.setattr(torch.version, "cuda", "10.2")
    monkeypatch.delattr(torch.cuda, "CUDAGraph")
    monkeypatch.setattr(torch.cuda, "_sleep", waits.append)
    monkeypatch.setattr(peers, "library_calls", taking_6_ms(peers.library_calls, torch_cuda))
    samples = peers.race(race_task(WORKLOAD, {"ours": (str(path), layout)}), 0)["samples"]
    assert samples["ours"] == pytest.approx([2e-3] * peers.ROUNDS)  # two launches of 1 ms
    assert samples["cuBLAS"] == pytest.approx([6e-3] * peers.ROUNDS)
    assert len(waits) > 2 * peers.ROUNDS


@pytest.mark.parametrize("version", ["12.4.127", "12.8.93", "12.9.86"])
def test_the_nvrtc_that_torch_pins_will_do(builder, monkeypatch, request, version):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert version in Requirement(*extras["cuda"]).specifier
    # The shared one may have started beside the mock driver, which NVRTC's cache would call.
    helper, asked = Worker("NVRTC", [sys.executable, "-m", nvrtc.__name__]), []
    request.addfinalizer(helper.close)
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: f"NVRTC {version}")
    monkeypatch.setattr(builder, "ask", lambda sent, _: asked.append(sent) or helper.call(sent, 60))
    source = f'extern "C" __global__ void k() {{}} // {version}'
    assert nvrtc.compile_cuda(builder, source, gpu_target("sm_80")).cubin
    assert ("--no-cache" in asked[0]["options"]) == (version == "12.9.86")
    if version == "12.4.127":
        with pytest.raises(InputError, match=r"sm_120 needs NVRTC 12\.8"):
            BACKENDS["cuda"].offline_target(parse_target("cuda -arch=sm_120"), builder)


@pytest.mark.parametrize(
    ("terms", "fault", "split", "verdict"),
    [
        (90, "", 1, "tiled sm_80"),
        (91, "1.01f * ", 1, "WRONG"),
        (92, "", 2, "WRONG"),  # a split sum is also run in graphs, and the mock's compute nothing
    ],
)
def test_the_check_for_a_real_gpu_tells_right_from_wrong(
    torch_cuda, mock_gpu, monkeypatch, tmp_path, capsys, terms, fault, split, verdict
):
    mock_gpu.plug_in(monkeypatch, source=lambda b: b.text.replace("fmaf(", f"fmaf({fault}"))
    monkeypatch.setattr(torch.Tensor, "cuda", torch.Tensor.clone)
    for name in ("Stream", "stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    workload = parse_workload(f"matmul:M=5,N=7,K={terms},dtype=bfloat16,out=float32")
    schedule = parse_schedule(f"tiled:tm=2,tn=2,ty=2,tx=2,split={split}")
    gpu_corpus.build(tmp_path, [(workload, gpu_target("sm_80"), schedule)], random.Random(0))
    assert gpu_check.check(*tmp_path.glob("*.so")) == verdict
    assert ("bits differ" in capsys.readouterr().out) == (split > 1)
